"""The arithmetic that all kernels share. `qat.backends.torch_builtins` has the formulas."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from qat.backends.operands import extremes, scaling
from qat.backends.triton.launch import INTERPRETED
from qat.config.schema import FLOATS, Spec

_INTERPRETED = tl.constexpr(INTERPRETED)


def grid_constants(spec: Spec) -> dict[str, str | float]:
    low, high = extremes(spec)
    return {"QMIN": low, "QMAX": high, "SHIFT": spec.zero_point_shift, "FORMAT": spec.format}


def scale_constants(spec: Spec) -> dict[str, str | float]:
    """For `cover`."""
    rule, floor = scaling(spec)
    return {"MAPPING": rule, **grid_constants(spec), "FLOOR": floor}


@triton.constexpr_function
def _of_element(format: str, name: str) -> float:
    element = FLOATS[format]
    top = 2.0 ** (element.largest.bit_length() - 1)
    half_step = top / 2 ** (element.mantissa + 1)
    ties_down = element.largest / half_step % 4 == 0
    return {
        "largest": float(element.largest),
        "least normal": element.least_normal,
        "lift": 2.0 ** (23 - element.mantissa),
        "top octave": top,
        "last inside": element.largest + half_step - (0 if ties_down else top * 2.0**-23),
    }[name]


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in float32, rounded once."""
    a, b = tl.broadcast(a, b)
    if _INTERPRETED:  # which rounds the product too
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """IEEE division of many values by few scales. Triton's `/` is approximate, and would break ties differently.

    `div_rn` on each element takes 14 instructions and a branch, more than a kernel can hide behind its memory traffic.
    Multiplying by the correctly rounded reciprocal, then correcting once by the exact remainder, gives the correctly
    rounded quotient too (Markstein's iteration), unless it lies far below one step or far beyond any grid.
    """
    if x.dtype == tl.float32:
        # A power of two keeps the remainder and the reciprocal from underflowing.
        power = tl.where(tl.abs(scale) < 2.0**-60, 2.0**80, tl.where(tl.abs(scale) > 2.0**100, 2.0**-64, 1.0))
        x, scale = x * power, scale * power
        reciprocal = tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        estimate = x * reciprocal
        corrected = fma(fma(estimate, -scale, x), reciprocal, estimate)
        quotient = tl.where(tl.abs(estimate) < float("inf"), corrected, estimate)
    else:
        quotient = x / scale
    return quotient


