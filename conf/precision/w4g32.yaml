# For language models: 4-bit weights in groups of 32, and float activations.
# Embeddings and the output head stay in float, as in the checkpoints that servers load, unless the target packs them.
name: w4g32
preset:
  weight:
    bits: 4
    mapping: symmetric_signed
    group_size: 32
    observer: mse
    learned: true
  methods:
    range_lr: 3.0e-3
    rounding: compensated
    compensate_ranges: true
  schedule:
    compensate: 0.85
  rules:
    - op: [embedding, router]
      skip: true
    # A state-space layer's step sizes come from a small product that is no whole group wide.
    - match: ["*lm_head", "*.dt_proj"]
      skip: true
    # Experts that are separate modules run on some batches and not on others.
    - match: "*.experts"
      op: [linear, matmul]
      skip: true
