"""The compiled loops. They take addresses, because a NumPy view of a tensor is slow to make and pins its storage.

The loops over elements are free of branches, so that LLVM vectorizes them. Only sums and extrema are reordered.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from qat.backends.cpu.threads import NOTHING, PART, compiled, floats, inlined, job_at, loop, merge, pointer
from qat.config.schema import FLOATS

_SCALE = FLOATS["e4m3"]
_ZERO, _ONE, _INF = np.float32(0), np.float32(1), np.float32(np.inf)
_TOP, _BOTTOM, _NO = np.int32(0x7F800000), np.int32(-0x7F800001), np.int32(0)  # inf and -inf, `_ordered`
_HALF, _TINY, _HUGE = np.float32(0.5), np.finfo(np.float32).tiny, np.finfo(np.float32).max
FORWARD, BACKWARD, OBSERVE = range(3)
AFFINE, SYMMETRIC, NO_CLIP, E8M0, E4M3 = range(5)
_E4M3_LIFT, _E4M3_LEAST, _E4M3_LARGEST = map(np.float32, (2 ** (23 - _SCALE.mantissa), *_SCALE[1:]))

_intrinsic: Callable[..., Any] = intrinsic  # its first parameter is not one that callers pass


@_intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), generate


@numba.njit(fastmath={"reassoc"})
def _plus(total: Any, term: Any) -> Any:
    return total + term


@inlined
def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = low if x < low else x
    return high if x > high else x


@inlined
def _power_below(x: Any, carry: int) -> Any:
    """The power of two at or below the magnitude, once `carry` has been added to the bits."""
    return np.int32((np.float32(x).view(np.int32) + carry) & _TOP).view(np.float32)


@inlined
def _to_float(u: Any, largest: Any, lift: Any, least: Any) -> Any:
    """The nearest floating-point element. Added to a power of two that is large enough, a value loses its low bits."""
    magnitude = _clamp(abs(u), _ZERO, largest + largest)
    power = _clamp(_power_below(magnitude, 0), least, _INF) * lift
    return np.copysign(magnitude + power - power, u)


@inlined
def _encode(x: Any, scale: Any, offset: Any, grid: Any) -> Any:
    """The dequantized value in steps of the scale, its derivative by the scale, and whether x is inside the range."""
    qmin, qmax, shift, lift, least = grid
    u = x / scale
    unclamped = _to_float(u, qmax, lift, least) if lift else np.rint(u - shift) - offset
    q = _clamp(unclamped, qmin, qmax)
    steps = q if lift else q + offset + shift
    return steps, steps - (u if q == unclamped else _ZERO), q == unclamped


@inlined
def _grid(job: Any, site: int) -> Any:
    """Scale, offset and limits."""
    return floats(job.scale, site + 1)[site], floats(job.offset, site + 1)[site], _limits(job)


@inlined
def _limits(job: Any) -> Any:
    """`lift` is 0 for integers."""
    return job.qmin, job.qmax, job.shift, job.lift, job.least


@inlined
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _unordered(key: Any) -> Any:
    return np.int32(_ordered(key)).view(np.float32)


@inlined
def _widen(lo: Any, hi: Any, events: Any, x: Any) -> Any:
    """LLVM vectorizes the extrema of integers, but not those of floats."""
    key, finite = _ordered(np.float32(x).view(np.int32)), abs(x) < _INF
    lo, hi = min(lo, key if finite else _TOP), max(hi, key if finite else _BOTTOM)
    return lo, hi, max(events, _NO if finite else _TOP)


@inlined
def _span(job: Any, part: int) -> Any:
    """The first element of a part of a flat tensor, and how many it has."""
    return part * PART, min(PART, job.size - part * PART)


@inlined
def _rows(job: Any, part: int) -> Any:
    each = -(-job.size // job.parts)
    return range(part * each, min(job.size, (part + 1) * each))


@inlined
def _give(address: int, first: Any, second: Any, events: Any) -> None:
    results = floats(address, 3)
    results[0], results[1], results[2] = first, second, events


@inlined
def _activate(x: Any, y: Any, mask: Any, scale: Any, offset: Any, grid: Any, low: Any, high: Any) -> Any:
    lo, hi, events = _TOP, _BOTTOM, _NO
    for i in range(len(x)):
        value = _clamp(x[i], low, high)
        steps, _, inside = _encode(value, scale, offset, grid)
        y[i] = steps * scale
        mask[i] = inside & (value != low) & (value != high)
        lo, hi, events = _widen(lo, hi, events, value)
    return lo, hi, events


@loop
def activation(address: int, results: int, part: int) -> None:
    """From x to y, with its mask in z."""
    job = job_at(address)
    (start, size), (scale, offset, grid) = _span(job, part), _grid(job, job.site)
    x, y = floats(job.x + 4 * start, size), floats(job.y + 4 * start, size)
    mask = carray(pointer(job.z + start), size, np.uint8)
    if job.x == job.y:  # LLVM takes a scalar loop for two arrays that overlap, but not for one
        lo, hi, events = _activate(x, x, mask, scale, offset, grid, job.low, job.high)
    else:
        lo, hi, events = _activate(x, y, mask, scale, offset, grid, job.low, job.high)
    _give(results, _unordered(lo), _unordered(hi), events)


@loop
def values(address: int, results: int, part: int) -> None:
    """From x to y, with a copy of x in z if there is one."""
    job = job_at(address)
    (start, size), (scale, offset, grid) = _span(job, part), _grid(job, job.site)
    x, y, low, high = floats(job.x + 4 * start, size), floats(job.y + 4 * start, size), job.low, job.high
    if job.z:
        _copy(x, floats(job.z + 4 * start, size))
    if job.x == job.y:
        for i in range(size):
            x[i] = _encode(_clamp(x[i], low, high), scale, offset, grid)[0] * scale
    else:
        for i in range(size):
            y[i] = _encode(_clamp(x[i], low, high), scale, offset, grid)[0] * scale


@inlined
def _copy(x: Any, y: Any) -> None:
    for i in range(len(x)):
        y[i] = x[i]


@loop
def masked(address: int, results: int, part: int) -> None:
    """From the gradient x to y, by the mask z."""
    job = job_at(address)
    start, size = _span(job, part)
    grad, result = floats(job.x + 4 * start, size), floats(job.y + 4 * start, size)
    mask = carray(pointer(job.z + start), size, np.uint8)
    for i in range(size):
        value = grad[i]
        result[i] = value if mask[i] else _ZERO


@loop
def zero_masked(address: int, results: int, part: int) -> None:
    job = job_at(address)
    first, size = _span(job, part)
    for start in range(first, first + size, 256):
        length = min(256, first + size - start)
        grad, mask = floats(job.x + 4 * start, length), carray(pointer(job.z + start), length, np.uint8)
        passing = np.uint8(1)
        for i in range(length):
            passing &= mask[i]
        if not passing:
            for i in range(length):
                value = grad[i]
                grad[i] = value if mask[i] else _ZERO


@compiled
def _differentiate(tensors: Any, size: int, multiplier: Any, scale: Any, offset: Any, grid: Any, clip: Any) -> Any:
    """Write the input's gradient, and return the scale's and the offset's."""
    x, result, grad = floats(tensors[0], size), floats(tensors[1], size), floats(tensors[2], size)
    low, high = clip
    grad_scale, clamped = _ZERO, _ZERO
    for i in range(size):
        value, g = _clamp(x[i] * multiplier, low, high), grad[i]
        _, slope, inside = _encode(value, scale, offset, grid)
        result[i] = g if inside & (value != low) & (value != high) else _ZERO
        grad_scale, clamped = _plus(grad_scale, g * slope), _plus(clamped, _ZERO if inside else g)
    return grad_scale / multiplier, clamped * scale / multiplier


