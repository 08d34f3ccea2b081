"""Sees the ops of a running model. It knows nothing of quantization."""
