"""Runs an exported file in its real runtime, and compares it with the model in eval mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError
from qat.export.runner import Runner
from qat.export.signature import FlatModel
from qat.export.tracing import Labels
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.quantizers.ranges import Quantizer
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.injection import executing
from qat.tables import some

_BOUNDARY_SHARE = 0.02  # of a layer's values; if more of them differ, rounding alone is no likely cause
_NAMED = 4
_LAYER_SAMPLES = 8  # every layer's values are held at once, so only this many samples are followed through


class LayerDifference(NamedTuple):
    """How a layer's result differs from the simulation's, when both are given the file's values as input."""

    name: str
    max_steps: int
    share: float  # of its values that differ at all

    def __str__(self) -> str:
        return f"{self.name}, by {_steps(self.max_steps)} in {100 * self.share:.2g}% of its values"


@dataclass(frozen=True)
class Verification:
    """How far a file is from the model in eval mode. A step is one unit of the output's quantizer.

    For a float output, it is the unit that a quantizer like the model's last one would have there.
    """

    runtime: str
    max_steps: int | None  # None if no activation has a stored range
    max_difference: float
    equal_predictions: float | None  # None if the first output has no axis to choose a class along
    predictions: int
    layers: tuple[LayerDifference, ...] | None  # those that differ, in order; None where the format cannot tell
    relative_time: float | None = None  # of the file over that of the float model; None where it was not timed
    float_layers: tuple[str, ...] = ()  # the weights of the layers that the runtime ran in float

    @property
    def first_divergence(self) -> LayerDifference | None:
        return self.layers[0] if self.layers else None

    def __str__(self) -> str:
        gap = f"{self.max_difference:.3g}" if self.max_steps is None else _steps(self.max_steps)
        lines = [f"In {self.runtime}, outputs differ from the simulation's by at most {gap}."]
        if self.equal_predictions is not None:
            lines.append(f"{self.equal_predictions:.2%} of {self.predictions:,} predictions are equal.")
        if self.layers:
            worst = max(self.layers, key=lambda layer: (layer.max_steps, layer.share))
            lines.append(f"The first layer that diverges is {self.layers[0]}.")
            lines.append(f"Given the same input, the layer that is furthest off is {worst}.")
            if worst.max_steps == 1 and worst.share < _BOUNDARY_SHARE:
                lines.append(
                    "That is float rounding: a few values next to a boundary fall on its other side, and later layers "
                    "amplify the difference."
                )
        if self.relative_time is not None:
            lines.append(f"The file takes {self.relative_time:.2f} of the float model's time there.")
        if self.float_layers:
            lines.append(f"These layers ran in float: {some(self.float_layers, _NAMED)}.")
        return "\n".join(lines)


def _steps(count: int) -> str:
    return f"{count} step{'' if count == 1 else 's'}"


class _Comparing(Evaluation):
    """Goes on from the file's value at each quantizer that has one, so each layer answers only for itself."""

    def __init__(
        self,
        simulation: Simulation,
        theirs: dict[str, Tensor],
        seen: list[Quantizer],
        found: list[LayerDifference],
        scope: Scope,
    ) -> None:
        super().__init__(simulation, scope)
        self.theirs, self.seen, self.found = theirs, seen, found
        self.labels = Labels()

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        ours = super().activation(quantizer, x)
        if quantizer.table is None or not x.numel():
            return ours
        self.seen.append(quantizer)
        label = self.labels.next(quantizer)
        if label not in self.theirs or self.theirs[label].shape != ours.shape:
            return ours
        steps = ((self.theirs[label] - ours).abs() / quantizer.parameters().scale).round()
        if steps.any():
            self.found.append(LayerDifference(label, int(steps.max()), float(steps.count_nonzero() / steps.numel())))
        return ours.copy_(self.theirs[label])