@loop
def learned(address: int, results: int, part: int) -> None:
    """From the input x and the gradient z to y."""
    job = job_at(address)
    (start, size), (scale, offset, grid) = _span(job, part), _grid(job, job.site)
    tensors = job.x + 4 * start, job.y + 4 * start, job.z + 4 * start
    by_scale, by_offset = _differentiate(tensors, size, _ONE, scale, offset, grid, (job.low, job.high))
    _give(results, by_scale, by_offset, _NO)


@compiled
def _cover(lo: Any, hi: Any, limits: Any, mapping: int, floor: float) -> Any:
    """The scale and offset for the range [lo, hi]: `qat.observers.mapping.spec_qparams`, operation for operation."""
    qmin, qmax, shift = limits
    lo, hi = min(lo, _ZERO), max(hi, _ZERO)
    zero_point = np.float32(np.trunc((qmin + qmax + 1) / 2))
    if mapping == NO_CLIP:
        below, above = max(zero_point - qmin - shift, 0.5), max(qmax - zero_point + shift, 0.5)
        scale = max(-lo / np.float32(below), hi / np.float32(above))
    elif mapping == E8M0:
        scale = min(_power_below(abs(max(-lo, hi)), 1 << 21), np.float32(2.0**127)) / _power_below(qmax, 0)
    else:
        scale = (hi * _HALF - lo * _HALF if mapping == AFFINE else max(-lo, hi)) / np.float32((qmax - qmin) / 2)
    scale = _clamp(scale, max(np.float32(floor), _TINY), _HUGE)
    if mapping == E4M3:  # three bits of mantissa
        bits = np.float32(scale).view(np.int32)
        scale = np.int32((bits + 0x7FFFF + ((bits >> 20) & 1)) & 0x7FF00000).view(np.float32)
    if mapping == AFFINE:
        code = np.float32(qmin) + np.rint(np.float32(shift) - lo / scale)
        zero_point = _clamp(code, np.float32(qmin), np.float32(qmax))
    return scale, -zero_point


