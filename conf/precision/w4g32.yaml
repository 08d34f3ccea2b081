# For language models: 4-bit weights in groups of 32, and float activations.
# Embeddings and the output head stay in float, as in the checkpoints that servers load.
name: w4g32
preset:
  weight:
    bits: 4
    mapping: symmetric
    group_size: 32
    observer: mse
    learned: true
  rules:
    - op: embedding
      skip: true
    - match: "*lm_head"
      skip: true
