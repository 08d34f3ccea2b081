# FP8 for linear layers: E4M3 weights with a scale for each channel, and E4M3 inputs with one from each token.
# Here and in the presets that build on it, activation=null leaves the inputs in float.
name: fp8
preset:
  weight:
    format: e4m3
  input_activation:
    format: e4m3
    granularity: token
  rules:
    # The inputs of linear layers, and of nothing else.
    - match: "*"
      input_activation: null
    - op: linear
      skip: false
    # What w4g32 leaves in float, and convolutions, for which servers have no such kernels.
    - op: [embedding, router, conv, conv_transpose, rnn]
      skip: true
    - match: ["*lm_head", "*.dt_proj"]
      skip: true
    - match: "*.experts"
      op: [linear, matmul]
      skip: true
