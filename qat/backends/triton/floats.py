"""The kernel for floating-point activations. It finds each block's scale and rounds the block in one pass.

A tile is [blocks, bytes of the mask, 8 elements].
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.operands import TensorScale
from qat.backends.triton.activations import mask_bytes
from qat.backends.triton.arithmetic import (
    cover,
    divide,
    extend,
    finite_or_nan,
    fma,
    narrow,
    nearest_float,
    nearest_magnitude,
    scale_constants,
)
from qat.backends.triton.launch import Kernel, kernel
from qat.config.schema import Spec

_TILE_BYTES, _WARPS = 256, 4


@triton.jit
def _peaks(x: tl.tensor) -> tl.tensor:
    """The largest finite magnitude of each block; NaN if it has none."""
    return tl.max(tl.max(tl.abs(finite_or_nan(x)), 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _reciprocal(power: tl.tensor) -> tl.tensor:
    """Of a power of two."""
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _short_quotient(x: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """IEEE division of finite values by a divisor of four significant bits.

    Such a quotient never lies near the middle between two floats, so one correction settles it even where the
    reciprocal is some units off in its last place.
    """
    estimate = x * reciprocal
    return fma(fma(estimate, -divisor, x), reciprocal, estimate)


@triton.jit
def _two_level(x: tl.tensor, peak: tl.tensor, unit: tl.tensor, QMAX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The quotients and their scales: `qat.backends.minifloats.block_scale`, with a power of two as `unit`."""
    largest = tl.full(peak.shape, QMAX, tl.float32)
    wanted = _short_quotient(peak, largest, tl.full(peak.shape, 1 / QMAX, tl.float32)) * _reciprocal(unit)
    multiple = nearest_magnitude(wanted, "e4m3")
    scale = tl.where(multiple == 0, 1.0, multiple) * unit
    bounded = tl.minimum(tl.abs(x), scale * (2 * QMAX), tl.PropagateNan.ALL)
    return _short_quotient(bounded, scale, 1 / scale), scale


@triton.jit
def _blocks(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    rows: tl.tensor,
    site: tl.tensor,
    unit_ptr: tl.tensor,
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    MAPPING: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    FLOOR: tl.constexpr,
    OBSERVE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    # The last tile goes first: the end of a tensor that was just written is still in the cache.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * ROWS
    x_ptr, y_ptr = x_ptr + first * (8 * ROW_BYTES), y_ptr + first * (8 * ROW_BYTES)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BYTES)[None, :]
    is_row = row < tl.minimum(rows - first, ROWS).to(tl.int32)
    index = (row * ROW_BYTES + column)[:, :, None] * 8 + tl.arange(0, 8)
    peak = tl.zeros((ROWS, 1, 1), tl.float32)
    for start in range(0, ROW_BYTES if ROW_BYTES > BYTES else 0, BYTES):  # a long block is read again, from the cache
        exists = is_row & (start + column < ROW_BYTES)
        found = _peaks(tl.load(x_ptr + index + 8 * start, exists[:, :, None], other=0).to(tl.float32))
        peak = tl.where(found > peak, found, peak)
    for start in range(0, ROW_BYTES, BYTES):
        exists = is_row & (start + column < ROW_BYTES)
        x = tl.load(x_ptr + index + 8 * start, exists[:, :, None], other=0).to(tl.float32)
        if ROW_BYTES <= BYTES:
            found = _peaks(x)
            peak = tl.where(found > 0, found, 0.0)
        if OBSERVE:
            lo, hi = tl.load(min_ptr + site), tl.load(max_ptr + site)
            extend(min_ptr + site, max_ptr + site, nonfinite_ptr + site, x, exists[:, :, None], lo, hi)
        if MAPPING == "e4m3":
            u, scale = _two_level(x, peak, tl.load(unit_ptr + site), QMAX)
        else:
            scale, _ = cover(-peak, peak, MAPPING, QMIN, QMAX, SHIFT, FORMAT, FLOOR)
            u = x * _reciprocal(scale) if MAPPING == "e8m0" else divide(x, scale)
        element, inside = nearest_float(u, x, FORMAT)
        tl.store(y_ptr + index + 8 * start, narrow(element * scale, y_ptr.dtype.element_ty), exists[:, :, None])
        flat = tl.reshape(inside, (ROWS * BYTES, 8))
        mask = tl.reshape(mask_bytes(flat, flat, None, None), (ROWS, BYTES))
        tl.store(mask_ptr + first * ROW_BYTES + (row * ROW_BYTES + start + column), mask, exists)


@functools.cache
def _kernel(spec: Spec, width: int, observe: bool) -> Kernel:
    span = min(triton.next_power_of_2(width // 8), _TILE_BYTES)
    tile = {"ROW_BYTES": width // 8, "ROWS": _TILE_BYTES // span, "BYTES": span}
    return kernel(_blocks, 2, _WARPS, **scale_constants(spec), OBSERVE=observe, **tile)


def dynamic(x: Tensor, y: Tensor, spec: Spec, width: int, stored: TensorScale | None) -> Tensor:
    launch, size = _kernel(spec, width, stored is not None and stored.observe), x.numel()
    mask = x.new_empty(size // 8, dtype=torch.uint8)
    table = (0, None, None, None, None) if stored is None else (stored.site, stored.ranges.scale, *stored.ranges[3:6])
    launch(-(-size // (width * launch.constants["ROWS"])), x, y, mask, size // width, *table)
    return mask
