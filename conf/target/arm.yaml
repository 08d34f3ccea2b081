# Arm Ethos-U, through ExecuTorch, TOSA and Vela.
name: arm
delegate: arm
precisions: [a8w8, a8w4, a16w8]
activation:
  - qmin: -128
    qmax: 127
    granularities: [tensor]
    scale_floor: 1.52587890625e-05  # 2^-16
  - qmin: -32767
    qmax: 32767
    mappings: [symmetric, symmetric_no_clip]
    granularities: [tensor]
    scale_floor: 0.000244140625  # 2^-12
# Affine weights lower without complaint, but their zero points are ignored.
weight:
  - {qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]}
  - {qmin: -7, qmax: 7, mappings: [symmetric, symmetric_no_clip]}
bias: int32
attention: inside
residual_bits: 16
fuse:
  conv: &clips [relu, relu6, hardtanh]
  conv_transpose: *clips
  linear: *clips
fuse_symmetric: false
share: [cat, clamp, relu, relu6, hardtanh, max_pool, avg_pool, mean, interpolate]
