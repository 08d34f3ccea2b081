# OCP's MXFP4: E2M1 elements, of which each 32 along the summed axis share a power of two.
name: mxfp4
base: mxfp8
preset:
  weight:
    format: e2m1
  input_activation:
    format: e2m1
  methods:
    smooth: true
    compensate_ranges: true
