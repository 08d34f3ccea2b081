# ONNX with QuantizeLinear and DequantizeLinear nodes. It takes any grid, so the presets stand as they are.
name: onnx
fuse:
  conv: &clips [relu, relu6, hardtanh]
  conv_transpose: *clips
  linear: *clips
  add: *clips
share: [max_pool]
