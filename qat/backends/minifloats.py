"""The reference arithmetic of floating-point elements and of their blocks' scales. None of it needs FP8 hardware."""

import torch
from torch import Tensor

from qat.config.schema import FLOATS, Minifloat

LEAST_SCALE = 2.0**-126
LEAST_TENSOR_SCALE = 2.0**-100  # files hold its reciprocal, and blocks multiply it by as little as 2⁻⁹

_EXPONENTS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


def _power_below(x: Tensor) -> Tensor:
    """The power of two at or below each magnitude."""
    integers, mask = _EXPONENTS[x.dtype]
    return (x.view(integers) & mask).view(x.dtype)


def rounded(x: Tensor, element: Minifloat) -> Tensor:
    """To the nearest element, with ties to the even code. The elements go on for one octave beyond the largest."""
    x = x.to(torch.promote_types(x.dtype, torch.float32)).clamp(-2 * element.largest, 2 * element.largest)
    step = _power_below(x).clamp_(min=element.least_normal).mul_(2.0**-element.mantissa)
    return x.div_(step).round_().mul_(step)


def shortened(scale: Tensor, mantissa: int) -> Tensor:
    """Positive normal float32 numbers, rounded to so many bits of mantissa."""
    step = _power_below(scale.clamp(max=2.0**127)) * 2.0**-mantissa
    return ((scale / step).round_() * step).clamp_(max=2.0**127)


def mx_scale(peak: Tensor, element: Minifloat) -> Tensor:
    """The power of two that puts a block's largest magnitude in the elements' top octave, or from 1.75 on below it.

    That is the rule by which compressed-tensors and vLLM scale activations. It clips less than the specification's.
    """
    power = _power_below((peak.view(torch.int32) + (1 << 21)).view(torch.float32)).clamp_(max=2.0**127)
    return (power * 2.0 ** (1 - element.largest.bit_length())).clamp_(min=LEAST_SCALE)


def tensor_scale(largest_scale: Tensor) -> Tensor:
    """The least power of two with which E4M3, whose largest is 1.75 · 2⁸, reaches this block scale.

    With a power of two, bfloat16 holds every value of the grid, and the reciprocal that files store is exact.
    """
    power = _power_below((largest_scale.view(torch.int32) + ((1 << 21) - 1)).view(torch.float32))
    return (power * 2.0**-8).clamp(min=LEAST_TENSOR_SCALE)


def block_scale(wanted: Tensor, unit: Tensor) -> Tensor:
    """The nearest E4M3 multiple of the tensor scale `unit`. A block for which that is 0 rounds to zeros under 1 too."""
    multiple = rounded(wanted / unit, FLOATS["e4m3"]).clamp_(max=FLOATS["e4m3"].largest)
    return multiple.masked_fill_(multiple == 0, 1) * unit
