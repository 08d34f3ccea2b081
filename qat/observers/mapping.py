"""Pure functions from tensors to ranges, and from ranges to scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from qat.config.schema import Mapping, Spec
from qat.errors import ConfigError, QatError

ZeroPointDomain = Literal["int", "float"]


@dataclass(frozen=True)
class Grid:
    """The integers that values are mapped to, and how a range is laid over them."""

    qmin: int
    qmax: int
    mapping: Mapping = "affine"
    scale_floor: float = 1e-6
    zero_point_shift: float = 0.0
    preserve_zero: bool = True
    zero_point_domain: ZeroPointDomain = "int"
    scale_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.qmin >= self.qmax:
            raise ConfigError(f"qmin ({self.qmin}) must be below qmax ({self.qmax}).")
        if self.mapping not in get_args(Mapping):
            raise ConfigError(f"mapping is {self.mapping!r}; choose from {', '.join(get_args(Mapping))}.")
        if self.zero_point_domain not in get_args(ZeroPointDomain):
            raise ConfigError(f"zero_point_domain is {self.zero_point_domain!r}; choose from int, float.")
        if not 0 < self.scale_floor < math.inf:
            raise ConfigError(f"scale_floor is {self.scale_floor!r}; it must be above 0.")
        if not self.scale_dtype.is_floating_point:
            raise ConfigError(f"scale_dtype is {self.scale_dtype}; it must be a floating-point dtype.")

    @property
    def steps(self) -> int:
        return self.qmax - self.qmin

    @property
    def middle(self) -> float:
        """The code whose value a zero point of the float domain is."""
        return (self.qmin + self.qmax + 1) / 2


def grid_qparams(lo: Tensor, hi: Tensor, grid: Grid | Spec) -> tuple[Tensor, Tensor]:
    """Scale, and the code of zero, as float32. A range that holds nothing (lo > hi) counts as [0, 0].

    The code of zero is fractional only in the float domain without `preserve_zero`.
    """
    lo, hi = lo.float(), hi.float()
    keeps_zero = not isinstance(grid, Grid) or grid.preserve_zero
    steps, shift = grid.qmax - grid.qmin, grid.zero_point_shift
    if keeps_zero or grid.mapping != "affine":
        lo, hi = lo.clamp(max=0), hi.clamp(min=0)
    else:
        empty = lo > hi
        lo, hi = lo.masked_fill(empty, 0), hi.masked_fill(empty, 0)

    if grid.mapping != "affine":
        zero = math.trunc((grid.qmin + grid.qmax + 1) / 2)
        if grid.mapping == "symmetric":
            scale = _divided(torch.maximum(-lo, hi), steps / 2)
        else:
            below, above = max(zero - grid.qmin - shift, 0.5), max(grid.qmax - zero + shift, 0.5)
            scale = torch.maximum(_divided(-lo, below), _divided(hi, above))
        scale = _storable(scale, grid)
        return scale, torch.full_like(scale, zero)

    scale = _divided(hi / 2 - lo / 2, steps / 2)  # halved first: hi - lo can overflow
    if not keeps_zero:
        # Far from zero, float32 cannot tell finer steps apart, and the zero point would outgrow int32.
        scale = torch.maximum(scale, torch.maximum(-lo, hi) * 2.0**-22)
    scale = _storable(scale, grid)
    below_zero = shift - lo / scale
    if keeps_zero:
        return scale, (grid.qmin + below_zero.round()).clamp(grid.qmin, grid.qmax)
    is_float = isinstance(grid, Grid) and grid.zero_point_domain == "float"
    return scale, grid.qmin + (below_zero if is_float else below_zero.round())


def spec_qparams(lo: Tensor, hi: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """Scale and zero point, as float32 in the shape of `lo`, that cover [lo, hi] under `spec`."""
    if spec.scale is not None:
        like = lo.float()
        return torch.full_like(like, spec.scale), torch.full_like(like, spec.zero_point)
    return grid_qparams(lo, hi, spec)


def _divided(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_full((), divisor)  # CUDA would multiply by a Python number's reciprocal, and differ from the CPU


def _storable(scale: Tensor, grid: Grid | Spec) -> Tensor:
    """Floor the scale, and round it to its dtype before the zero point is derived from it."""
    dtype = grid.scale_dtype if isinstance(grid, Grid) else torch.float32
    if dtype.itemsize >= 4:
        return scale.clamp(max(grid.scale_floor, torch.finfo(torch.float32).tiny), torch.finfo(torch.float32).max)
    info = torch.finfo(dtype)
    return scale.clamp(max(grid.scale_floor, info.tiny * info.eps, 2.0**-126), info.max).to(dtype).float()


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
    origin = offset + spec.zero_point_shift
    return (origin + spec.qmin) * scale, (origin + spec.qmax) * scale
