"""Fused kernels for float32 tensors on the CPU, compiled by Numba on first use and cached on disk."""
