# @package _global_
model:
  _target_: qat.tasks.language.CausalLM
  name: distilbert/distilgpt2 # any causal language model on the Hugging Face Hub, or a folder
  lora_rank: 0 # above 0, adapters of this rank are the only trained weights
  lora_alpha: null # null is twice the rank
  lora_layers: [] # module patterns; empty is every linear layer but the head
  gradient_checkpointing: false
  options: {} # further arguments of from_pretrained

float:
  epochs: 1
  lr: 1.0e-4

qat:
  epochs: 1
  lr: ${float.lr}

export: compressed-tensors
report_batches: 1 # logits are large
