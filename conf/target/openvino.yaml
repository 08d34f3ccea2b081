# ONNX as OpenVINO runs it on a CPU.
name: openvino
runtime: openvino
precisions: [a8w8, a8w4]
activation:
  - {qmin: -128, qmax: 127, granularities: [tensor]}
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -8, qmax: 7, mappings: [symmetric, symmetric_no_clip]}
kernels: [conv, conv_transpose, linear, add, cat, avg_pool, max_pool, mean, relu, relu6]
# Its layers rescale their sums in float, and apply what follows them before they round.
float_results: [conv, conv_transpose, linear, matmul]
# As for the target onnx: an x86 CPU without VNNI saturates beyond this.
weight_limit: 64
fuse:
  conv: &clips [relu, relu6]
  conv_transpose: *clips
  linear: *clips
  add: *clips
share: [cat, max_pool]
