"""What a model's outermost calls return in eval mode, with every weight in float or with a few changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import tensors_in, untouched
from qat.intercept.scopes import Scope
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.executor import Executor
from qat.simulation.injection import executing
from qat.simulation.sites import Site

Changes = Mapping[WeightQuantizer, Callable[[Tensor], Tensor]]


class _Probe(Executor):
    def __init__(self, simulation: Simulation, scope: Scope, changes: Changes, outputs: list[Tensor]) -> None:
        super().__init__(simulation, scope)
        self.changes, self.outputs, self.is_loss = changes, outputs, scope.is_loss

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return x

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.changes[quantizer](weight) if quantizer in self.changes else weight

    def resized_weight(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        return weight

    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if not self.is_loss:
            self.outputs += [x.detach().float().clone() for x in tensors_in(result) if x.is_floating_point()]
        return result


def outputs_of(simulation: Simulation, run: Callable[[], Any], changes: Changes | None = None) -> list[Tensor]:
    outputs: list[Tensor] = []
    with (
        untouched(simulation.model, training=False),
        executing(simulation, lambda scope: _Probe(simulation, scope, changes or {}, outputs)),
    ):
        run()
    return outputs


def relative_error(outputs: list[Tensor], expected: list[Tensor]) -> float:
    """Noise power over signal power, summed over the outputs. One whose shape has changed counts as all noise."""
    total = float(abs(len(outputs) - len(expected)))
    for output, reference in zip(outputs, expected, strict=False):
        if output.shape != reference.shape:
            total += 1
        elif (finite := reference.isfinite()).any():  # masked logits are not
            unit = reference[finite].abs().max().clamp(min=1e-15)  # in which float32 holds the squares
            noise, signal = ((x[finite] / unit).square().sum() for x in (output - reference, reference))
            total += float((noise / signal.clamp(min=1)).nan_to_num(1.0, 1.0))
    return total
