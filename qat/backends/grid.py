"""What every backend agrees on: the dtypes of the arithmetic, and which parameter belongs to which element."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.errors import ConfigError, QatWarning
from qat.torch_private import compile_time

BlockSize = Sequence[int] | None

# Bits of the significand: a dtype holds every integer up to two to this power.
_PRECISION = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}
_WITHOUT_FLOAT64 = ("mps",)


@compile_time
def holds(dtype: torch.dtype, qmin: float, qmax: float) -> bool:
    """Whether a float dtype holds every code of the grid exactly."""
    return max(-qmin, qmax) <= 2 ** _PRECISION[dtype]


def compute_dtype(dtype: torch.dtype, qmin: float = 0, qmax: float = 1) -> torch.dtype:
    """float32, unless the input or the grid has more bits than that holds."""
    wide = dtype in (torch.float64, torch.int32, torch.int64) or not holds(torch.float32, qmin, qmax)
    return torch.float64 if wide else torch.float32


def lacks(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.float64 and device.type in _WITHOUT_FLOAT64


def to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`: on its own device, or on the CPU if that device lacks the dtype."""
    return (x.cpu() if lacks(x.device, dtype) else x).to(dtype)


def code_dtype(dtype: torch.dtype, qmin: int, qmax: int) -> torch.dtype:
    """The dtype that `quantize` returns: the input's, unless that would round the codes."""
    return dtype if holds(dtype, qmin, qmax) else compute_dtype(dtype, qmin, qmax)


def value_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that `dequantize` returns."""
    return dtype if dtype.is_floating_point else torch.float32


def check_grid(input: Tensor, qmin: int, qmax: int) -> None:
    if input.dtype not in _PRECISION:
        raise ConfigError(f"Cannot quantize a {input.dtype} tensor. Cast it to float32, float64, float16 or bfloat16.")
    if qmin >= qmax:
        raise ConfigError(f"qmin must be below qmax, but qmin={qmin} and qmax={qmax}.")


def warn_if_coarse(dtype: torch.dtype, qmin: int, qmax: int) -> None:
    """Say once that `dtype` merges neighbouring levels. An int32 grid is exempt: nobody expects a float to hold it."""
    if 2 ** _PRECISION[dtype] <= qmax - qmin < 2**24 and not torch.compiler.is_dynamo_compiling():
        _warn_coarse(dtype)


@functools.cache
def _warn_coarse(dtype: torch.dtype) -> None:
    warnings.warn(
        f"A {dtype} output cannot hold a grid of more than {_PRECISION[dtype]} bits. The arithmetic runs in float32, "
        "but its result is rounded again, which the deployed model's is not. Run in float32 to see every level.",
        QatWarning,
        stacklevel=4,
    )


def block_shape(shape: Sequence[int], scale: Tensor, offset: Tensor, block_size: BlockSize) -> list[int]:
    """The extent, along each axis of the input, of the elements that share one scale and offset.

    Both `block_size` and the parameters' shapes are aligned with the input's last axes, and -1 in `block_size` is
    worked out from the parameters.
    """
    rank = len(shape)
    given = [] if block_size is None else list(block_size)
    if max(scale.dim(), offset.dim(), len(given)) > rank:
        raise _mismatch(shape, scale, offset, block_size)
    blocks = []
    for axis in range(-rank, 0):
        size = shape[axis]
        scales = scale.shape[axis] if -axis <= scale.dim() else 1
        offsets = offset.shape[axis] if -axis <= offset.dim() else 1
        count = offsets if scales == 1 else scales
        block = given[axis] if -axis <= len(given) else 1
        if block == -1:
            block = size // count if count else 1
        fits = count * block == size or (count == 1 and (size == 0 or (block > 0 and size % block == 0)))
        if not fits or (offsets != 1 and offsets != count):
            raise _mismatch(shape, scale, offset, block_size)
        blocks.append(size if count == 1 else block)
    return blocks


def _mismatch(shape: Sequence[int], scale: Tensor, offset: Tensor, block_size: BlockSize) -> ConfigError:
    rule = (
        "Without a block_size, both must broadcast to the input's shape."
        if block_size is None
        else f"With block_size {tuple(block_size)}, each axis must be its block size times its number of scales."
    )
    return ConfigError(
        f"A scale of shape {tuple(scale.shape)} and an offset of shape {tuple(offset.shape)} "
        f"do not fit an input of shape {tuple(shape)}. {rule}"
    )


def split_blocks(input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize) -> tuple[Tensor, Tensor, Tensor]:
    """Views of all three that broadcast: an axis with several blocks of several elements becomes two."""
    if scale.numel() == 1 and offset.numel() == 1 and block_size is None:
        return input, scale.reshape(()), offset.reshape(())
    blocks = block_shape(input.shape, scale, offset, block_size)
    for axis, block in enumerate(blocks):
        from_end = axis - len(blocks)
        if 1 < block < input.shape[from_end]:
            input = input.unflatten(from_end, (-1, block))
            scale = scale.unsqueeze(from_end) if -from_end <= scale.dim() else scale
            offset = offset.unsqueeze(from_end) if -from_end <= offset.dim() else offset
    return input, scale, offset


def dense_like(x: Tensor, layout: Tensor) -> Tensor:
    """`x` with its elements in the memory order of `layout`, a dense tensor of its shape. Copies only if it must."""
    if x.stride() == layout.stride() or (x.is_contiguous() and layout.is_contiguous()):
        return x
    return torch.empty_like(layout, dtype=x.dtype).copy_(x)
