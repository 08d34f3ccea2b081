"""How far is each runtime from the simulation, on the tests' small conv net with a residual add?

    python -m experiments.export_targets

The net is trained on scikit-learn's digits, calibrated, trained on with quantizers, and compared on 256 other digits.
"""

import tempfile
from pathlib import Path

import qat
from tests.export import nets

ROUTES = [("onnx", "onnx"), ("xnnpack", "pte"), ("arm", "pte"), ("mediatek", "pt2")]


def cell(target: str, suffix: str, precision: str, folder: Path) -> str:
    try:
        qat.get_config(precision, target=target)
    except qat.ConfigError:
        return "refused"
    inputs = nets.held_out()
    check = qat.export(
        nets.trained(precision, target), folder / f"net.{suffix}", inputs[:8], verify=[inputs]
    ).verification
    assert check is not None
    return f"{check.max_steps} ({check.equal_predictions:.1%})"


def main() -> None:
    print("The largest gap in output steps, and the share of equal predictions:")
    print(f"| target | {' | '.join(qat.Precision)} |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        for target, suffix in ROUTES:
            cells = [cell(target, suffix, precision, Path(folder)) for precision in qat.Precision]
            print(f"| {target} (.{suffix}) | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