@triton.jit
def round_half_even(u: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # which has no libdevice
        below = tl.floor(u)
        odd = below != 2 * tl.floor(below * 0.5)
        rounded = tl.where((u - below > 0.5) | ((u - below == 0.5) & odd), below + 1, below)
    else:
        rounded = libdevice.rint(u)
    return rounded


@triton.jit
def narrow(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`y` rounded to the nearest value of `dtype`. Like PyTorch, this goes from float64 to 16 bits through float32."""
    if dtype != tl.float64:
        y = y.to(tl.float32)
    if _INTERPRETED and dtype == tl.bfloat16:  # whose own conversion truncates
        bits = y.to(tl.uint32, bitcast=True)
        bits = tl.where(y == y, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = y.to(dtype)
    return result


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def _power_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def nearest_magnitude(magnitude: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The nearest floating-point element. Added to a power of two that is large enough, a value loses its low bits."""
    LIFT: tl.constexpr = _of_element(FORMAT, "lift")
    magnitude = tl.minimum(magnitude, _of_element(FORMAT, "largest"), tl.PropagateNan.ALL)
    power = tl.maximum(_power_below(magnitude), _of_element(FORMAT, "least normal"))
    return tl.fma(power, -LIFT, tl.fma(power, LIFT, magnitude))


@triton.jit
def nearest_float(u: tl.tensor, x: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The element nearest to u, and whether no clamping was needed. Its sign is x's: `divide` loses that of zero."""
    bits = nearest_magnitude(tl.abs(u), FORMAT).to(tl.uint32, bitcast=True)
    signed = (bits | (x.to(tl.uint32, bitcast=True) & 0x80000000)).to(tl.float32, bitcast=True)
    return signed, tl.abs(u) <= _of_element(FORMAT, "last inside")


@triton.jit
def mx_scale(peak: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`qat.backends.minifloats.mx_scale`."""
    power = _power_below((peak.to(tl.int32, bitcast=True) + (1 << 21)).to(tl.float32, bitcast=True))
    return tl.maximum(tl.minimum(power, 2.0**127) * (1 / _of_element(FORMAT, "top octave")), 1.1754943508222875e-38)


@triton.jit
def encode(
    x: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """u, the code q, the dequantized value in steps of the scale, and whether x is inside the range."""
    u = divide(x, scale)
    if FORMAT == "int":
        unclamped = round_half_even(u if SHIFT == 0 else u - SHIFT) - offset
        q = clamp(unclamped, tl.cast(qmin, x.dtype), tl.cast(qmax, x.dtype))
        steps, inside = q + offset if SHIFT == 0 else q + offset + SHIFT, q == unclamped
    else:
        q, inside = nearest_float(u, x, FORMAT)
        steps = q
    return u, q, steps, inside


@triton.jit
def finite_or_nan(x: tl.tensor) -> tl.tensor:
    """`x` with its infinities turned into NaN, which `tl.min` and `tl.max` pass over."""
    return tl.fma(x, tl.zeros_like(x), x)


@triton.jit
def widened(lo: tl.tensor, hi: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Running extrema, element by element, that pass over NaN."""
    if _INTERPRETED:  # whose minimum and maximum do not
        result = tl.where((x < lo) | (lo != lo), x, lo), tl.where((x > hi) | (hi != hi), x, hi)
    else:
        result = tl.minimum(lo, x), tl.maximum(hi, x)
    return result


@triton.jit
def cover(
    lo: tl.tensor,
    hi: tl.tensor,
    MAPPING: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    FLOOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The scale and offset for the range [lo, hi]: `qat.observers.mapping.spec_qparams`, operation for operation."""
    lo, hi = tl.where(lo < 0, lo, 0.0), tl.where(hi > 0, hi, 0.0)
    one = tl.full(lo.shape, 1.0, tl.float32)
    MIDDLE: tl.constexpr = (QMIN + QMAX + 1) // 2 if QMIN + QMAX >= -1 else -((-QMIN - QMAX - 1) // 2)
    if MAPPING == "affine":
        scale = tl.math.div_rn(hi * 0.5 - lo * 0.5, one * ((QMAX - QMIN) / 2))
    elif MAPPING == "e8m0":
        scale = mx_scale(tl.abs(tl.maximum(-lo, hi)), FORMAT)
    elif MAPPING == "symmetric" or MAPPING == "e4m3":
        scale = tl.math.div_rn(tl.maximum(-lo, hi), one * ((QMAX - QMIN) / 2))
    else:
        below, above = tl.maximum(one * (MIDDLE - QMIN - SHIFT), 0.5), tl.maximum(one * (QMAX - MIDDLE + SHIFT), 0.5)
        scale = tl.maximum(tl.math.div_rn(-lo, below), tl.math.div_rn(hi, above))
    scale = clamp(scale, tl.maximum(one * FLOOR, 1.1754943508222875e-38), 3.4028234663852886e38)
    if MAPPING == "e4m3":  # three bits of mantissa
        bits = scale.to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFF + ((bits >> 20) & 1)) & 0x7FF00000).to(tl.float32, bitcast=True)
    if MAPPING == "affine":
        zero_point = clamp(QMIN + round_half_even(SHIFT - tl.math.div_rn(lo, scale)), one * QMIN, one * QMAX)
    else:
        zero_point = one * MIDDLE
    return scale, -zero_point


@triton.jit
def extend(
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    x: tl.tensor,
    valid: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
) -> None:
    """Add a tile's valid values to one pending range, which was [lo, hi] a moment ago."""
    # Once the first few tiles have set the range, hardly any other reaches beyond it, and one test spares those three
    # reductions and two atomics. A row is what one thread holds. Its extrema pass over NaN, but its sum does not.
    rows = tl.reshape(x, (x.numel // 16, 16), can_reorder=True)
    total = tl.sum(rows, 1)
    within = (tl.min(rows, 1) >= lo) & (tl.max(rows, 1) <= hi) & (total == total)
    if tl.min(within.to(tl.int32)) == 0:
        x = tl.where(valid, finite_or_nan(x), float("nan"))
        lo, hi = tl.min(x), tl.max(x)
        tl.atomic_min(min_ptr, lo, lo == lo, sem="relaxed")
        tl.atomic_max(max_ptr, hi, hi == hi, sem="relaxed")
        tl.store(nonfinite_ptr, 1.0, tl.max(((x != x) & valid).to(tl.int32)) != 0)
