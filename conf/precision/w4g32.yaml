# For language models: 4-bit weights in groups of 32, and float activations.
# Embeddings and the output head stay in float, as in the checkpoints that servers load. So do the experts of a
# mixture, which transformers keeps in one tensor and slices anew for each batch.
name: w4g32
preset:
  weight:
    bits: 4
    mapping: symmetric
    group_size: 32
    observer: mse
    learned: true
  methods:
    range_lr: 3.0e-3
  schedule:
    compensate: 0.85
  rules:
    - op: embedding
      skip: true
    - match: ["*lm_head", "*.experts"]
      skip: true
