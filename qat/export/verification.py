"""Runs an exported file in its real runtime, and compares it with the model in eval mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError
from qat.export.failures import BadFile, explained
from qat.export.file_format import Request
from qat.export.ports import Port
from qat.export.runner import Runner
from qat.export.tracing import Labels
from qat.intercept.recording import untouched
from qat.intercept.scopes import Call, Scope
from qat.quantizers.ranges import Quantizer
from qat.simulation.following import Following
from qat.simulation.injection import executing
from qat.tables import some

_BOUNDARY_SHARE = 0.02  # of a layer's values; if more of them differ, rounding alone is no likely cause
_NAMED = 4
_LAYER_SAMPLES = 8  # every layer's values are held at once, so only this many samples are followed through
# A file is far from the model beyond so many times the noise of rounding the activations, plus a share of the output.
_NOISE_FACTOR, _SHARE = 3, 0.02
_SHARE_IN_GROUPS = 0.1  # those kernels round their input too, which the simulation does not

LayerValues = Callable[[list[Tensor]], dict[str, Tensor] | None]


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

    Attributes:
        max_steps: The largest gap in any output. None if no activation has a stored range.
        equal_predictions: The share of equal argmaxes in the first output, if that has an axis of classes.
        layers: In ONNX Runtime, those that differ, in order. Each is given the file's own input to it.
        relative_time: The file's time over the float model's, where it was timed.
        float_layers: The weights of the layers that the runtime ran in float.
    """

    runtime: str
    max_steps: int | None
    max_difference: float
    equal_predictions: float | None
    predictions: int
    layers: tuple[LayerDifference, ...] | None
    relative_time: float | None = None
    float_layers: tuple[str, ...] = ()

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


class _Comparing(Following):
    """Goes on from the file's value at each quantizer that has one, so each layer answers only for itself."""

    def __init__(
        self,
        request: Request,
        theirs: dict[str, Tensor],
        seen: list[Quantizer],
        found: list[LayerDifference],
        scope: Scope,
    ) -> None:
        super().__init__(request.simulation, request.flat.passed, scope)
        self.theirs, self.seen, self.found = theirs, seen, found
        self.labels = Labels()

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        ours = super().activation(quantizer, x)
        if quantizer.table is None or quantizer.spec.format != "int" or not x.numel():
            return ours
        self.seen.append(quantizer)
        label = self.labels.next(quantizer)
        if label not in self.theirs or self.theirs[label].shape != ours.shape:
            return ours
        steps = ((self.theirs[label] - ours).abs() / quantizer.parameters().scale).round()
        if steps.any():
            self.found.append(LayerDifference(label, int(steps.max()), float(steps.count_nonzero() / steps.numel())))
        return ours.copy_(self.theirs[label])


class _Unrounded(Following):
    """Clips activations to their ranges without rounding them. Its distance from eval mode is the noise of rounding."""

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer.table is None or quantizer.spec.format != "int" or not x.numel():
            return x
        ends = super().activation(quantizer, torch.stack(x.aminmax()))
        half = quantizer.parameters().scale / 2
        return x.clamp(ends[0] - half, ends[1] + half)


def _run(request: Request, inputs: list[Tensor], executor: Callable[[Scope], Call]) -> list[Tensor]:
    with untouched(request.flat, training=False), executing(request.simulation, executor):
        return [tensor for _, tensor in request.flat.named_outputs([tensor.clone() for tensor in inputs])]


def _simulate(
    request: Request, inputs: list[Tensor], theirs: dict[str, Tensor]
) -> tuple[list[Tensor], list[Quantizer], list[LayerDifference]]:
    seen: list[Quantizer] = []
    found: list[LayerDifference] = []
    return _run(request, inputs, partial(_Comparing, request, theirs, seen, found)), seen, found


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


