# XNNPACK, ExecuTorch's delegate for CPUs.
name: xnnpack
delegate: xnnpack
precisions: [a8w8, a8w4]
activation:
  - {qmin: -128, qmax: 127, granularities: [tensor]}
  - {qmin: -128, qmax: 127, mappings: [affine], granularities: [token], dynamic: true}
# Affine weights lower without complaint, but their zero points are ignored.
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -7, qmax: 7, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -8, qmax: 7, mappings: [symmetric, symmetric_no_clip], granularities: [group]}
# XNNPACK is handed a float bias, and rounds it to int32 itself. Training has to see that rounding.
bias: int32
fuse:
  conv: &clips [relu, relu6, hardtanh]
  conv_transpose: *clips
  linear: *clips
  add: *clips
  mul: *clips
share: [cat, max_pool]
kernels: [conv, conv_transpose, linear, add, sub, mul, cat, avg_pool, max_pool, mean, interpolate, relu, relu6, hardtanh]
# Its kernel with a float result takes an input that is quantized as it arrives.
float_results: [linear]
float_results_dynamic: true
