# @package _global_
# Search the QAT learning rate and the activation observer, on the validation metric.
defaults:
  - override /hydra/sweeper: optuna
  - override /precision: a4w4

export: null

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize # minimize for a loss or a perplexity
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0
    sampler:
      seed: 0 # the same trials again, so that a repeated search skips the finished ones
    params:
      qat.lr: tag(log, interval(1e-4, 1e-2))
      ++precision.activation.observer: moving_average,percentile,mse
