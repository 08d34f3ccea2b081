"""Kernels for quantize, dequantize and quantize-dequantize with parameters per block of any shape."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.grid import compute_dtype, dense_like
from qat.backends.operands import Ranges
from qat.backends.triton.arithmetic import divide, encode, narrow
from qat.backends.triton.launch import kernel
from qat.backends.triton.tiling import Tiling, tile

# Elements and warps of a program.
_FORWARD_TILE, _OBSERVING_TILE, _BACKWARD_TILE = (4096, 8), (4096, 8), (4096, 8)


@triton.jit
def _locate(
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    PER_ROW: tl.constexpr,
    ONE_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's elements, their parameters, and its place among the partial sums."""
    # Tiles are counted in 32 bits, where division is cheap, and elements in 64.
    band = tl.program_id(0) // column_tiles.to(tl.int32)
    column_tile = (tl.program_id(0) - band * column_tiles.to(tl.int32)).to(tl.int64)
    outer = (band * 0 if PER_ROW else band // row_tiles.to(tl.int32)).to(tl.int64)
    row = (band - outer * row_tiles) * ROWS + tl.arange(0, ROWS)[:, None]
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if PER_ROW:
        parameter, partial, exists = row, column_tile * rows + row, row < rows
    else:
        parameter, partial, exists = outer * columns + column, band.to(tl.int64) * columns + column, column < columns
    scale = tl.load(scale_ptr + parameter, exists, other=1.0)
    offset = tl.load(offset_ptr) if ONE_OFFSET else tl.load(offset_ptr + parameter, exists, other=0.0)
    index, valid = (outer * rows + row) * columns + column, (row < rows) & (column < columns)
    return index, valid, scale, offset, parameter, partial, exists


@triton.jit
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    columns: tl.tensor,
    offset_ptr: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    OBSERVE: tl.constexpr,
    FUNCTION: tl.constexpr,
    SHIFT: tl.constexpr,
    PER_ROW: tl.constexpr,
    ONE_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, valid, scale, offset, parameter, _partial, exists = _locate(
        scale_ptr, offset_ptr, rows, columns, row_tiles, column_tiles, PER_ROW, ONE_OFFSET, ROWS, COLUMNS
    )
    x = tl.load(x_ptr + index, valid, other=0).to(scale.dtype)
    if OBSERVE:
        known_lo = tl.load(min_ptr + parameter, exists, other=-float("inf"))
        known_hi = tl.load(max_ptr + parameter, exists, other=float("inf"))
    if FUNCTION == "dequantize":
        y = (x + offset) * scale
    else:
        _u, q, steps, _inside = encode(x, scale, offset, qmin, qmax, SHIFT)
        y = q if FUNCTION == "quantize" else steps * scale
    tl.store(y_ptr + index, narrow(y, y_ptr.dtype.element_ty), valid)
    if OBSERVE:
        AXIS: tl.constexpr = 1 if PER_ROW else 0
        events = tl.sum(x * 0, AXIS, keep_dims=True)  # NaN if any value is not finite
        x = tl.where(valid, x + x * 0, float("nan"))
        lo, hi = tl.min(x, AXIS, keep_dims=True), tl.max(x, AXIS, keep_dims=True)
        if (column_tiles if PER_ROW else row_tiles) == 1:  # no other program has these ranges
            tl.store(min_ptr + parameter, lo, lo < known_lo)
            tl.store(max_ptr + parameter, hi, hi > known_hi)
        else:
            tl.atomic_min(min_ptr + parameter, lo, lo < known_lo, sem="relaxed")
            tl.atomic_max(max_ptr + parameter, hi, hi > known_hi, sem="relaxed")
        tl.store(nonfinite_ptr + parameter, 1.0, events != events)


@triton.jit
def _backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    columns: tl.tensor,
    offset_ptr: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    grad_scale_ptr: tl.tensor,
    grad_offset_ptr: tl.tensor,
    NEEDS_SCALE: tl.constexpr,
    NEEDS_OFFSET: tl.constexpr,
    FUNCTION: tl.constexpr,
    SHIFT: tl.constexpr,
    PER_ROW: tl.constexpr,
    ONE_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, valid, scale, offset, _parameter, partial, exists = _locate(
        scale_ptr, offset_ptr, rows, columns, row_tiles, column_tiles, PER_ROW, ONE_OFFSET, ROWS, COLUMNS
    )
    x = tl.load(x_ptr + index, valid, other=0).to(scale.dtype)
    grad = tl.load(grad_ptr + index, valid, other=0).to(scale.dtype)
    if FUNCTION == "dequantize":
        grad_x, grad_scale, grad_offset = grad * scale, grad * (x + offset), grad * scale
    else:
        u, _q, steps, inside = encode(x, scale, offset, qmin, qmax, SHIFT)
        grad_x = tl.where(inside, grad, 0.0)
        if FUNCTION == "quantize":
            grad_offset = -grad_x
            grad_x = divide(grad_x, scale)
            grad_scale = tl.where(inside, -grad_x * u, 0.0)
        else:
            grad_scale = grad * tl.where(inside, steps - u, steps)
            grad_offset = tl.where(inside, 0.0, grad) * scale
    tl.store(grad_x_ptr + index, narrow(grad_x, grad_x_ptr.dtype.element_ty), valid)
    if NEEDS_SCALE:
        tl.store(grad_scale_ptr + partial, tl.sum(grad_scale, 1 if PER_ROW else 0, keep_dims=True), exists)
    if NEEDS_OFFSET:
        tl.store(grad_offset_ptr + partial, tl.sum(grad_offset, 1 if PER_ROW else 0, keep_dims=True), exists)


def _arguments(
    function: str,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    blocks: Sequence[int],
    shift: float,
    size: tuple[int, int],
) -> tuple[Tiling, tuple[Any, ...], dict[str, Any]]:
    tiling = tile(tuple(x.shape), x.stride(), tuple(blocks), size[0])
    dtype = compute_dtype(x.dtype, qmin, qmax)
    one_offset = offset.numel() == 1
    scale, offset = scale.to(x.device, dtype), offset.to(x.device, dtype)
    scale, offset = tiling.spread(scale), offset if one_offset else tiling.spread(offset)
    constants = {
        "warps": size[1],
        "FUNCTION": function,
        "SHIFT": shift,
        "PER_ROW": tiling.per_row,
        "ONE_OFFSET": one_offset,
        "ROWS": tiling.tile_rows,
        "COLUMNS": tiling.tile_columns,
    }
    arguments = scale, tiling.columns, offset, tiling.rows, tiling.row_tiles, tiling.column_tiles, qmin, qmax
    return tiling, arguments, constants


def forward(
    function: str,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    blocks: Sequence[int],
    shift: float,
    dtype: torch.dtype,
) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    if x.numel():
        x = dense_like(x, y)
        tiling, arguments, constants = _arguments(function, x, scale, offset, qmin, qmax, blocks, shift, _FORWARD_TILE)
        kernel(_forward, 4, OBSERVE=False, **constants)(tiling.programs, x, y, *arguments, None, None, None)
    return y


def can_observe(x: Tensor, blocks: Sequence[int]) -> bool:
    """Whether the kernel meets the ranges of a dense, non-empty `x` in row-major order, and each in one place."""
    tiling = tile(tuple(x.shape), x.stride(), tuple(blocks), _OBSERVING_TILE[0])
    axes = [axis for axis in tiling.order if tiling.grid[axis] > 1]
    return tiling.repeated == tiling.compact and axes == sorted(axes)


def forward_observing(x: Tensor, ranges: Ranges, blocks: Sequence[int]) -> Tensor:
    """Quantize-dequantize, and add `x` to the pending ranges. `ranges` holds this tensor's alone."""
    spec, y = ranges.spec, torch.empty_like(x)
    grid = ranges.scale, ranges.offset, spec.qmin, spec.qmax, blocks, spec.zero_point_shift
    tiling, arguments, constants = _arguments("quantize_dequantize", x, *grid, _OBSERVING_TILE)
    kernel(_forward, 4, OBSERVE=True, **constants)(tiling.programs, x, y, *arguments, *ranges[3:6])
    return y


def backward(
    function: str,
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    blocks: Sequence[int],
    shift: float,
    needs_scale: bool,
    needs_offset: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the input, scale and offset. One that is not needed is empty."""
    grad_x = torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else grad.dtype)
    wanted = (scale, needs_scale), (offset, needs_offset)
    if not x.numel():
        grad_scale, grad_offset = (p.new_zeros(p.shape if needed else 0) for p, needed in wanted)
        return grad_x, grad_scale, grad_offset
    x, grad = dense_like(x, grad_x), dense_like(grad, grad_x)
    tiling, arguments, constants = _arguments(function, x, scale, offset, qmin, qmax, blocks, shift, _BACKWARD_TILE)
    sums = [tiling.new_partial_sums(arguments[0]) if needed else None for _, needed in wanted]
    launch = kernel(_backward, 5, NEEDS_SCALE=needs_scale, NEEDS_OFFSET=needs_offset, **constants)
    launch(tiling.programs, x, grad, grad_x, *arguments, *sums)
    grad_scale, grad_offset = (
        p.new_empty(0) if partial is None else tiling.collect(partial, p.shape).to(p).contiguous()
        for (p, _), partial in zip(wanted, sums, strict=True)
    )
    return grad_x, grad_scale, grad_offset
