# ONNX with QuantizeLinear and DequantizeLinear nodes, as ONNX Runtime runs it. It takes any grid.
name: onnx
kernels: [conv, linear, add, mul, cat, avg_pool, max_pool, mean, interpolate, relu, relu6, hardtanh, leaky_relu, sigmoid]
float_results: [linear, matmul]
# With a zero point for each channel, a depthwise convolution takes 15 times as long.
weight_mapping: symmetric
# An x86 CPU without VNNI adds two products in 16 bits, and 2 × 255 × 64 just fits. 127 suits all other CPUs.
weight_limit: 64
fuse:
  conv: &clips [relu, relu6, hardtanh]
  conv_transpose: *clips
  linear: *clips
  add: *clips
share: [max_pool]
