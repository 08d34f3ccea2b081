# For language models: w4g32, and the input of each linear layer in int8, with a range taken from each token.
name: a8w4g32
base: w4g32
preset:
  weight:
    mapping: symmetric # integer kernels take no negative scale
  rules:
    - op: linear
      input_activation:
        bits: 8
        mapping: symmetric
        granularity: token
    - match: ["*lm_head", "*.dt_proj", "*.experts"]
      op: linear
      skip: true
