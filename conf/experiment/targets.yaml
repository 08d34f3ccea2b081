# @package _global_
# What each target's rules cost.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: a8w8,a8w4
      target: onnx,mediatek,arm,xnnpack