@loop
def dynamic(address: int, results: int, part: int) -> None:
    """As `activation`, row by row. The option is the mapping; under E4M3, the tensor has a stored scale."""
    job = job_at(address)
    width, grid, least, greatest, events = job.width, _limits(job), _INF, -_INF, _ZERO
    limits = np.float64(job.qmin), np.float64(job.qmax), np.float64(job.shift)
    for row in _rows(job, part):
        x, y = floats(job.x + 4 * row * width, width), floats(job.y + 4 * row * width, width)
        lo, hi, nonfinite = _extrema(job.x + 4 * row * width, width, _ONE)
        least, greatest, events = min(least, lo), max(greatest, hi), max(events, nonfinite)
        if job.option == E4M3:
            unit, offset, _ = _grid(job, job.site)
            multiple = _to_float(max(-lo, hi, _ZERO) / job.qmax / unit, _E4M3_LARGEST, _E4M3_LIFT, _E4M3_LEAST)
            scale = (min(multiple, _E4M3_LARGEST) if multiple else _ONE) * unit
        else:
            scale, offset = _cover(lo, hi, limits, job.option, np.float64(job.floor))
        _activate(x, y, carray(pointer(job.z + row * width), width, np.uint8), scale, offset, grid, -_INF, _INF)
    _give(results, least, greatest, events)


@inlined
def _toward(old: Any, new: Any, share: Any) -> Any:
    """`torch.lerp`, rounded as it is."""
    return _fma(share, new - old, old) if share < _HALF else _fma(share - _ONE, new - old, new)


@compiled
def commit(tensors: Any, size: int, momentum: float, restart: bool, limits: Any, mapping: int, floor: float) -> None:
    """A momentum of 0 stands for plain min-max."""
    scale, offset = floats(tensors[0], size), floats(tensors[1], size)
    pending_min, pending_max = floats(tensors[2], size), floats(tensors[3], size)
    nonfinite, least, greatest = floats(tensors[4], size), floats(tensors[5], size), floats(tensors[6], size)
    known, events = carray(pointer(tensors[7]), size, np.uint8), floats(tensors[8], size)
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


@compiled
def _extrema(address: int, size: int, multiplier: Any) -> Any:
    x = floats(address, size)
    lo, hi, events = _TOP, _BOTTOM, _NO
    for i in range(size):
        lo, hi, events = _widen(lo, hi, events, x[i] * multiplier)
    return _unordered(lo), _unordered(hi), np.float32(events)


@loop
def extrema(address: int, results: int, part: int) -> None:
    job = job_at(address)
    start, size = _span(job, part)
    lo, hi, events = _extrema(job.x + 4 * start, size, _ONE)
    _give(results, lo, hi, events)


@compiled
def histogram(address: int, size: int, counts_address: int) -> None:
    """The bins of `qat.observers.histogram`."""
    counts = np.zeros(2048, np.int64)
    for bits in carray(pointer(address), size, np.int32):
        magnitude = bits & 0x7FFFFFFF
        counts[(min(max((magnitude >> 19) - 1520, 0), 1023) ^ (bits >> 31)) + 1024] += magnitude < 0x7F800000
    total = floats(counts_address, 2048)
    for i in range(2048):
        total[i] += counts[i]


