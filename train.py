"""Train, quantize and export a model. `python train.py --help` lists the options."""

from qat.cli import main

if __name__ == "__main__":
    main()
