"""The kernel for ranges that come from the data: one for each token, or each group within a token."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.operands import TensorScale
from qat.backends.triton import floats
from qat.backends.triton.arithmetic import cover, encode, finite_or_nan, narrow, scale_constants
from qat.backends.triton.launch import Kernel, kernel
from qat.config.schema import Spec


@triton.jit
def _dynamic(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    rows: tl.tensor,
    MAPPING: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    FLOOR: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    # A tile is [rows, bytes of the mask, 8 elements]. A row is read twice, the second time from the cache.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lo, hi = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, ROW_BYTES, BYTES):
        column = start + tl.arange(0, BYTES)[None, :]
        index = (row * ROW_BYTES + column)[:, :, None] * 8 + tl.arange(0, 8)
        exists = (row < rows) & (column < ROW_BYTES)
        x = finite_or_nan(tl.load(x_ptr + index, exists[:, :, None], other=0).to(tl.float32))
        least, greatest = tl.min(tl.min(x, 2), 1), tl.max(tl.max(x, 2), 1)
        lo, hi = tl.where(least < lo, least, lo), tl.where(greatest > hi, greatest, hi)
    scale, offset = cover(lo[:, None, None], hi[:, None, None], MAPPING, QMIN, QMAX, SHIFT, FORMAT, FLOOR)
    for start in range(0, ROW_BYTES, BYTES):
        column = start + tl.arange(0, BYTES)[None, :]
        index = (row * ROW_BYTES + column)[:, :, None] * 8 + tl.arange(0, 8)
        exists = (row < rows) & (column < ROW_BYTES)
        x = tl.load(x_ptr + index, exists[:, :, None], other=0).to(tl.float32)
        _u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT, FORMAT)
        tl.store(y_ptr + index, narrow(steps * scale, y_ptr.dtype.element_ty), exists[:, :, None])
        mask = tl.sum(tl.where(inside, 1 << tl.arange(0, 8), 0), 2)
        tl.store(mask_ptr + row * ROW_BYTES + column, mask.to(tl.uint8), exists)


@functools.cache
def _kernel(spec: Spec, width: int) -> Kernel:
    span = min(triton.next_power_of_2(width // 8), 256)
    return kernel(_dynamic, 2, 4, **scale_constants(spec), ROW_BYTES=width // 8, ROWS=256 // span, BYTES=span)


def dynamic(x: Tensor, y: Tensor, spec: Spec, width: int, stored: TensorScale | None = None) -> Tensor:
    if spec.format != "int":
        return floats.dynamic(x, y, spec, width, stored)
    launch, size = _kernel(spec, width), x.numel()
    mask = x.new_empty(size // 8, dtype=torch.uint8)
    launch(-(-size // (width * launch.constants["ROWS"])), x, y, mask, size // width)
    return mask
