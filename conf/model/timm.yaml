# @package _global_
model:
  _target_: qat.tasks.models.timm_model
  name: ???
  pretrained: false

float:
  lr: 1.0e-3
