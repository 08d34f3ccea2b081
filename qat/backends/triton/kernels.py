"""The fused kernels for CUDA tensors, under the names that `qat.backends.fused` calls."""

from qat.backends.triton.activations import activation, learned, masked, zero_masked
from qat.backends.triton.dynamic import dynamic
from qat.backends.triton.ops import observing
from qat.backends.triton.statistics import commit, observe
from qat.backends.triton.weights import biases, tile_shape, weights

SAVES_SLOPES = True
MASKED_PER_BYTE = 8

__all__ = [
    "MASKED_PER_BYTE",
    "SAVES_SLOPES",
    "activation",
    "biases",
    "commit",
    "dynamic",
    "learned",
    "masked",
    "observe",
    "observing",
    "tile_shape",
    "weights",
    "zero_masked",
]
