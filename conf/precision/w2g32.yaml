# For language models: 2-bit weights in groups of 32, and float activations.
name: w2g32
base: w4g32
preset:
  weight:
    bits: 2
    mapping: symmetric
    zero_point_shift: 0.5 # the levels are -1.5, -0.5, 0.5 and 1.5 steps
  schedule:
    compensate: 0.5
