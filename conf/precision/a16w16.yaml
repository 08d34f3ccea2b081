# 16-bit activations and weights: as close to float as integers get.
name: a16w16
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 16
    mapping: symmetric
    observer: minmax  # 16 bits have levels to spare, so clipping is the only error that counts
  weight:
    bits: 16
    mapping: symmetric
    observer: minmax
  per_channel: true
