# @package _global_
# Which precision can ship?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: a16w16,a16w8,a16w4,a8w8,a8w4,a4w4
