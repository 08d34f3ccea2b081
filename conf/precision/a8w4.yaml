# 8-bit activations and 4-bit weights.
name: a8w4
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 8
    mapping: affine
    observer: histogram_average
  weight:
    bits: 4
    mapping: affine
    observer: mse
    learned: true
  per_channel: true
  methods:
    rounding: compensated
    compensate_ranges: true
    correct_bias: true
    range_lr: 0.01
    range_lr_decay: 10
    equalize: true # acts only where weights have one range per tensor
    reestimate_batchnorm: true
