# MediaTek NeuroPilot, as its quantizer for ExecuTorch places quantizers.
name: mediatek
precisions: [a16w16, a16w8, a16w4, a8w8, a8w4]
activation:
  - {qmin: -128, qmax: 127, granularities: [tensor], scale_floor: 1.0e-6}
  - {qmin: -32768, qmax: 32767, mappings: [symmetric, symmetric_no_clip], granularities: [tensor], scale_floor: 1.0e-6}
weight:
  - {qmin: -32768, qmax: 32767, mappings: [symmetric, symmetric_no_clip], scale_floor: 1.0e-6}
  - {qmin: -128, qmax: 127, scale_floor: 1.0e-6}
  - {qmin: -8, qmax: 7, scale_floor: 1.0e-6}
bias: float
attention: inside
embedding: activation
residual_bits: 16
# Concatenation, pooling, sigmoid, tanh, softmax and a ReLU on its own get no quantizer.
ops: [conv, linear, embedding, matmul, attention, add, sub, mul, div, pow, gelu, silu, prelu, leaky_relu,
      layer_norm, group_norm, rms_norm]
fuse:
  conv: &clips [relu, relu6]
  linear: *clips
  add: *clips
  sub: *clips
  mul: *clips
  div: *clips
