"""The fused kernels for CPU tensors, under the names that `qat.backends.fused` calls. A mask has a byte per element."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qat.backends.cpu import loops
from qat.backends.operands import BiasTable, Clip, Ranges, WeightTable
from qat.config.schema import Spec

SAVES_SLOPES = False

_MAPPINGS = {"affine": loops.AFFINE, "symmetric": loops.SYMMETRIC, "symmetric_no_clip": loops.NO_CLIP}
_JOBS = {"forward": loops.FORWARD, "backward": loops.BACKWARD, "observe": loops.OBSERVE}


def _addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() for tensor in tensors])


def _limits(spec: Spec) -> tuple[float, ...]:
    return float(spec.qmin), float(spec.qmax), float(spec.zero_point_shift)


def _bounds(clip: Clip) -> tuple[float, float]:
    return (-math.inf, math.inf) if clip is None else (float(clip[0]), float(clip[1]))


def _gradients(ranges: Ranges) -> tuple[int, int]:
    start = 0 if ranges.gradient is None else ranges.gradient.data_ptr()
    return start, start + 4 * ranges.scale.numel()


def activation(x: Tensor, y: Tensor, ranges: Ranges, site: int, clip: Clip, observe: bool, save: str) -> Tensor:
    mask = x.new_empty(x.numel(), dtype=torch.uint8)
    saved = mask if save == "mask" else x.clone() if save == "input" else x
    tensors = _addresses((x, y, mask))
    loops.activation(tensors, x.numel(), _addresses(ranges[1:6]), site, _limits(ranges.spec), _bounds(clip), observe)
    return saved


def masked(grad: Tensor, grad_x: Tensor, mask: Tensor) -> None:
    loops.masked(grad.data_ptr(), grad_x.data_ptr(), mask.data_ptr(), grad.numel())


def zero_masked(grad: Tensor, mask: Tensor) -> None:
    loops.zero_masked(grad.data_ptr(), mask.data_ptr(), grad.numel())


def learned(grad: Tensor, x: Tensor, grad_x: Tensor, ranges: Ranges, site: int, clip: Clip, sums: int) -> None:
    tensors, parameters = _addresses((grad, x, grad_x)), _addresses(ranges[1:3])
    loops.learned(tensors, x.numel(), parameters, site, _limits(ranges.spec), _bounds(clip), _gradients(ranges), sums)


def observe(x: Tensor, lo: Tensor, hi: Tensor, nonfinite: Tensor, site: int, counts: Tensor | None) -> None:
    loops.extrema(x.data_ptr(), x.numel(), np.float32(1), _addresses((lo, hi, nonfinite)), site)
    if counts is not None:
        loops.histogram(x.data_ptr(), x.numel(), counts[site].data_ptr())


def dynamic(x: Tensor, y: Tensor, spec: Spec, width: int) -> Tensor:
    mask = x.new_empty(x.numel(), dtype=torch.uint8)
    rule = _limits(spec), _MAPPINGS[spec.mapping], float(spec.scale_floor)
    loops.dynamic(_addresses((x, y, mask)), x.numel() // width, width, *rule)
    return mask


def commit(
    ranges: Ranges, lo: Tensor, hi: Tensor, known: Tensor, events: Tensor, momentum: float | None, restart: bool
) -> None:
    rule = _limits(ranges.spec), _MAPPINGS[ranges.spec.mapping], float(ranges.spec.scale_floor)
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
    shared, rest = (
        _addresses((out, multipliers)),
        (_addresses(ranges[1:6]), _limits(ranges.spec), _gradients(ranges), sums),
    )
    for index, entry in enumerate(table.entries):
        grad = grad_addresses[index] if job == "backward" else 0
        if grad or job != "backward":
            loops.weight(_JOBS[job], tuple(entry), (grad, addresses[index], *shared), *rest)


def biases(table: BiasTable, scale: Tensor, addresses: Sequence[int], out: Tensor) -> None:
    for entry, address in zip(table.entries, addresses, strict=True):
        loops.bias(tuple(entry), address, out.data_ptr(), scale.data_ptr())
