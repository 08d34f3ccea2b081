# LiteRT, formerly TensorFlow Lite, by its specification of 8-bit quantization.
name: litert
runtime: litert
precisions: [a8w8, a8w4]
activation:
  - {qmin: -128, qmax: 127, mappings: [affine], granularities: [tensor]}
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -7, qmax: 7, mappings: [symmetric, symmetric_no_clip]}
bias: int32
kernels: [conv, conv_transpose, linear, add, sub, mul, cat, avg_pool, max_pool, mean, interpolate, relu, relu6,
          leaky_relu, hardswish, hardsigmoid, silu, sigmoid, tanh, softmax]
fuse:
  conv: &clips [relu, relu6]
  conv_transpose: *clips
  linear: *clips
  add: *clips
  sub: *clips
  mul: *clips
share: [cat, max_pool, avg_pool, interpolate]
# These kernels give their results on one grid only.
rules:
  - {op: [sigmoid, softmax], output_activation: {scale: 0.00390625, zero_point: -128}}
  - {op: tanh, output_activation: {scale: 0.0078125, zero_point: 0}}