@compiled
def checksum(address: int, size: int) -> Any:
    """Of `size` bytes. Each word is scrambled with its place, so that neither a swap nor opposite changes cancel."""
    words, total = carray(pointer(address), size // 4, np.uint32), np.uint64(0)
    for i in range(len(words)):
        mixed = np.uint64(np.uint32(words[i] ^ np.uint32(np.uint32(i) * np.uint32(0x9E3779B1)))) * np.uint64(0x85EBCA6B)
        total += mixed ^ (mixed >> np.uint64(29))
    for byte in carray(pointer(address + 4 * len(words)), size % 4, np.uint8):
        total = total * np.uint64(257) + np.uint64(byte)
    return total


@inlined
def _do_row(job: Any, row: int, source: int, result: int, grad: int) -> Any:
    width, channel = job.width, row // job.rows_per_channel
    multiplier = floats(job.multipliers, channel + 1)[channel] if job.multipliers else _ONE
    scale, offset, grid = _grid(job, job.site + row * job.range_step)
    x, y, given = floats(source, width), floats(result, width), floats(grad, width)
    first, second, events = _ZERO, _ZERO, _ZERO
    if job.option == OBSERVE:
        first, second, events = _extrema(source, width, multiplier)
    elif multiplier == 0:
        _copy(x if job.option == FORWARD else given, y)
    elif job.option == FORWARD and abs(multiplier) == 1:  # spares a division
        for i in range(width):
            y[i] = _encode(x[i] * multiplier, scale, offset, grid)[0] * scale * multiplier
    elif job.option == FORWARD:
        for i in range(width):
            y[i] = _encode(x[i] * multiplier, scale, offset, grid)[0] * scale / multiplier
    elif job.gathers == NOTHING:
        for i in range(width):
            value = given[i]
            y[i] = value if _encode(x[i] * multiplier, scale, offset, grid)[2] else _ZERO
    else:
        first, second = _differentiate((source, result, grad), width, multiplier, scale, offset, grid, (-_INF, _INF))
    return first, second, events


@compiled
def _move_row(address: int, packed: Any, across: int, run: int, gathering: bool) -> None:
    """Between a row whose runs lie apart, and an array."""
    spread = floats(address, len(packed) * across)
    for inner in range(run):
        for outer in range(len(packed) // run):
            here, there = np.uint64(outer * run + inner), np.uint64(outer * run * across + inner)
            if gathering:
                packed[here] = spread[there]
            else:
                spread[there] = packed[here]


@loop
def weight(address: int, results: int, part: int) -> None:
    """Rows of the weight x, with its gradient z, to y. The option says what to do."""
    job = job_at(address)
    width, across, run = job.width, job.across, job.run
    packed = np.empty((3, width if across > 1 else 0), np.float32)
    first, second, events = (np.inf, -np.inf, _ZERO) if job.option == OBSERVE else (0.0, 0.0, _ZERO)
    for row in _rows(job, part):
        skip = 4 * (row // across * across * width + row % across * run)
        source, result, grad = job.x + skip, job.y + skip, job.z + skip
        if across > 1:
            _move_row(source, packed[0], across, run, True)
            if job.option == BACKWARD:
                _move_row(grad, packed[2], across, run, True)
            source = np.int64(packed.ctypes.data)
            result, grad = source + 4 * width, source + 8 * width
        a, b, c = _do_row(job, row, source, result, grad)
        if across > 1 and job.option != OBSERVE:
            _move_row(job.y + skip, packed[1], across, run, False)
        if job.range_step:
            merge(job, job.site + row, a, b, c)
        first, second = (min(first, a), max(second, b)) if job.option == OBSERVE else (first + a, second + b)
        events += c
    _give(results, first, second, events)


@compiled
def bias(entry: Any, address: int, out_address: int, scale_address: int) -> None:
    start, size, first_range, range_step, input_scale_address = entry
    x, y = floats(address, size), floats(out_address + 4 * start, size)
    scales = floats(scale_address + 4 * first_range, size)
    for i in range(size):
        scale = np.float64(floats(input_scale_address, 1)[0] * scales[i * range_step])
        y[i] = np.rint(x[i] / scale) * scale
