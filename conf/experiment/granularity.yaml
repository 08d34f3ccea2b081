# @package _global_
# Weight ranges per channel against per tensor.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: a8w8,a8w4
      ++precision.per_channel: true,false
