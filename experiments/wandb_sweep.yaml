# wandb sweep experiments/wandb_sweep.yaml, then wandb agent SWEEP_ID from the repository's root.
program: train.py
method: bayes
metric:
  name: results/final/val/accuracy
  goal: maximize
run_cap: 30
parameters:
  qat.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  precision.activation.observer:
    values: [moving_average, percentile, mse]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - precision=a4w4
  - export=null
  - ${args_no_hyphens}
