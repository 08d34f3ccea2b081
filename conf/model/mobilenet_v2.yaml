defaults:
  - torchvision
  - _self_

name: mobilenet_v2
