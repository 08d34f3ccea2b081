attention: around
bias: int32
enabled: true
include: []
input_activation:
  dynamic: false
  granularity: tensor
  group_size: null
  indivisible: error
  learned: false
  mapping: affine
  momentum: 0.05
  observer: moving_average
  percentile: 99.99
  qmax: 127
  qmin: -128
  scale: null
  scale_floor: 1.0e-06
  zero_point: 0
  zero_point_shift: 0.0
methods:
  average_bits: null
  bit_choices:
  - 2
  - 3
  - 4
  - 8
  compensate: false
  dampening: 0.1
  distill: 0.0
  distill_loss: kl
  distill_temperature: 1.0
  equalize: false
  oscillation: none
  oscillation_momentum: 0.01
  oscillation_threshold: 0.02
  quantized_share: 1.0
  range_lr: 0.003
  range_lr_decay: 0
  reestimate_batches: 32
  reestimate_batchnorm: false
mode: qat
name: a8w8
output_activation:
  dynamic: false
  granularity: tensor
  group_size: null
  indivisible: error
  learned: false
  mapping: affine
  momentum: 0.05
  observer: moving_average
  percentile: 99.99
  qmax: 127
  qmin: -128
  scale: null
  scale_floor: 1.0e-06
  zero_point: 0
  zero_point_shift: 0.0
rules: []
schedule:
  calibration_batches: 16
  compensate: null
  freeze_batchnorm:
    unit: fraction
    value: 0.9
  freeze_ranges:
    unit: fraction
    value: 0.9
  start:
    unit: step
    value: 0
strict: false
target:
  activation: []
  attention: null
  bias: null
  delegate: null
  embedding: weight
  fuse:
    add:
    - relu
    - relu6
    - hardtanh
    conv:
    - relu
    - relu6
    - hardtanh
    conv_transpose:
    - relu
    - relu6
    - hardtanh
    linear:
    - relu
    - relu6
    - hardtanh
  fuse_symmetric: true
  name: onnx
  ops: []
  precisions: []
  rules: []
  share:
  - max_pool
  weight: []
weight:
  dynamic: false
  granularity: channel
  group_size: null
  indivisible: error
  learned: false
  mapping: affine
  momentum: 0.05
  observer: minmax
  percentile: 99.99
  qmax: 127
  qmin: -128
  scale: null
  scale_floor: 1.0e-06
  zero_point: 0
  zero_point_shift: 0.0