def _gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return (ours.double() - theirs.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _size(x: Tensor) -> float:
    return float(x.double().square().mean().sqrt()) if x.numel() else 0.0


def _common_rows(a: list[Tensor], b: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A score next to a threshold may fall on its other side, so that a detector finds one box more."""
    rows = [slice(min(len(x), len(y))) if x.ndim and y.ndim else ... for x, y in zip(a, b, strict=True)]
    return [x[kept] for x, kept in zip(a, rows, strict=True)], [y[kept] for y, kept in zip(b, rows, strict=True)]


def _far(
    request: Request, inputs: list[Tensor], expected: list[Tensor], actual: list[Tensor], seen: list[Quantizer]
) -> str | None:
    """How far the first such output is from the model, if that is more than rounding in another order explains."""
    simulation = request.simulation
    share = _SHARE_IN_GROUPS if any(weight.spec.group_size for weight in simulation.quantizers.weights) else _SHARE
    unrounded = None
    for index, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
        if not ours.is_floating_point():
            continue
        # A mask's huge numbers say nothing of the size of the values beside them.
        error, size = _size(_gaps(ours, theirs)), _size(ours[ours.abs() < 1e30])
        if error <= share * size:
            continue
        unrounded = unrounded or _run(request, inputs, partial(_Unrounded, simulation, request.flat.passed))
        noise = _size(_gaps(ours, unrounded[index])) if unrounded[index].shape == ours.shape else size
        if error > _NOISE_FACTOR * noise + share * size + (_step_of(ours, seen) or 0):
            name, size = request.flat.output_names[index], size or error
            return f"'{name}' is {error / size:.0%} away from the model's, where rounding explains {noise / size:.1%}"
    return None


def _is_amplified_rounding(
    request: Request, inputs: list[Tensor], actual: list[Tensor], values: dict[str, Tensor] | None
) -> bool:
    """Whether each layer is right on the file's own input to it. One flipped code can choose another box or expert."""
    if not values:
        return False
    expected, seen, layers = _simulate(request, inputs, values)
    expected, actual = _common_rows(request.flat.parted(expected)[0], actual)
    is_rounding = all(layer.max_steps == 1 or layer.share < _BOUNDARY_SHARE / 10 for layer in layers)
    return is_rounding and _far(request, inputs, expected, actual, seen) is None


def verify(
    request: Request,
    runner: Runner,
    batches: Iterable[list[Tensor]],
    layer_values: LayerValues,
    ports: Sequence[Port],
    by_layer: bool,
) -> Verification:
    """Raises `BadFile` if the file fails, or is far from the model. The state, if any, runs on through the batches."""
    flat = request.flat
    steps: list[int] = []
    largest, equal, predictions = -1.0, 0, 0
    worst: list[Tensor] = []
    state, history = flat.parted(flat.example)[1], list[list[Tensor]]()

    def values_on(inputs: list[Tensor]) -> dict[str, Tensor] | None:
        own, rest = flat.parted(inputs)
        return layer_values([*map(Port.quantize, ports, own), *rest])

    for batch in batches:
        inputs, history = [*batch, *state], [*history, batch] if state else [batch]
        outputs, seen, _ = _simulate(request, inputs, {})
        expected, state = flat.parted(outputs)
        try:
            with explained(f"It fails in {runner.name}"):
                given = actual = runner(*batch)[-len(expected) :]
        except BadFile as error:
            raise BadFile(str(error), history) from error
        if runner.finds_lengths:
            expected, actual = _common_rows(expected, actual)
        if [output.shape for output in actual] != [output.shape for output in expected]:
            raise BadFile(
                f"It gives outputs of the shapes {[tuple(output.shape) for output in actual]}, but the model "
                f"{[tuple(output.shape) for output in expected]}. Does forward depend on more than tracing can see?",
                history,
            )
        far = _far(request, inputs, expected, actual, seen)
        if far and not _is_amplified_rounding(request, inputs, given, values_on(inputs)):
            raise BadFile(f"In {runner.name}, its {far}.", history)
        for ours, theirs in zip(expected, actual, strict=True):
            gaps = _gaps(ours, theirs)
            gap = float(gaps.max()) if gaps.numel() else 0.0
            if gap > largest:
                largest, worst = gap, inputs if state else _worst_samples(inputs, gaps, runner)
            if (step := _step_of(ours, seen)) is not None:
                steps.append(round(min(gap / step, 2**31)))
        ours_chosen, theirs_chosen = _choices(expected[0]), _choices(actual[0])
        if ours_chosen is not None and theirs_chosen is not None:
            equal += int((ours_chosen == theirs_chosen).sum())
            predictions += ours_chosen.numel()
    if not worst:
        raise QatError("verify got no batches. Was the iterator already used up?")
    values = values_on(worst) if by_layer else None
    layers = None if values is None else tuple(_simulate(request, worst, values)[2])
    share = equal / predictions if predictions else None
    return Verification(runner.name, max(steps, default=None), largest, share, predictions, layers)


def _worst_samples(inputs: list[Tensor], gaps: Tensor, runner: Runner) -> list[Tensor]:
    """The rows of a batch whose outputs differ most, or the whole batch if it cannot be taken apart."""
    batch = runner.shapes[0][0] if runner.shapes[0] else None
    if gaps.ndim < 2 or not gaps.numel() or any(tensor.shape[:1] != gaps.shape[:1] for tensor in inputs):
        return inputs
    rows = gaps.flatten(1).amax(1).argsort(descending=True, stable=True)
    rows = rows.repeat(batch)[:batch] if isinstance(batch, int) else rows[:_LAYER_SAMPLES]
    return [tensor[rows] for tensor in inputs]
