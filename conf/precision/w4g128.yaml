# For language models: 4-bit weights in groups of 128, and float activations.
name: w4g128
base: w4g32
preset:
  weight:
    group_size: 128
