# NVIDIA's NVFP4: E2M1 elements, of which each 16 share an E4M3 multiple of the tensor's scale.
name: nvfp4
base: mxfp4
preset:
  weight: &blocks
    group_size: 16
    scale_dtype: e4m3
  input_activation:
    <<: *blocks
    observer: minmax
  methods:
    smooth: false
