"""The fused kernels for CPU tensors, under the names that `qat.backends.fused` calls. A mask has a byte per element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.backends.cpu import loops
from qat.backends.cpu.threads import EXTREMA, NOTHING, PART, Loop, run
from qat.backends.operands import BiasTable, Clip, Ranges, TensorScale, WeightTable, extremes, scaling
from qat.config.schema import FLOATS, Spec

SAVES_SLOPES = False
MASKED_PER_BYTE = 1

_MAPPINGS = {"affine": loops.AFFINE, "symmetric": loops.SYMMETRIC, "symmetric_no_clip": loops.NO_CLIP}
_MAPPINGS |= {"e8m0": loops.E8M0, "e4m3": loops.E4M3}
_JOBS = {"forward": loops.FORWARD, "backward": loops.BACKWARD, "observe": loops.OBSERVE}
_NO_ROWS = (0,) * 7


def _addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() for tensor in tensors])


def _limits(spec: Spec) -> tuple[float, ...]:
    (low, high), element = extremes(spec), FLOATS.get(spec.format)
    rounding = (0.0, 0.0) if element is None else (2.0 ** (23 - element.mantissa), element.least_normal)
    return float(low), float(high), float(spec.zero_point_shift), *rounding


def _gathered(ranges: Ranges, observe: bool, sums: int) -> tuple[int, tuple[int, ...]]:
    """What a job gathers, and the addresses of where that goes, of the scales and of the offsets."""
    if sums and ranges.gradient is not None:
        start = ranges.gradient.data_ptr()
        return sums, (start, start + 4 * ranges.scale.numel(), 0, *_addresses(ranges[1:3]))
    return EXTREMA if observe else NOTHING, _addresses((*ranges[3:6], *ranges[1:3]))


def _flat(
    body: Loop,
    tensors: tuple[int, ...],
    size: int,
    gathered: tuple[int, tuple[int, ...]] = (NOTHING, (0,) * 5),
    site: int = 0,
    limits: tuple[float, ...] = (0,) * 5,
    clip: Clip = None,
) -> None:
    bounds = clip or (-math.inf, math.inf)
    run(body, -(-size // PART), gathered[0], *tensors, size, *gathered[1], site, *_NO_ROWS, *limits, *bounds, 0)


def _parts(rows: int, width: int) -> int:
    return min(rows, -(-rows * width // PART))


def activation(x: Tensor, y: Tensor, ranges: Ranges, site: int, clip: Clip, observe: bool, save: str) -> Tensor:
    rest = x.numel(), _gathered(ranges, observe, 0), site, _limits(ranges.spec), clip
    if observe or save == "mask":
        saved = x.clone() if save == "input" else x
        mask = x.new_empty(x.numel(), dtype=torch.uint8)
        _flat(loops.activation, _addresses((x, y, mask)), *rest)
        return mask if save == "mask" else saved
    saved = torch.empty_like(x) if save == "input" else x
    _flat(loops.values, (x.data_ptr(), y.data_ptr(), saved.data_ptr() if save else 0), *rest)
    return saved


def masked(grad: Tensor, grad_x: Tensor, mask: Tensor) -> None:
    _flat(loops.masked, _addresses((grad, grad_x, mask)), grad.numel())


def zero_masked(grad: Tensor, mask: Tensor) -> None:
    _flat(loops.zero_masked, (grad.data_ptr(), 0, mask.data_ptr()), grad.numel())


def learned(grad: Tensor, x: Tensor, grad_x: Tensor, ranges: Ranges, site: int, clip: Clip, sums: int) -> None:
    tensors = _addresses((x, grad_x, grad))
    _flat(loops.learned, tensors, x.numel(), _gathered(ranges, False, sums), site, _limits(ranges.spec), clip)


def observe(x: Tensor, lo: Tensor, hi: Tensor, nonfinite: Tensor, site: int, counts: Tensor | None) -> None:
    _flat(loops.extrema, (x.data_ptr(), 0, 0), x.numel(), (EXTREMA, (*_addresses((lo, hi, nonfinite)), 0, 0)), site)
    if counts is not None:
        loops.histogram(x.data_ptr(), x.numel(), counts[site].data_ptr())


def dynamic(x: Tensor, y: Tensor, spec: Spec, width: int, stored: TensorScale | None = None) -> Tensor:
    mask, rows = x.new_empty(x.numel(), dtype=torch.uint8), x.numel() // width
    rule, floor = scaling(spec)
    gathers, ends = (NOTHING, (0,) * 5) if stored is None else _gathered(stored.ranges, stored.observe, 0)
    head = gathers, *_addresses((x, y, mask)), rows, *ends, 0 if stored is None else stored.site
    run(loops.dynamic, _parts(rows, width), *head, width, 0, 0, 1, 1, 1, _MAPPINGS[rule], *_limits(spec), 0, 0, floor)
    return mask


def commit(
    ranges: Ranges, lo: Tensor, hi: Tensor, known: Tensor, events: Tensor, momentum: float | None, restart: bool
) -> None:
    mapping, floor = scaling(ranges.spec)
    rule = _limits(ranges.spec)[:3], _MAPPINGS[mapping], float(floor)
    loops.commit(_addresses((*ranges[1:6], lo, hi, known, events)), lo.numel(), float(momentum or 0), restart, *rule)


def tile_shape(widths: Sequence[int]) -> tuple[int, int]:
    return 2**62, 2**62  # a weight is one tile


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
    (gathers, ends), numbers = _gathered(ranges, job == "observe", sums), (*_limits(ranges.spec), 0, 0, 0)
    flat, gains = out.data_ptr(), multipliers.data_ptr()
    for index, entry in enumerate(table.entries):
        grad = grad_addresses[index] if job == "backward" else 0
        if grad or job != "backward":
            head = gathers, addresses[index], flat + 4 * entry.start, grad, entry.rows, *ends, entry.first_range
            scaling = gains + 4 * entry.first_multiplier if entry.first_multiplier >= 0 else 0, entry.rows_per_channel
            shape = entry.width, entry.range_step, *scaling, entry.across, entry.run, _JOBS[job]
            run(loops.weight, _parts(entry.rows, entry.width), *head, *shape, *numbers)


def biases(table: BiasTable, scale: Tensor, addresses: Sequence[int], out: Tensor) -> None:
    for entry, address in zip(table.entries, addresses, strict=True):
        loops.bias(tuple(entry), address, out.data_ptr(), scale.data_ptr())
