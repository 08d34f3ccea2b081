# 4-bit activations and weights.
name: a4w4
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 4
    mapping: affine
    observer: moving_average
  weight:
    bits: 4
    mapping: affine
    observer: minmax
  per_channel: true
