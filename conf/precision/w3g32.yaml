# For language models: 3-bit weights in groups of 32, and float activations.
name: w3g32
base: w4g32
preset:
  weight:
    bits: 3
