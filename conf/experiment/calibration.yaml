# @package _global_
# Is QAT worth its time, or is calibration enough?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: a8w8,a8w4,a4w4
      ++precision.mode: calibrate,qat
