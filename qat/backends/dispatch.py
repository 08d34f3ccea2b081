"""The three functions of whichever backend is current."""

from torch import Tensor

from qat.backends.grid import BlockSize, check_grid, warn_if_coarse
from qat.backends.registry import get_backend


def quantize(
    input: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int, block_size: BlockSize = None
) -> Tensor:
    """The codes `clamp(round(input / scale) - offset, qmin, qmax)`, as floats of a dtype that holds them exactly.

    `scale` and `offset` broadcast against `input`. With `block_size`, they have one entry for each block instead.
    """
    check_grid(input, qmin, qmax)
    return get_backend().quantize(input, scale, offset, qmin, qmax, block_size)


def dequantize(input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
    """The values `(input + offset) * scale`, in the dtype of float codes and in float32 for integer ones."""
    return get_backend().dequantize(input, scale, offset, block_size)


def quantize_dequantize(
    input: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    block_size: BlockSize = None,
    zero_point_shift: float = 0.0,
) -> Tensor:
    """`input` moved onto its grid, in its own dtype, with straight-through gradients to input, scale and offset."""
    check_grid(input, qmin, qmax)
    warn_if_coarse(input.dtype, qmin, qmax)
    return get_backend().quantize_dequantize(input, scale, offset, qmin, qmax, block_size, zero_point_shift)
