# @package _global_
# Which activation observer suits the model? Without QAT, which would hide the difference.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: a8w8,a4w4
      ++precision.mode: calibrate
      ++precision.activation.observer: minmax,moving_average,histogram,percentile,mse
