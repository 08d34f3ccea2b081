"""Kernels for activations with one stored range. They see any dense tensor as flat memory.

A tile is [bytes of the mask, 8 elements].
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.operands import Clip, Ranges
from qat.backends.triton.arithmetic import encode, extend, narrow
from qat.backends.triton.launch import Kernel, kernel

# Elements and warps of a program.
_FORWARD_TILE, _MASKED_TILE, _LEARNED_TILE = (4096, 8), (4096, 8), (4096, 8)

# A byte of "slopes" is an element's rounding error in these parts of a step, so at most 125 either way. ±127 marks an
# element that the clip or the grid has stopped: all those on one side have the derivatives of the clip's bound.
_PARTS = tl.constexpr(250)


@triton.jit
def pack(inside: tl.tensor) -> tl.tensor:
    """One byte from each eight flags along the last axis."""
    return tl.sum(tl.where(inside, 1 << tl.arange(0, 8), 0), -1).to(tl.uint8)


@triton.jit
def _places(size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This tile's bytes and elements, and which of each exist."""
    byte = tl.program_id(0).to(tl.int64) * (TILE // 8) + tl.arange(0, TILE // 8)
    index = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    return byte, byte * 8 < size, index, index < size


@triton.jit
def _clip(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The clipped values, and where the clip passes a gradient."""
    passes = tl.full(x.shape, 1, tl.int1)
    if LOW is not None:
        x = tl.maximum(x, LOW, tl.PropagateNan.ALL)
        passes = x != LOW
    if HIGH is not None:
        x = tl.minimum(x, HIGH, tl.PropagateNan.ALL)
        passes &= x != HIGH
    return x, passes


@triton.jit
def _to_byte(x: tl.tensor, error: tl.tensor, inside: tl.tensor, passes: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    above = ~inside & (error < 0)
    if HIGH is not None:
        above |= x == HIGH
    # The sum is rounded to a whole number, whose low byte is the code. A conversion would take four times as long.
    code = tl.where(inside & passes, error * _PARTS, tl.where(above, 127.0, -127.0)) + 1.5 * 2**23
    return code.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _slope(
    x: tl.tensor, scale: tl.tensor, offset: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr, SHIFT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The derivative by the scale, and whether x is inside the range."""
    u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT)
    return tl.where(inside, steps - u, steps), inside


@triton.jit
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    size: tl.tensor,
    saved_ptr: tl.tensor,
    site: tl.tensor,
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    OBSERVE: tl.constexpr,
    SAVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    byte, byte_exists, index, exists = _places(size, TILE)
    given = tl.load(x_ptr + index, exists, other=0)
    scale, offset = tl.load(scale_ptr + site), tl.load(offset_ptr + site)
    lo, hi = tl.load(min_ptr + site), tl.load(max_ptr + site)
    x, passes = _clip(given.to(tl.float32), LOW, HIGH)
    u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT)
    tl.store(y_ptr + index, narrow(steps * scale, y_ptr.dtype.element_ty), exists)
    if SAVE == "mask":
        tl.store(saved_ptr + byte, pack(inside & passes), byte_exists)
    if SAVE == "input":
        tl.store(saved_ptr + index, given, exists)
    if SAVE == "slopes":
        tl.store(saved_ptr + index, _to_byte(x, steps - u, inside, passes, HIGH), exists)
    if OBSERVE:
        extend(min_ptr + site, max_ptr + site, nonfinite_ptr + site, x, exists, lo, hi)


@triton.jit
def _masked(
    grad_ptr: tl.tensor, grad_x_ptr: tl.tensor, size: tl.tensor, mask_ptr: tl.tensor, TILE: tl.constexpr
) -> None:
    byte, byte_exists, index, exists = _places(size, TILE)
    mask = tl.load(mask_ptr + byte[:, None], byte_exists[:, None], other=0).to(tl.int32)
    grad = tl.load(grad_ptr + index, exists, other=0)
    tl.store(grad_x_ptr + index, tl.where(mask & (1 << tl.arange(0, 8)) != 0, grad, tl.zeros_like(grad)), exists)


