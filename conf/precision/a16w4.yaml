# 16-bit activations and 4-bit weights.
name: a16w4
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 16
    mapping: symmetric
    observer: minmax  # 16 bits have levels to spare, so clipping is the only error that counts
  weight:
    bits: 4
    mapping: affine
    observer: mse
    learned: true
  per_channel: true
  methods:
    rounding: compensated
    compensate_ranges: true
    range_lr: 0.01
    range_lr_decay: 10
    equalize: true # acts only where weights have one range per tensor
    reestimate_batchnorm: true
