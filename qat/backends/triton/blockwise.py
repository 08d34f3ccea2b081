"""Kernels for quantize, dequantize and quantize-dequantize with parameters per block of any shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.grid import compute_dtype, dense_like
from qat.backends.operands import Ranges
from qat.backends.triton.arithmetic import divide, encode, narrow, widened
from qat.backends.triton.launch import kernel
from qat.backends.triton.tiling import Tiling, tile


class _Program(NamedTuple):
    """A program's tile, which it walks in `steps` slices along the axis that shares parameters."""

    elements: int
    warps: int
    steps: int = 1


# By job: the program where many elements share their parameters, and the one for short groups. The fastest on an H200.
_PROGRAMS = {
    "forward": (_Program(2048, 4), _Program(2048, 4)),
    "observing": (_Program(1024, 1, 4), _Program(1024, 2, 2)),
    "backward": (_Program(4096, 4, 4), _Program(1024, 4)),
}
_SHORT = 128  # elements of the longest short group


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
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's walk, its parameters, and its place among the partial sums. A slice is [ROWS, COLUMNS].

    The walk is the first slice's elements, their places along the shared axis, how many places the tile has there, and
    the distance in memory from one place to the next.
    """
    # Tiles are counted in 32 bits, where division is cheap, and elements in 64.
    band = tl.program_id(0) // column_tiles.to(tl.int32)
    column_tile = (tl.program_id(0) - band * column_tiles.to(tl.int32)).to(tl.int64)
    outer = (band * 0 if PER_ROW else band // row_tiles.to(tl.int32)).to(tl.int64)
    first_row = (band - outer * row_tiles) * (ROWS if PER_ROW else ROWS * STEPS)
    first_column = column_tile * (COLUMNS * STEPS if PER_ROW else COLUMNS)
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, column = first_row + down, first_column + across
    index = (outer * rows + row) * columns + column
    if PER_ROW:
        parameter, partial, exists = row, column_tile * rows + row, row < rows
        walk = index, across, tl.minimum(columns - first_column, COLUMNS * STEPS).to(tl.int32), 1
    else:
        parameter, partial, exists = outer * columns + column, band.to(tl.int64) * columns + column, column < columns
        walk = index, down, tl.minimum(rows - first_row, ROWS * STEPS).to(tl.int32), columns
    scale = tl.load(scale_ptr + parameter, exists, other=1.0)
    offset = tl.load(offset_ptr) if ONE_OFFSET else tl.load(offset_ptr + parameter, exists, other=0.0)
    return walk, scale, offset, parameter, partial, exists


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
    FORMAT: tl.constexpr,
    PER_ROW: tl.constexpr,
    ONE_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    AXIS: tl.constexpr = 1 if PER_ROW else 0
    SLICE: tl.constexpr = COLUMNS if PER_ROW else ROWS
    walk, scale, offset, parameter, _partial, exists = _locate(
        scale_ptr, offset_ptr, rows, columns, row_tiles, column_tiles, PER_ROW, ONE_OFFSET, ROWS, COLUMNS, STEPS
    )
    index, place, length, stride = walk
    coming = tl.load(x_ptr + index, exists & (place < length), other=0)
    if OBSERVE:
        known_lo = tl.load(min_ptr + parameter, exists, other=-float("inf"))
        known_hi = tl.load(max_ptr + parameter, exists, other=float("inf"))
    events = tl.zeros((ROWS, COLUMNS), scale.dtype)
    for step in tl.static_range(STEPS):
        here, valid = index + step * SLICE * stride, exists & (place + step * SLICE < length)
        x = coming.to(scale.dtype)
        if step + 1 < STEPS:  # on its way while this slice is worked on
            coming = tl.load(x_ptr + here + SLICE * stride, exists & (place + (step + 1) * SLICE < length), other=0)
        if FUNCTION == "dequantize":
            y = (x + offset) * scale
        else:
            _u, q, steps, _inside = encode(x, scale, offset, qmin, qmax, SHIFT, FORMAT)
            y = q if FUNCTION == "quantize" else steps * scale
        tl.store(y_ptr + here, narrow(y, y_ptr.dtype.element_ty), valid)
        if OBSERVE:
            events = tl.fma(x, tl.zeros_like(x), events)  # NaN once any value is not finite
            x = tl.fma(x, tl.where(valid, 0.0, float("nan")), x)  # NaN for all that must not count
            if step == 0:
                lo, hi = x, x
            else:
                lo, hi = widened(lo, hi, x)
    if OBSERVE:
        lo, hi = tl.min(lo, AXIS, keep_dims=True), tl.max(hi, AXIS, keep_dims=True)
        if (column_tiles if PER_ROW else row_tiles) == 1:  # no other program has these ranges
            tl.store(min_ptr + parameter, lo, lo < known_lo)
            tl.store(max_ptr + parameter, hi, hi > known_hi)
        else:
            tl.atomic_min(min_ptr + parameter, lo, lo < known_lo, sem="relaxed")
            tl.atomic_max(max_ptr + parameter, hi, hi > known_hi, sem="relaxed")
        events = tl.sum(events, AXIS, keep_dims=True)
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
    FORMAT: tl.constexpr,
    PER_ROW: tl.constexpr,
    ONE_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    AXIS: tl.constexpr = 1 if PER_ROW else 0
    SLICE: tl.constexpr = COLUMNS if PER_ROW else ROWS
    walk, scale, offset, _parameter, partial, exists = _locate(
        scale_ptr, offset_ptr, rows, columns, row_tiles, column_tiles, PER_ROW, ONE_OFFSET, ROWS, COLUMNS, STEPS
    )
    index, place, length, stride = walk
    ahead = exists & (place < length)
    coming, coming_grad = tl.load(x_ptr + index, ahead, other=0), tl.load(grad_ptr + index, ahead, other=0)
    grad_scale = tl.zeros((ROWS, COLUMNS), scale.dtype)
    grad_offset = tl.zeros((ROWS, COLUMNS), scale.dtype)
    for step in tl.static_range(STEPS):
        here, valid = index + step * SLICE * stride, ahead
        x, grad = coming.to(scale.dtype), coming_grad.to(scale.dtype)
        if step + 1 < STEPS:
            ahead = exists & (place + (step + 1) * SLICE < length)
            coming = tl.load(x_ptr + here + SLICE * stride, ahead, other=0)
            coming_grad = tl.load(grad_ptr + here + SLICE * stride, ahead, other=0)
        if FUNCTION == "dequantize":
            grad_x = grad * scale
            grad_scale, grad_offset = tl.fma(grad, x + offset, grad_scale), grad_offset + grad_x
        else:
            u, _q, steps, inside = encode(x, scale, offset, qmin, qmax, SHIFT, FORMAT)
            grad_x = tl.where(inside, grad, 0.0)
            if FUNCTION == "quantize":
                grad_offset -= grad_x
                grad_x = divide(grad_x, scale)
                grad_scale -= tl.where(inside, grad_x * u, 0.0)
            else:
                grad_scale = tl.fma(grad, tl.where(inside, steps - u, steps), grad_scale)
                grad_offset += tl.where(inside, 0.0, grad) * scale
        tl.store(grad_x_ptr + here, narrow(grad_x, grad_x_ptr.dtype.element_ty), valid)
    if NEEDS_SCALE:
        tl.store(grad_scale_ptr + partial, tl.sum(grad_scale, AXIS, keep_dims=True), exists)
    if NEEDS_OFFSET:
        tl.store(grad_offset_ptr + partial, tl.sum(grad_offset, AXIS, keep_dims=True), exists)


def _plan(job: str, x: Tensor, blocks: Sequence[int]) -> tuple[Tiling, _Program]:
    layout = tuple(x.shape), x.stride(), tuple(blocks)
    long, short = _PROGRAMS[job]
    tiling = tile(*layout, long.elements)
    if (tiling.tile_columns if tiling.per_row else tiling.tile_rows) > (_SHORT if tiling.per_row else long.steps):
        return tiling, long
    tiling = tile(*layout, short.elements)
    return tiling, short if tiling.per_row else short._replace(steps=min(short.steps, tiling.tile_rows))


def _arguments(
    function: str,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    blocks: Sequence[int],
    shift: float,
    format: str,
    job: str,
) -> tuple[Tiling, tuple[Any, ...], dict[str, Any]]:
    tiling, program = _plan(job, x, blocks)
    dtype = compute_dtype(x.dtype, qmin, qmax)
    one_offset = offset.numel() == 1
    scale, offset = scale.to(x.device, dtype), offset.to(x.device, dtype)
    scale, offset = tiling.spread(scale), offset if one_offset else tiling.spread(offset)
    constants = {
        "warps": program.warps,
        "FUNCTION": function,
        "SHIFT": shift,
        "FORMAT": format,
        "PER_ROW": tiling.per_row,
        "ONE_OFFSET": one_offset,
        "ROWS": tiling.tile_rows // (1 if tiling.per_row else program.steps),
        "COLUMNS": tiling.tile_columns // (program.steps if tiling.per_row else 1),
        "STEPS": program.steps,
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
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    if x.numel():
        x = dense_like(x, y)
        tiling, arguments, constants = _arguments(
            function, x, scale, offset, qmin, qmax, blocks, shift, format, "forward"
        )
        kernel(_forward, 4, OBSERVE=False, **constants)(tiling.programs, x, y, *arguments, None, None, None)
    return y


def can_observe(x: Tensor, blocks: Sequence[int]) -> bool:
    """Whether the kernel meets the ranges of a dense, non-empty `x` in row-major order, and each in one place."""
    tiling, _ = _plan("observing", x, blocks)
    axes = [axis for axis in tiling.order if tiling.grid[axis] > 1]
    return tiling.repeated == tiling.compact and axes == sorted(axes)


def forward_observing(x: Tensor, ranges: Ranges, blocks: Sequence[int]) -> Tensor:
    """Quantize-dequantize, and add `x` to the pending ranges. `ranges` holds this tensor's alone."""
    spec, y = ranges.spec, torch.empty_like(x)
    grid = ranges.scale, ranges.offset, spec.qmin, spec.qmax, blocks, spec.zero_point_shift, spec.format
    tiling, arguments, constants = _arguments("quantize_dequantize", x, *grid, "observing")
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
    format: str,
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
    tiling, arguments, constants = _arguments(function, x, scale, offset, qmin, qmax, blocks, shift, format, "backward")
    sums = [tiling.new_partial_sums(arguments[0]) if needed else None for _, needed in wanted]
    launch = kernel(_backward, 5, NEEDS_SCALE=needs_scale, NEEDS_OFFSET=needs_offset, **constants)
    launch(tiling.programs, x, grad, grad_x, *arguments, *sums)
    grad_scale, grad_offset = (
        p.new_empty(0) if partial is None else tiling.collect(partial, p.shape).to(p).contiguous()
        for (p, _), partial in zip(wanted, sums, strict=True)
    )
    return grad_x, grad_scale, grad_offset
