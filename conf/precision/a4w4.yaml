# 4-bit activations and weights.
name: a4w4
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 4
    mapping: affine
    observer: histogram
    learned: true
  weight:
    bits: 4
    mapping: affine
    observer: mse
    learned: true
  per_channel: true
  methods:
    rounding: compensated
    compensate_ranges: true
    range_lr: 0.03
    range_lr_decay: 10
    equalize: true # acts only where weights have one range per tensor
    reestimate_batchnorm: true
