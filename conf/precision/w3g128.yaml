# For language models: 3-bit weights in groups of 128, and float activations.
name: w3g128
base: w3g32
preset:
  weight:
    group_size: 128
