# vLLM, through a compressed-tensors folder: the schemes of its loader, as of its version 0.35.
name: vllm
ops: [linear, experts, embedding]
# These widths and groups are those of Marlin, its usual kernel. It leaves other widths to Humming, on CUDA alone.
weight:
  - &int4
    qmin: -8
    qmax: 7
    mappings: [symmetric, symmetric_signed, symmetric_no_clip, affine]
    granularities: [group, channel]
    group_sizes: [32, 64, 128]
  - {<<: *int4, qmin: -128, qmax: 127, mappings: [symmetric, symmetric_signed, symmetric_no_clip]}
  - &fp8 {format: e4m3, mappings: [symmetric], granularities: [channel, tensor]}
  - &mxfp8 {format: e4m3, mappings: [symmetric], granularities: [group], group_sizes: [32], scale_dtype: e8m0}
  - &mxfp4 {<<: *mxfp8, format: e2m1}
  - &nvfp4 {<<: *mxfp4, group_sizes: [16], scale_dtype: e4m3}
activation:
  - {qmin: -128, qmax: 127, mappings: [symmetric], granularities: [token], dynamic: true}
  - {<<: *fp8, granularities: [token, tensor], dynamic: true}
  - {<<: *mxfp8, dynamic: true}
  - {<<: *mxfp4, dynamic: true}
  - {<<: *nvfp4, dynamic: true}
kv_cache:
  - {<<: *fp8, granularities: [tensor]}
bias: float
rules:
  - {op: embedding, weight: {mapping: symmetric}} # its table has no zero points
packs_tied: false
joined:
  - [q_proj, k_proj, v_proj]
  - [query, key, value]
  - [wq, wk, wv]
  - [gate_proj, up_proj]
  - [w1, w3]
  - [q_a_proj, kv_a_proj_with_mqa]
  - [in_proj_qkv, in_proj_z]
  - [in_proj_b, in_proj_a]
