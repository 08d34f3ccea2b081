# For language models: 2-bit weights in groups of 128, and float activations.
name: w2g128
base: w2g32
preset:
  weight:
    group_size: 128
