"""The compiled loops. They take addresses, because a NumPy view of a tensor is slow to make and pins its storage.

The loops over elements are free of branches, so that LLVM vectorizes them. Only sums and extrema are reordered.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic

_ZERO, _ONE, _INF = np.float32(0), np.float32(1), np.float32(np.inf)
_TOP, _BOTTOM, _NO = np.int32(0x7F800000), np.int32(-0x7F800001), np.int32(0)  # inf and -inf, `_ordered`
_HALF, _TINY, _HUGE = np.float32(0.5), np.finfo(np.float32).tiny, np.finfo(np.float32).max
FORWARD, BACKWARD, OBSERVE = range(3)
AFFINE, SYMMETRIC, NO_CLIP = range(3)

_intrinsic: Callable[..., Any] = intrinsic  # its first parameter is not one that callers pass
_inlined: Callable[..., Any] = numba.njit(inline="always", error_model="numpy")


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return numba.njit(function, nogil=True, error_model="numpy")


@_intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@_intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), generate


@numba.njit(fastmath={"reassoc"})
def _plus(total: Any, term: Any) -> Any:
    return total + term


@_inlined
def _floats(address: int, size: int) -> Any:
    return carray(_pointer(address), size, np.float32)


@_inlined
def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = low if x < low else x
    return high if x > high else x


@_inlined
def _encode(x: Any, scale: Any, offset: Any, grid: Any) -> Any:
    """The dequantized value in steps of the scale, its derivative by the scale, and whether x is inside the range."""
    qmin, qmax, shift = grid
    u = x / scale
    unclamped = np.rint(u - shift) - offset
    q = _clamp(unclamped, qmin, qmax)
    steps = q + offset + shift
    return steps, steps - (u if q == unclamped else _ZERO), q == unclamped


@_inlined
def _grid(qmin: int, qmax: int, shift: float) -> Any:
    return np.float32(qmin), np.float32(qmax), np.float32(shift)


@_inlined
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_inlined
def _unordered(key: Any) -> Any:
    return np.int32(_ordered(key)).view(np.float32)


@_inlined
def _widen(lo: Any, hi: Any, events: Any, x: Any) -> Any:
    """LLVM vectorizes the extrema of integers, but not those of floats."""
    key, finite = _ordered(np.float32(x).view(np.int32)), abs(x) < _INF
    lo, hi = min(lo, key if finite else _TOP), max(hi, key if finite else _BOTTOM)
    return lo, hi, max(events, _NO if finite else _TOP)


@_inlined
def _extend(pending: Any, site: int, lo: Any, hi: Any, events: Any) -> None:
    least, greatest = _floats(pending[0], site + 1), _floats(pending[1], site + 1)
    least[site] = min(least[site], _unordered(lo))
    greatest[site] = max(greatest[site], _unordered(hi))
    if events:
        _floats(pending[2], site + 1)[site] = 1


@_inlined
def _activate(x: Any, y: Any, mask: Any, scale: Any, offset: Any, grid: Any, low: Any, high: Any) -> Any:
    lo, hi, events = _TOP, _BOTTOM, _NO
    for i in range(len(x)):
        value = _clamp(x[i], low, high)
        steps, _, inside = _encode(value, scale, offset, grid)
        y[i] = steps * scale
        mask[i] = inside & (value != low) & (value != high)
        lo, hi, events = _widen(lo, hi, events, value)
    return lo, hi, events


@_compiled
def activation(tensors: Any, size: int, ranges: Any, site: int, limits: Any, clip: Any, observe: bool) -> None:
    x, y = _floats(tensors[0], size), _floats(tensors[1], size)
    mask = carray(_pointer(tensors[2]), size, np.uint8)
    scale, offset = _floats(ranges[0], site + 1)[site], _floats(ranges[1], site + 1)[site]
    grid, low, high = _grid(limits[0], limits[1], limits[2]), np.float32(clip[0]), np.float32(clip[1])
    if tensors[0] == tensors[1]:  # LLVM takes a scalar loop for two arrays that overlap, but not for one
        lo, hi, events = _activate(x, x, mask, scale, offset, grid, low, high)
    else:
        lo, hi, events = _activate(x, y, mask, scale, offset, grid, low, high)
    if observe:
        _extend(ranges[2:], site, lo, hi, events)


@_compiled
def masked(grad_address: int, result_address: int, mask_address: int, size: int) -> None:
    grad, result = _floats(grad_address, size), _floats(result_address, size)
    mask = carray(_pointer(mask_address), size, np.uint8)
    for i in range(size):
        value = grad[i]
        result[i] = value if mask[i] else _ZERO


@_compiled
def zero_masked(grad_address: int, mask_address: int, size: int) -> None:
    for start in range(0, size, 256):
        length = min(256, size - start)
        grad, mask = _floats(grad_address + 4 * start, length), carray(_pointer(mask_address + start), length, np.uint8)
        passing = np.uint8(1)
        for i in range(length):
            passing &= mask[i]
        if not passing:
            for i in range(length):
                value = grad[i]
                grad[i] = value if mask[i] else _ZERO


@_compiled
def _differentiate(tensors: Any, size: int, multiplier: Any, scale: Any, offset: Any, grid: Any, clip: Any) -> Any:
    """Write the input's gradient, and return the scale's and the offset's."""
    grad, x, result = _floats(tensors[0], size), _floats(tensors[1], size), _floats(tensors[2], size)
    low, high = np.float32(clip[0]), np.float32(clip[1])
    grad_scale, clamped = 0.0, 0.0
    for i in range(size):
        value, g = _clamp(x[i] * multiplier, low, high), grad[i]
        _, slope, inside = _encode(value, scale, offset, grid)
        result[i] = g if inside & (value != low) & (value != high) else _ZERO
        grad_scale, clamped = _plus(grad_scale, g * slope), _plus(clamped, _ZERO if inside else g)
    return grad_scale / multiplier, clamped * scale / multiplier


