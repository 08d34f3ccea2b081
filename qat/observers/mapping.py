"""Pure functions from tensors to ranges, and from ranges to scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.backends.formats import format_of
from qat.config.schema import Spec
from qat.errors import QatError


def spec_qparams(lo: Tensor, hi: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """Scale and zero point, as float32 in the shape of `lo`, that cover [lo, hi] under `spec`."""
    if spec.scale is not None:
        like = lo.float()
        return torch.full_like(like, spec.scale), torch.full_like(like, spec.zero_point)
    return format_of(spec).qparams(lo, hi)


def block_counts(shape: Sequence[int], block_size: Sequence[int]) -> tuple[int, ...]:
    """How many blocks lie along each axis."""
    if len(shape) != len(block_size) or any(b < 1 or size % b for size, b in zip(shape, block_size, strict=True)):
        raise QatError(
            f"Blocks of {tuple(block_size)} do not tile a tensor of shape {tuple(shape)}. "
            "Give one size per axis, each dividing that axis."
        )
    return tuple(size // b for size, b in zip(shape, block_size, strict=True))


def _split(x: Tensor, block_size: Sequence[int]) -> Tensor:
    """A view with each axis split in two: which block, and where in it."""
    counts = block_counts(x.shape, block_size)
    return x.reshape([size for pair in zip(counts, block_size, strict=True) for size in pair])


def block_rows(x: Tensor, block_size: Sequence[int] | None) -> Tensor:
    """One row per block, in row-major order of the blocks."""
    if not block_size:
        return x.reshape(1, -1)
    split = _split(x, block_size)
    return split.permute(*range(0, split.ndim, 2), *range(1, split.ndim, 2)).reshape(-1, math.prod(block_size))


def observable(x: Tensor) -> Tensor:
    """`x` without its gradient, in a float dtype whose values float32 holds."""
    x = x.detach()
    return x if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x.float()


def _with_axes(x: Tensor, block_size: Sequence[int] | None) -> tuple[Tensor, list[int]]:
    """`x`, and the axes to reduce so that one value per block is left."""
    if not block_size:
        return x, list(range(x.ndim))
    return _split(x, block_size), list(range(1, 2 * x.ndim, 2))


def block_extrema(x: Tensor, block_size: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """The least and greatest finite value of each block: float32, +inf and -inf where a block has none.

    The shape is that of the blocks, `x.shape[i] // block_size[i]`, or () without a block size.
    """
    x, inf = observable(x), math.inf
    if x.numel() == 0 and not block_size:
        return torch.full((), inf, device=x.device), torch.full((), -inf, device=x.device)
    x, axes = _with_axes(x, block_size)
    return x.nan_to_num(inf, inf, inf).amin(axes).float(), x.nan_to_num(-inf, -inf, -inf).amax(axes).float()


def block_nonfinite(x: Tensor, block_size: Sequence[int] | None) -> Tensor:
    """Whether each block holds a NaN or an infinity."""
    x, axes = _with_axes(observable(x), block_size)
    return (x * 0).sum(axes).isnan()  # several times faster than isfinite().all()


def limits(spec: Spec, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The values of the lowest and the highest code."""
    return format_of(spec).limits(scale, offset)
