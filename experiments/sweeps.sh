#!/bin/sh
# The five ready sweeps, three seeds each. Arguments go to every sweep:
#   experiments/sweeps.sh model=resnet18 data=fashion_mnist hydra/launcher=joblib hydra.launcher.n_jobs=4
# They share their float models and any job that they have in common. Run it again to finish what is left.
status=0
for name in precisions observers granularity calibration targets; do
    "${PYTHON:-python}" "$(dirname "$0")/../train.py" "experiment=$name" seed=0,1,2 \
        "hydra.sweep.dir=multirun/$name" "$@" || status=1
done
exit $status
