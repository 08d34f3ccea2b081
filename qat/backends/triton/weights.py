"""Kernels that take many weights, or many biases, in one launch.

What never changes about each tensor is in a table on the device. Addresses, which can change in every step, are launch
arguments, so nothing is copied to the device and a CUDA graph can hold the launch. A program works through a few whole
rows of one weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends import operands
from qat.backends.operands import BiasTable, Ranges, WeightTable
from qat.backends.triton.arithmetic import divide, encode, finite_or_nan, grid_constants, narrow, round_half_even
from qat.backends.triton.launch import kernel

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_FIELDS = tl.constexpr(operands.FIELDS)


def tile_shape(widths: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of the tile for weights with rows of these widths."""
    return (128, 16) if max(widths) <= 16 else (64, 32) if max(widths) <= 64 else (8, 256)


@triton.jit
def _pick(values: tl.tuple, position: tl.tensor) -> tl.tensor:
    chosen = values[0].to(tl.int64)
    for i in tl.static_range(1, len(values)):
        chosen = tl.where(position == i, values[i].to(tl.int64), chosen)
    return chosen


@triton.jit
def _span(
    tensors: tl.tuple,
    grid: tl.tuple,
    row: tl.tensor,
    exists: tl.tensor,
    layout: tl.tuple,
    JOB: tl.constexpr,
    SCALED: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    STRIDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Do the job on whole rows. Returns, for each: its extrema and if all is finite, or its parameters' gradients."""
    weight_ptr, grad_ptr, out_ptr = tensors
    scale, offset, multiplier = grid
    width, across, run = layout
    if STRIDED and ALIGNED:  # so runs are single elements, and neighbouring rows are neighbours
        across = across // 8 * 8  # tells the compiler
        origin = row // across * across * (width - 1) + row
    elif STRIDED:
        origin = row // across * across * (width - run) + row * run
    else:
        if ALIGNED:
            width = width // 8 * 8
        origin = row * width
    first = tl.full((row.shape[0], COLUMNS), float("inf") if JOB == "observe" else 0.0, tl.float32)
    second, third = -first, tl.zeros_like(first)
    discarded, divisor = multiplier == 0, tl.where(multiplier == 0, 1.0, multiplier)
    start = 0
    while start < width:
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        if STRIDED and ALIGNED:
            index = origin + column * across
        elif STRIDED:
            index = origin + column // run.to(tl.int32) * (across - 1) * run + column
        else:
            index = origin + column
        valid = exists & (column < width)
        weights, grads = weight_ptr + index, grad_ptr + index
        outputs = out_ptr + index
        if STRIDED and ALIGNED:
            weights = tl.max_contiguous(tl.multiple_of(weights, (16, 16)), (8, 1))
            grads = tl.max_contiguous(tl.multiple_of(grads, (16, 16)), (8, 1))
            outputs = tl.max_contiguous(tl.multiple_of(outputs, (16, 16)), (8, 1))
        elif ALIGNED:
            weights, grads = tl.multiple_of(weights, (16, 16)), tl.multiple_of(grads, (16, 16))
            outputs = tl.multiple_of(outputs, (16, 16))
        weight = tl.load(weights, valid, other=0).to(tl.float32)
        x = weight * multiplier if SCALED else weight
        if JOB == "observe":
            x = finite_or_nan(x)
            first, second = tl.where(valid & (x < first), x, first), tl.where(valid & (x > second), x, second)
            third += x * 0
        else:
            u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT, FORMAT)
            if JOB == "forward":
                result = tl.where(discarded, weight, divide(steps * scale, divisor)) if SCALED else steps * scale
            else:
                grad = tl.load(grads, valid, other=0).to(tl.float32)
                result = tl.where(inside | discarded, grad, 0.0)
                first += grad * tl.where(inside, steps - u, steps)
                second += tl.where(inside, 0.0, grad)
            tl.store(outputs, narrow(result, out_ptr.dtype.element_ty), valid)
        start += COLUMNS
    if JOB == "observe":
        first, second = tl.min(first, 1, keep_dims=True), tl.max(second, 1, keep_dims=True)
    else:
        first = tl.where(discarded, 0.0, tl.sum(first, 1, keep_dims=True) / divisor)
        second = tl.where(discarded, 0.0, tl.sum(second, 1, keep_dims=True) / divisor * scale)
    return first, second, tl.sum(third, 1, keep_dims=True) == 0


