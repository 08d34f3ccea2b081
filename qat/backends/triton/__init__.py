"""The Triton backend: one file for each family of kernels."""
