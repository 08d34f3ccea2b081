# Qualcomm's Hexagon NPU (HTP), through ONNX Runtime's QNN provider or Qualcomm's own converter.
name: qualcomm
runtime: qnn
precisions: [a8w8, a8w4, a16w8]
activation:
  - {qmin: -128, qmax: 127, mappings: [affine], granularities: [tensor]}
  - {qmin: -32768, qmax: 32767, mappings: [affine], granularities: [tensor]}
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -8, qmax: 7, mappings: [symmetric, symmetric_no_clip]}
bias: int32
attention: inside
embedding: activation
residual_bits: 16
fuse:
  conv: &clips [relu, relu6]
  conv_transpose: *clips
  linear: *clips
  add: *clips
share: [cat, max_pool, avg_pool, interpolate]
# Most of its kernels end at four axes.
unsupported: [conv3d, avg_pool3d, max_pool3d, interpolate3d, batch_norm3d, layer_norm3d, gelu3d, mish3d, softplus3d,
              sqrt3d, rsqrt3d, erf]
