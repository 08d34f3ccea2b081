# OCP's MXFP8: E4M3 elements, of which each 32 along the summed axis share a power of two.
name: mxfp8
base: fp8
preset:
  weight: &blocks
    group_size: 32
    scale_dtype: e8m0
  input_activation: *blocks