@_inlined
def _learn(gradients: Any, site: int, sums: int, amounts: Any) -> None:
    for row in range(sums):
        _floats(gradients[row], site + 1)[site] += amounts[row]


@_compiled
def learned(tensors: Any, size: int, ranges: Any, site: int, limits: Any, clip: Any, gradients: Any, sums: int) -> None:
    scale, offset = _floats(ranges[0], site + 1)[site], _floats(ranges[1], site + 1)[site]
    grid = _grid(limits[0], limits[1], limits[2])
    _learn(gradients, site, sums, _differentiate(tensors, size, _ONE, scale, offset, grid, clip))


@_compiled
def _cover(lo: Any, hi: Any, limits: Any, mapping: int, floor: float) -> Any:
    """The scale and offset for the range [lo, hi]: `qat.observers.mapping.spec_qparams`, operation for operation."""
    qmin, qmax, shift = limits
    lo, hi = min(lo, _ZERO), max(hi, _ZERO)
    zero_point = np.float32(np.trunc((qmin + qmax + 1) / 2))
    if mapping == NO_CLIP:
        below, above = max(zero_point - qmin - shift, 0.5), max(qmax - zero_point + shift, 0.5)
        scale = max(-lo / np.float32(below), hi / np.float32(above))
    else:
        scale = (hi * _HALF - lo * _HALF if mapping == AFFINE else max(-lo, hi)) / np.float32((qmax - qmin) / 2)
    scale = _clamp(scale, max(np.float32(floor), _TINY), _HUGE)
    if mapping == AFFINE:
        code = np.float32(qmin) + np.rint(np.float32(shift) - lo / scale)
        zero_point = _clamp(code, np.float32(qmin), np.float32(qmax))
    return scale, -zero_point


@_compiled
def dynamic(tensors: Any, rows: int, width: int, limits: Any, mapping: int, floor: float) -> None:
    grid = _grid(limits[0], limits[1], limits[2])
    for row in range(rows):
        x, y = _floats(tensors[0] + 4 * row * width, width), _floats(tensors[1] + 4 * row * width, width)
        lo, hi, events = _TOP, _BOTTOM, _NO
        for i in range(width):
            lo, hi, events = _widen(lo, hi, events, x[i])
        scale, offset = _cover(_unordered(lo), _unordered(hi), limits, mapping, floor)
        _activate(x, y, carray(_pointer(tensors[2] + row * width), width, np.uint8), scale, offset, grid, -_INF, _INF)


@_inlined
def _toward(old: Any, new: Any, share: Any) -> Any:
    """`torch.lerp`, rounded as it is."""
    return _fma(share, new - old, old) if share < _HALF else _fma(share - _ONE, new - old, new)


