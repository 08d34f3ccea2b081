# llama.cpp, through a GGUF file. Each block of 32 weights has one scale.
name: llama_cpp
weights_only: true
weight:
  - &q4_0
    qmin: -8
    qmax: 7
    mappings: [symmetric_signed, symmetric, symmetric_no_clip]
    granularities: [group]
    group_sizes: [32]
    scale_dtype: float16
  - {<<: *q4_0, qmin: -16, qmax: 15} # Q5_0
  - {<<: *q4_0, qmin: -127, qmax: 127, mappings: [symmetric, symmetric_no_clip]} # Q8_0
  - {format: q4_k, mappings: [affine], granularities: [group]}
preset_rules:
  # In float they would be most of a small model's file. At 8 bits, neither a search nor learning gains anything.
  - op: embedding
    weight: &q8_0 {format: int, bits: 8, observer: minmax, learned: false}
  - match: "*lm_head"
    weight: *q8_0
