# ONNX by the rules of TensorRT's explicit quantization: int8, zero points of 0, and a float bias.
name: tensorrt
runtime: tensorrt
precisions: [a8w8]
activation:
  - {qmin: -128, qmax: 127, mappings: [symmetric, symmetric_no_clip], granularities: [tensor]}
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
bias: float
kernels: [conv, conv_transpose, linear, add, cat, avg_pool, max_pool, relu]
float_results: [conv, conv_transpose, linear, matmul]
fuse:
  conv: &clips [relu, relu6]
  conv_transpose: *clips
  linear: *clips
  add: *clips
share: [cat, max_pool]
