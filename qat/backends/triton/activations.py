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
from qat.backends.triton.arithmetic import encode, extend, grid_constants, narrow
from qat.backends.triton.launch import Kernel, kernel
from qat.config.schema import Spec

# Elements and warps of a program.
_FORWARD_TILE, _MASKED_TILE, _ZEROING_TILE, _LEARNED_TILE = (2048, 4), (4096, 8), (8192, 4), (4096, 8)

# "Slopes" are the elements' rounding errors in these parts of a step, which leave the largest code of int8 or int16
# free. ± that code marks an element that the clip or the grid has stopped: all those on one side have the derivatives
# of the clip's bound.
_COARSE_PARTS, _FINE_PARTS = tl.constexpr(250), tl.constexpr(65000)
_FINE_NAN = tl.constexpr(-32768.0)
_SLOPES = {"coarse slopes": torch.int8, "fine slopes": torch.int16}


@triton.jit
def _whole(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A small float, rounded. The sum's low bits are that number, and a conversion would take four times as long."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(dtype)


@triton.jit
def mask_bytes(x: tl.tensor, inside: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """A bit for each clipped element that passes a gradient.

    This computes in floats, which a GPU multiplies and adds twice as fast as it selects or adds integers.
    """
    bits = inside.to(tl.float32)
    if LOW is not None:
        bits = tl.fma(bits, (x != LOW).to(tl.float32), 0.0)
    if HIGH is not None:
        bits = tl.fma(bits, (x != HIGH).to(tl.float32), 0.0)
    low, high = tl.split(tl.reshape(bits, (bits.shape[0], 2, 2, 2)))
    low, high = tl.split(tl.fma(high, 2.0, low))
    nibbles = tl.fma(high, 4.0, low)  # in float32, a byte's two lie in different threads
    return _whole(tl.sum(nibbles * (1 << 4 * tl.arange(0, 2)).to(tl.float32), 1), tl.uint8)


@triton.jit
def _places(size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This tile's bytes and elements, and which of each exist.

    The last tile goes first: the end of a tensor that was just written is still in the cache.
    """
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * (TILE // 8)
    length = tl.minimum(size - first * 8, TILE).to(tl.int32)
    byte = tl.arange(0, TILE // 8)
    index = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    return first + byte, byte * 8 < length, first * 8 + index, index < length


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
def _to_code(
    x: tl.tensor, error: tl.tensor, inside: tl.tensor, passes: tl.tensor, HIGH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    PARTS: tl.constexpr = _COARSE_PARTS if dtype == tl.int8 else _FINE_PARTS
    STOPPED: tl.constexpr = 127.0 if dtype == tl.int8 else 32767.0
    above = ~inside & (error < 0)
    if HIGH is not None:
        above |= x == HIGH
    code = tl.where(inside & passes, error * PARTS, tl.where(above, STOPPED, -STOPPED))
    return _whole(code if dtype == tl.int8 else tl.where(x == x, code, _FINE_NAN), dtype)


@triton.jit
def _slope(
    x: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The derivative by the scale, and whether x is inside the range."""
    u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT, FORMAT)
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
    FORMAT: tl.constexpr,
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
    if OBSERVE:
        extend(min_ptr + site, max_ptr + site, nonfinite_ptr + site, x, exists, lo, hi)
    u, _q, steps, inside = encode(x, scale, offset, QMIN, QMAX, SHIFT, FORMAT)
    tl.store(y_ptr + index, narrow(steps * scale, y_ptr.dtype.element_ty), exists)
    if SAVE == "mask":
        tl.store(saved_ptr + byte, mask_bytes(x, inside, LOW, HIGH), byte_exists)
    if SAVE == "input":
        tl.store(saved_ptr + index, given, exists)
    if SAVE == "slopes":
        tl.store(saved_ptr + index, _to_code(x, steps - u, inside, passes, HIGH, saved_ptr.dtype.element_ty), exists)


@triton.jit
def _passing(grad: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask & (1 << tl.arange(0, 8)) != 0, grad, tl.zeros_like(grad))


@triton.jit
def _masked(
    grad_ptr: tl.tensor, grad_x_ptr: tl.tensor, size: tl.tensor, mask_ptr: tl.tensor, TILE: tl.constexpr
) -> None:
    byte, byte_exists, index, exists = _places(size, TILE)
    mask = tl.load(mask_ptr + byte[:, None], byte_exists[:, None], other=0).to(tl.int32)
    tl.store(grad_x_ptr + index, _passing(tl.load(grad_ptr + index, exists, other=0), mask), exists)


@triton.jit
def _zero_masked(grad_ptr: tl.tensor, size: tl.tensor, mask_ptr: tl.tensor, TILE: tl.constexpr) -> None:
    byte, byte_exists, index, exists = _places(size, TILE)
    if tl.min(tl.load(mask_ptr + byte, byte_exists, other=255).to(tl.int32)) != 255:
        mask = tl.load(mask_ptr + byte[:, None], byte_exists[:, None], other=255).to(tl.int32)
        touched = exists & (mask != 255)
        tl.store(grad_ptr + index, _passing(tl.load(grad_ptr + index, touched, other=0), mask), touched)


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
    FORMAT: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    SUMS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    _byte, _byte_exists, index, exists = _places(size, TILE)
    saved = tl.load(saved_ptr + index, exists, other=0)
    grad = tl.load(grad_ptr + index, exists, other=0).to(tl.float32)
    scale, offset = tl.load(scale_ptr + site), tl.load(offset_ptr + site)
    if saved.dtype.is_int():
        low = _slope(
            tl.full((), -float("inf") if LOW is None else LOW, tl.float32), scale, offset, QMIN, QMAX, SHIFT, FORMAT
        )
        high = _slope(
            tl.full((), float("inf") if HIGH is None else HIGH, tl.float32), scale, offset, QMIN, QMAX, SHIFT, FORMAT
        )
        code = saved.to(tl.float32) * (1 / (_COARSE_PARTS if saved.dtype == tl.int8 else _FINE_PARTS))
        passes, above = tl.abs(code) < 0.504, code > 0
        slope = tl.where(passes, code, tl.where(above, high[0], low[0]))
        inside = passes | (tl.where(above, high[1].to(tl.float32), low[1].to(tl.float32)) != 0)
        if saved.dtype == tl.int16:
            is_number = saved.to(tl.float32) != _FINE_NAN
            slope, inside = tl.where(is_number, slope, float("nan")), inside & is_number
    else:
        x, passes = _clip(saved.to(tl.float32), LOW, HIGH)
        slope, inside = _slope(x, scale, offset, QMIN, QMAX, SHIFT, FORMAT)
        passes &= inside
    tl.store(grad_x_ptr + index, narrow(tl.where(passes, grad, 0.0), grad_x_ptr.dtype.element_ty), exists)
    if SUMS > 0:
        tl.atomic_add(gradient_ptr + site, tl.sum(grad * slope), sem="relaxed")
    if SUMS > 1:
        clamped = tl.sum(tl.where(inside, 0.0, grad))
        tl.atomic_add(gradient_ptr + ranges + site, clamped * scale, clamped != 0, sem="relaxed")


def _constants(spec: Spec, clip: Clip) -> dict[str, str | float | None]:
    low, high = (float(bound) if math.isfinite(bound) else None for bound in clip or (-math.inf, math.inf))
    return {**grid_constants(spec), "LOW": low, "HIGH": high}


@functools.cache
def _forward_kernel(spec: Spec, clip: Clip, observe: bool, save: str) -> Kernel:
    (tile, warps), constants = _FORWARD_TILE, _constants(spec, clip)
    save = "slopes" if save in _SLOPES else save
    varying = 4 if save in ("input", "slopes") else 3
    return kernel(_forward, varying, warps, **constants, OBSERVE=observe, SAVE=save, TILE=tile)


@functools.cache
def _learned_kernel(spec: Spec, clip: Clip, sums: int) -> Kernel:
    tile, warps = _LEARNED_TILE
    return kernel(_learned, 4, warps, **_constants(spec, clip), SUMS=sums, TILE=tile)


_masked_kernel = kernel(_masked, 3, _MASKED_TILE[1], TILE=_MASKED_TILE[0])
_zeroing_kernel = kernel(_zero_masked, 2, _ZEROING_TILE[1], TILE=_ZEROING_TILE[0])


def activation(x: Tensor, y: Tensor, ranges: Ranges, site: int, clip: Clip, observe: bool, save: str) -> Tensor:
    spec, size = ranges.spec, x.numel()
    if save == "mask":
        saved = x.new_empty((size + 7) // 8, dtype=torch.uint8)
    elif save in _SLOPES:
        saved = torch.empty_like(x, dtype=_SLOPES[save])
    else:
        saved = torch.empty_like(x) if save == "input" else x
    launch = _forward_kernel(spec, clip, observe, save)
    launch(-(-size // _FORWARD_TILE[0]), x, y, size, saved, site, *ranges[1:6])
    return saved


def masked(grad: Tensor, grad_x: Tensor, mask: Tensor) -> None:
    size = grad.numel()
    _masked_kernel(-(-size // _MASKED_TILE[0]), grad, grad_x, size, mask)


def zero_masked(grad: Tensor, mask: Tensor) -> None:
    size = grad.numel()
    _zeroing_kernel(-(-size // _ZEROING_TILE[0]), grad, size, mask)


def learned(grad: Tensor, saved: Tensor, grad_x: Tensor, ranges: Ranges, site: int, clip: Clip, sums: int) -> None:
    spec, size = ranges.spec, grad.numel()
    launch = _learned_kernel(spec, clip, sums)
    parameters = ranges.scale, ranges.offset, ranges.gradient, ranges.scale.numel()
    launch(-(-size // _LEARNED_TILE[0]), grad, saved, grad_x, size, site, *parameters)