def _simulate(
    simulation: Simulation, flat: FlatModel, inputs: list[Tensor], theirs: dict[str, Tensor]
) -> tuple[list[Tensor], list[Quantizer], list[LayerDifference]]:
    seen: list[Quantizer] = []
    found: list[LayerDifference] = []
    with untouched(flat, training=False), executing(simulation, partial(_Comparing, simulation, theirs, seen, found)):
        outputs = [tensor for _, tensor in flat.named_outputs([tensor.clone() for tensor in inputs])]
    return outputs, seen, found


def _step_of(output: Tensor, seen: list[Quantizer]) -> float | None:
    """The scale of the last quantizer on whose grid the output lies, or else of a grid that just covers it."""
    if not (output.is_floating_point() and output.numel() and seen):
        return None
    for quantizer in reversed(seen):
        parts = output.flatten()[:64], output
        if all(quantizer.format.quantize_dequantize(x, *quantizer.parameters()).equal(x) for x in parts):
            return float(quantizer.parameters().scale)
    low, high = output.nan_to_num(0.0, 0.0, 0.0).aminmax()
    return float(high.clamp(min=0) - low.clamp(max=0)) / seen[-1].format.span or None


def _choices(output: Tensor) -> Tensor | None:
    """The predicted classes: along the channels of an image or a volume, and otherwise along the last axis."""
    if not output.is_floating_point():
        return output
    axis = 1 if output.ndim > 3 else -1
    return output.argmax(axis) if output.ndim > 1 and output.shape[axis] > 1 else None


def verify(
    simulation: Simulation,
    flat: FlatModel,
    runner: Runner,
    batches: Iterable[list[Tensor]],
    layer_values: Callable[[list[Tensor]], dict[str, Tensor] | None],
) -> Verification:
    steps: list[int] = []
    largest, equal, predictions = -1.0, 0, 0
    worst: list[Tensor] = []
    for inputs in batches:
        expected, seen, _ = _simulate(simulation, flat, inputs, {})
        actual = runner(*inputs)[-len(expected) :]
        if runner.finds_lengths:  # a score next to a threshold may fall on its other side
            lengths = [min(a.shape[:1], b.shape[:1]) for a, b in zip(expected, actual, strict=True)]
            expected, actual = (
                [output[: length[0]] if length else output for output, length in zip(outputs, lengths, strict=True)]
                for outputs in (expected, actual)
            )
        if [output.shape for output in actual] != [output.shape for output in expected]:
            raise QatError(
                f"The file gives outputs of the shapes {[tuple(output.shape) for output in actual]}, but the model "
                f"{[tuple(output.shape) for output in expected]}. Its forward depends on more than tracing can see."
            )
        for ours, theirs in zip(expected, actual, strict=True):
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            gaps = (ours.double() - theirs.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
            gap = float(gaps.max()) if gaps.numel() else 0.0
            if gap > largest:
                largest, worst = gap, _worst_samples(inputs, gaps, runner)
            if (step := _step_of(ours, seen)) is not None:
                steps.append(round(min(gap / step, 2**31)))
        ours_chosen, theirs_chosen = _choices(expected[0]), _choices(actual[0])
        if ours_chosen is not None and theirs_chosen is not None:
            equal += int((ours_chosen == theirs_chosen).sum())
            predictions += ours_chosen.numel()
    if not worst:
        raise QatError("verify got no batches. Was the iterator already used up?")
    values = layer_values(worst)
    layers = None if values is None else tuple(_simulate(simulation, flat, worst, values)[2])
    share = equal / predictions if predictions else None
    return Verification(runner.name, max(steps, default=None), largest, share, predictions, layers)


def _worst_samples(inputs: list[Tensor], gaps: Tensor, runner: Runner) -> list[Tensor]:
    """The rows of a batch whose outputs differ most, or the whole batch if it cannot be taken apart."""
    batch = runner.shapes[0][0] if runner.shapes[0] else None
    if gaps.ndim < 2 or not gaps.numel() or any(tensor.shape[:1] != gaps.shape[:1] for tensor in inputs):
        return inputs
    rows = gaps.flatten(1).amax(1).argsort(descending=True, stable=True)
    rows = rows[:_LAYER_SAMPLES] if batch is None else rows.repeat(batch)[:batch]
    return [tensor[rows] for tensor in inputs]
