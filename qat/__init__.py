"""Quantization-aware training for unmodified PyTorch models."""
