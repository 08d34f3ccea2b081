# @package _global_
# A pretrained timm model and photos without labels: qat-train experiment=pretrained model.name=NAME data.root=photos
defaults:
  - override /model: timm
  - override /data: unlabelled

model:
  pretrained: true

qat:
  epochs: 1