@triton.jit
def _weights(
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    owner_ptr: tl.tensor,
    multiplier_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    weight_addresses: tl.tuple,
    grad_addresses: tl.tuple,
    JOB: tl.constexpr,
    SUMS: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    SCALED: tl.constexpr,
    STRIDED: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    owner = tl.load(owner_ptr + tl.program_id(0)).to(tl.int32)
    weight_address, grad_address = _pick(weight_addresses, owner), _pick(grad_addresses, owner)
    if JOB == "backward":  # noqa: SIM102
        if grad_address == 0:
            return
    entry = table_ptr + owner * _FIELDS  # in the order of `operands.Entry`
    start, rows, width, first_range = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    range_step, first_multiplier = tl.load(entry + 4), tl.load(entry + 5)
    rows_per_channel, first_tile = tl.load(entry + 6), tl.load(entry + 7)
    across, run = tl.load(entry + 8), tl.load(entry + 9)

    row = (tl.program_id(0) - first_tile) * ROWS + tl.arange(0, ROWS)[:, None]
    exists, site = row < rows, first_range + row * range_step
    multiplier = tl.full((ROWS, 1), 1.0, tl.float32)
    if SCALED:
        channel = first_multiplier + row.to(tl.int32) // rows_per_channel.to(tl.int32)
        multiplier = tl.load(multiplier_ptr + channel, exists & (first_multiplier >= 0), other=1.0)
    grid = tl.load(scale_ptr + site, exists, other=1.0), tl.load(offset_ptr + site, exists, other=0.0), multiplier
    tensors = weight_address.to(tl.pointer_type(WEIGHT)), grad_address.to(tl.pointer_type(GRAD)), out_ptr + start
    layout = width, across, run
    if ((weight_address | grad_address) & 15 | (across & 7 | run - 1 if STRIDED else width & 7)) == 0:
        whole = row < rows // 8 * 8 if STRIDED else exists
        first, second, finite = _span(
            tensors, grid, row, whole, layout, JOB, SCALED, QMIN, QMAX, SHIFT, FORMAT, COLUMNS, True, STRIDED
        )
    else:
        first, second, finite = _span(
            tensors, grid, row, exists, layout, JOB, SCALED, QMIN, QMAX, SHIFT, FORMAT, COLUMNS // 8, False, STRIDED
        )

    if JOB == "observe":
        if range_step == 0:
            tl.atomic_min(first_ptr + first_range, tl.min(first), sem="relaxed")
            tl.atomic_max(second_ptr + first_range, tl.max(second), sem="relaxed")
        else:
            tl.store(first_ptr + site, first, first < tl.load(first_ptr + site, exists, other=-float("inf")))
            tl.store(second_ptr + site, second, second > tl.load(second_ptr + site, exists, other=float("inf")))
        tl.store(nonfinite_ptr + site, 1.0, exists & ~finite)
    if SUMS > 0:
        tl.atomic_add(first_ptr + site, first, exists, sem="relaxed")
    if SUMS > 1:
        tl.atomic_add(second_ptr + site, second, exists & (second != 0), sem="relaxed")


def _padded(addresses: Sequence[int]) -> tuple[int, ...]:
    """Only a few lengths are ever compiled."""
    slots = next(slots for slots in (1, 8, operands.MAX_TENSORS) if len(addresses) <= slots)
    return (*addresses, *[0] * (slots - len(addresses)))


def weights(
    job: str,
    table: WeightTable,
    ranges: Ranges,
    multipliers: Tensor,
    addresses: Sequence[int],
    grad_addresses: Sequence[int],
    out: Tensor,
    grad_dtype: torch.dtype,
    sums: int,
) -> None:
    spec, padded = ranges.spec, _padded(addresses)
    results: Any = ranges.gradient.unbind() if sums and ranges.gradient is not None else ranges[3:5]
    launch = kernel(
        _weights,
        1,
        4,
        JOB=job,
        SUMS=sums,
        WEIGHT=_DTYPES[table.dtype],
        GRAD=_DTYPES[grad_dtype],
        SCALED=table.is_scaled,
        STRIDED=table.is_strided,
        **grid_constants(spec),
        ROWS=table.tile[0],
        COLUMNS=table.tile[1],
        SLOTS=len(padded),
    )
    tables = table.on_device, table.owners, multipliers, ranges.scale, ranges.offset
    launch(len(table.owners), out, *tables, *results, ranges.nonfinite, padded, _padded(grad_addresses))


@triton.jit
def _biases(
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    addresses: tl.tuple,
    BIAS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    bias_ptr = _pick(addresses, tl.program_id(0)).to(tl.pointer_type(BIAS))
    entry = table_ptr + tl.program_id(0) * 5  # in the order of `operands.BiasEntry`
    start, size, first_range, range_step = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    input_scale = tl.load(tl.load(entry + 4).to(tl.pointer_type(tl.float32)))
    done = 0
    while done < size:
        index = done + tl.arange(0, 512)
        scale = input_scale * tl.load(scale_ptr + first_range + index * range_step, index < size, other=1.0)
        bias = tl.load(bias_ptr + index, index < size, other=0).to(tl.float32).to(tl.float64)
        rounded = round_half_even(bias / scale.to(tl.float64)) * scale.to(tl.float64)
        tl.store(out_ptr + start + index, narrow(rounded, out_ptr.dtype.element_ty), index < size)
        done += 512


def biases(table: BiasTable, scale: Tensor, addresses: Sequence[int], out: Tensor) -> None:
    padded = _padded(addresses)
    kernel(_biases, 1, BIAS=_DTYPES[table.dtype], SLOTS=len(padded))(
        len(addresses), out, table.on_device, scale, padded
    )