@_compiled
def commit(tensors: Any, size: int, momentum: float, restart: bool, limits: Any, mapping: int, floor: float) -> None:
    """A momentum of 0 stands for plain min-max."""
    scale, offset = _floats(tensors[0], size), _floats(tensors[1], size)
    pending_min, pending_max = _floats(tensors[2], size), _floats(tensors[3], size)
    nonfinite, least, greatest = _floats(tensors[4], size), _floats(tensors[5], size), _floats(tensors[6], size)
    known, events = carray(_pointer(tensors[7]), size, np.uint8), _floats(tensors[8], size)
    for i in range(size):
        lo, hi = pending_min[i], pending_max[i]
        if lo <= hi:
            if not restart and least[i] <= greatest[i]:
                if momentum:
                    lo, hi = _toward(least[i], lo, np.float32(momentum)), _toward(greatest[i], hi, np.float32(momentum))
                else:
                    lo, hi = min(lo, least[i]), max(hi, greatest[i])
            least[i], greatest[i], known[i] = lo, hi, 1
            scale[i], offset[i] = _cover(lo, hi, limits, mapping, floor)
        events[i] += nonfinite[i] > 0
        pending_min[i], pending_max[i], nonfinite[i] = _INF, -_INF, 0


@_compiled
def extrema(address: int, size: int, multiplier: Any, pending: Any, site: int) -> None:
    x = _floats(address, size)
    lo, hi, events = _TOP, _BOTTOM, _NO
    for i in range(size):
        lo, hi, events = _widen(lo, hi, events, x[i] * multiplier)
    _extend(pending, site, lo, hi, events)


@_compiled
def histogram(address: int, size: int, counts_address: int) -> None:
    """The bins of `qat.observers.histogram`."""
    counts = np.zeros(2048, np.int64)
    for bits in carray(_pointer(address), size, np.int32):
        magnitude = bits & 0x7FFFFFFF
        counts[(min(max((magnitude >> 19) - 1520, 0), 1023) ^ (bits >> 31)) + 1024] += magnitude < 0x7F800000
    total = _floats(counts_address, 2048)
    for i in range(2048):
        total[i] += counts[i]


@_compiled
def weight(job: int, entry: Any, tensors: Any, ranges: Any, limits: Any, gradients: Any, sums: int) -> None:
    """Do a job on one weight. `tensors` are the addresses of its gradient, itself, the flat output and multipliers."""
    start, rows, width, first_range, range_step, first_multiplier, rows_per_channel, _ = entry
    grid = _grid(limits[0], limits[1], limits[2])
    for row in range(rows):
        site, channel = first_range + row * range_step, first_multiplier + row // rows_per_channel
        multiplier = _floats(tensors[3], channel + 1)[channel] if first_multiplier >= 0 else _ONE
        scale, offset = _floats(ranges[0], site + 1)[site], _floats(ranges[1], site + 1)[site]
        skip = 4 * row * width
        grad, source, result = tensors[0] + skip, tensors[1] + skip, tensors[2] + 4 * start + skip
        x, y = _floats(source if job == FORWARD else grad, width), _floats(result, width)
        if job == OBSERVE:
            extrema(source, width, multiplier, ranges[2:], site)
        elif multiplier == 0:
            for i in range(width):
                y[i] = x[i]
        elif job == FORWARD and abs(multiplier) == 1:  # spares a division
            for i in range(width):
                y[i] = _encode(x[i] * multiplier, scale, offset, grid)[0] * scale * multiplier
        elif job == FORWARD:
            for i in range(width):
                y[i] = _encode(x[i] * multiplier, scale, offset, grid)[0] * scale / multiplier
        elif not sums:
            given = _floats(source, width)
            for i in range(width):
                value = x[i]
                y[i] = value if _encode(given[i] * multiplier, scale, offset, grid)[2] else _ZERO
        else:
            amounts = _differentiate((grad, source, result), width, multiplier, scale, offset, grid, (-np.inf, np.inf))
            _learn(gradients, site, sums, amounts)


@_compiled
def bias(entry: Any, address: int, out_address: int, scale_address: int) -> None:
    start, size, first_range, range_step, input_scale_address = entry
    x, y = _floats(address, size), _floats(out_address + 4 * start, size)
    scales = _floats(scale_address + 4 * first_range, size)
    for i in range(size):
        scale = np.float64(_floats(input_scale_address, 1)[0] * scales[i * range_step])
        y[i] = np.rint(x[i] / scale) * scale
