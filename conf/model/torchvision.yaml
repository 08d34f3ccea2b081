# @package _global_
model:
  _target_: qat.tasks.models.torchvision_model
  name: ???
  pretrained: false

float:
  lr: 1.0e-3
