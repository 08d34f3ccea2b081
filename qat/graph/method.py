"""The hooks through which accuracy methods take part in training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qat.graph.ops import Args, Kwargs
from qat.graph.weights import WeightQuantizer
from qat.observers.base import RangeModule

if TYPE_CHECKING:
    from qat.graph.executor import Training
    from qat.graph.runtime import Runtime

FIRST_BATCHES = 4


class Method(RangeModule):
    """Something that takes part in training. Its buffers are saved with the model, and follow it to a device."""

    alters_weights = False

    def weight(self, quantizer: WeightQuantizer, weight: Tensor, quantized: Tensor) -> Tensor:
        """What a training pass uses in place of `quantized`. Called only if `alters_weights`."""
        return quantized

    def before_ranges(self, runtime: Runtime, run: Callable[[], Any]) -> None:
        """Called by `prepare` and by the first `calibrate`, while weights may still change. `run` runs one batch."""

    def after_calibration(self, runtime: Runtime, runs: Sequence[Callable[[], Any]]) -> None:
        """Called once `calibrate` has set the ranges. `runs` has `FIRST_BATCHES`, or all if `keeps_batches`."""

    def after_call(self, call: Training, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        """The result of an outermost training call, which has left its mode by now."""
        return result

    def before_step(self, runtime: Runtime) -> None:
        """Called before the ranges move."""

    def after_step(self, runtime: Runtime) -> None:
        """Called once the ranges have moved."""


def before_ranges(runtime: Runtime, run: Callable[[], Any]) -> None:
    for method in runtime.methods:
        method.before_ranges(runtime, run)
    runtime.read_gains()


# Each makes the methods that a runtime's config asks for, by name. qat.methods adds to it.
METHOD_FACTORIES: list[Callable[[Runtime], dict[str, Method]]] = []