@triton.jit
def _learned(
    grad_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    size: tl.tensor,
    site: tl.tensor,
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    ranges: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    SUMS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    _byte, _byte_exists, index, exists = _places(size, TILE)
    saved = tl.load(saved_ptr + index, exists, other=0)
    grad = tl.load(grad_ptr + index, exists, other=0).to(tl.float32)
    scale, offset = tl.load(scale_ptr + site), tl.load(offset_ptr + site)
    if saved.dtype == tl.int8:
        low = _slope(tl.full((), -float("inf") if LOW is None else LOW, tl.float32), scale, offset, QMIN, QMAX, SHIFT)
        high = _slope(tl.full((), float("inf") if HIGH is None else HIGH, tl.float32), scale, offset, QMIN, QMAX, SHIFT)
        code = saved.to(tl.float32) * (1 / _PARTS)
        passes, above = tl.abs(code) < 0.504, code > 0
        slope = tl.where(passes, code, tl.where(above, high[0], low[0]))
        inside = passes | (tl.where(above, high[1].to(tl.float32), low[1].to(tl.float32)) != 0)
    else:
        x, passes = _clip(saved.to(tl.float32), LOW, HIGH)
        slope, inside = _slope(x, scale, offset, QMIN, QMAX, SHIFT)
        passes &= inside
    tl.store(grad_x_ptr + index, narrow(tl.where(passes, grad, 0.0), grad_x_ptr.dtype.element_ty), exists)
    if SUMS > 0:
        tl.atomic_add(gradient_ptr + site, tl.sum(grad * slope), sem="relaxed")
    if SUMS > 1:
        clamped = tl.sum(tl.where(inside, 0.0, grad))
        tl.atomic_add(gradient_ptr + ranges + site, clamped * scale, clamped != 0, sem="relaxed")


def _constants(qmin: int, qmax: int, shift: float, clip: Clip) -> dict[str, float | None]:
    low, high = (float(bound) if math.isfinite(bound) else None for bound in clip or (-math.inf, math.inf))
    return {"QMIN": qmin, "QMAX": qmax, "SHIFT": shift, "LOW": low, "HIGH": high}


@functools.cache
def _forward_kernel(qmin: int, qmax: int, shift: float, clip: Clip, observe: bool, save: str) -> Kernel:
    (tile, warps), constants = _FORWARD_TILE, _constants(qmin, qmax, shift, clip)
    varying = 4 if save in ("input", "slopes") else 3
    return kernel(_forward, varying, warps, **constants, OBSERVE=observe, SAVE=save, TILE=tile)


@functools.cache
def _learned_kernel(qmin: int, qmax: int, shift: float, clip: Clip, sums: int) -> Kernel:
    tile, warps = _LEARNED_TILE
    return kernel(_learned, 4, warps, **_constants(qmin, qmax, shift, clip), SUMS=sums, TILE=tile)


_masked_kernel = kernel(_masked, 3, _MASKED_TILE[1], TILE=_MASKED_TILE[0])


def activation(x: Tensor, y: Tensor, ranges: Ranges, site: int, clip: Clip, observe: bool, save: str) -> Tensor:
    spec, size = ranges.spec, x.numel()
    if save == "mask":
        saved = x.new_empty((size + 7) // 8, dtype=torch.uint8)
    elif save == "slopes":
        saved = torch.empty_like(x, dtype=torch.int8)
    else:
        saved = torch.empty_like(x) if save == "input" else x
    launch = _forward_kernel(spec.qmin, spec.qmax, spec.zero_point_shift, clip, observe, save)
    launch(-(-size // _FORWARD_TILE[0]), x, y, size, saved, site, *ranges[1:6])
    return saved


def masked(grad: Tensor, grad_x: Tensor, mask: Tensor) -> None:
    size = grad.numel()
    _masked_kernel(-(-size // _MASKED_TILE[0]), grad, grad_x, size, mask)


def learned(grad: Tensor, saved: Tensor, grad_x: Tensor, ranges: Ranges, site: int, clip: Clip, sums: int) -> None:
    spec, size = ranges.spec, grad.numel()
    launch = _learned_kernel(spec.qmin, spec.qmax, spec.zero_point_shift, clip, sums)
    parameters = ranges.scale, ranges.offset, ranges.gradient, ranges.scale.numel()
    launch(-(-size // _LEARNED_TILE[0]), grad, saved, grad_x, size, site, *parameters)
