"""Checks the axes that a user lets vary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from qat.errors import QatError
from qat.export.signature import DynamicAxes, FlatModel
from qat.intercept.recording import untouched

AskedAxes = Mapping[str, Sequence[int] | Mapping[int, int]]


def dynamic_axes_of(flat: FlatModel, asked: AskedAxes | None, dynamic_batch: bool) -> DynamicAxes:
    """Tracing takes a size of one for a constant, so the example is doubled along such an axis."""
    inputs = dict(zip(flat.input_names, flat.example, strict=True))
    if asked is None:
        batch = flat.example[0].shape[:1] if dynamic_batch and not flat.state else ()
        asked = {name: [0] for name, tensor in inputs.items() if batch and tensor.shape[:1] == batch}
    axes = {}
    for name, wanted in asked.items():
        if name not in inputs:
            raise QatError(f"dynamic_axes names '{name}', but the inputs are: {', '.join(inputs)}.")
        shape, rank = inputs[name].shape, inputs[name].ndim
        if isinstance(wanted, int) or not all(isinstance(axis, int) and -rank <= axis < rank for axis in wanted):
            raise QatError(f"dynamic_axes['{name}'] must be a list of axes below {rank}, not {wanted!r}.")
        axes[name] = {axis % rank: wanted[axis] if isinstance(wanted, Mapping) else None for axis in wanted}
        for axis, largest in axes[name].items():
            if largest is not None and not (isinstance(largest, int) and largest >= max(shape[axis], 2)):
                raise QatError(
                    f"dynamic_axes['{name}'] gives {largest!r} as the largest size of axis {axis}. That must be a "
                    f"whole number, at least 2, and at least the example's {shape[axis]}."
                )
            if shape[axis] == 1:
                inputs[name] = inputs[name].repeat_interleave(2, axis)
    doubled = list(inputs.values())
    if any(new is not old for new, old in zip(doubled, flat.example, strict=True)) and _runs(flat, doubled):
        flat.example = doubled
    return axes


def _runs(flat: FlatModel, inputs: list[Tensor]) -> bool:
    try:
        with untouched(flat, training=False):
            flat(*(tensor.clone() for tensor in inputs))
    except QatError:
        raise
    except (RuntimeError, ValueError, AssertionError):
        return False  # the axis stays fixed, which the format then warns of
    return True
