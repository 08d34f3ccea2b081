# 8-bit activations and weights: what most integer runtimes run fastest.
name: a8w8
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 8
    mapping: affine
    observer: histogram_average
  weight:
    bits: 8
    mapping: affine
    observer: minmax
  per_channel: true
  methods:
    correct_bias: true
