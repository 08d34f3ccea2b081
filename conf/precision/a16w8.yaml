# 16-bit activations and 8-bit weights, for models whose activations need the range.
name: a16w8
# A target may adapt the keys under `preset`. The same keys at the top level are explicit, and win.
preset:
  activation:
    bits: 16
    mapping: symmetric
    observer: minmax  # 16 bits have levels to spare, so clipping is the only error that counts
  weight:
    bits: 8
    mapping: symmetric
    observer: minmax
  per_channel: true
