# @package _global_
# A causal language model with 4-bit weights: qat-train experiment=llm data.source=corpus.txt
defaults:
  - override /model: causal_lm
  - override /data: text
  - override /precision: w4g32
