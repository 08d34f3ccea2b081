"""The modes in which a report runs a model. Each computes with a twin of the simulation, never with the model's own."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from qat.intercept import ops
from qat.intercept.scopes import Scope
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.report.statistics import Statistics
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer
from qat.simulation.evaluation import Evaluation
from qat.simulation.executor import Calibration
from qat.simulation.sites import Site


class Measuring(Evaluation):
    """Eval mode, which also keeps the statistics of each quantizer."""

    def __init__(self, simulation: Simulation, scope: Scope, found: dict[str, Statistics]) -> None:
        super().__init__(simulation, scope)
        self.found = found

    def _statistics(self, quantizer: Quantizer) -> Statistics:
        if quantizer.name not in self.found:
            self.found[quantizer.name] = Statistics(quantizer)
        return self.found[quantizer.name]

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        result = super().activation(quantizer, x)
        if x.numel():
            block = quantizer.block_for(x)
            parameters = quantizer.parameters_of(x, block) if quantizer.table is None else quantizer.parameters()
            self._statistics(quantizer).add(x, parameters, block)
        return result

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = super().weight(site, quantizer, weight, bias)
        if quantizer.name not in self.found:
            grid = DeployedLayer(site, bias, quantizer).grid(weight)
            self._statistics(quantizer).add(quantizer.folded(weight), grid, quantizer.block)
        return result


class OnlySites(Evaluation):
    """Quantizes the given sites, and runs the others in float."""

    def __init__(self, simulation: Simulation, scope: Scope, sites: Container[Site]) -> None:
        super().__init__(simulation, scope)
        self.chosen = sites

    def run_site(
        self,
        site: Site,
        op: ops.Op,
        function: Callable[..., Any],
        operands: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
    ) -> Any:
        if site in self.chosen:
            return super().run_site(site, op, function, operands, args, kwargs)
        return function(*args, **kwargs)


class Sparing(Evaluation):
    """Leaves the given tensors in float. A bias goes with its input or its weight, since its grid comes from both."""

    def __init__(self, simulation: Simulation, scope: Scope, spared: Container[Quantizer | None]) -> None:
        super().__init__(simulation, scope)
        self.spared = spared

    def rounded(self, quantizer: Quantizer, x: Tensor, rounding: Callable[[], Tensor]) -> Tensor:
        return x if quantizer in self.spared else rounding()

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return self.rounded(quantizer, x, lambda: Evaluation.activation(self, quantizer, x))

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.rounded(quantizer, weight, lambda: Evaluation.weight(self, site, quantizer, weight, bias))

    def resized_weight(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        return weight if quantizer in self.spared else super().resized_weight(quantizer, weight)

    def _spares_bias(self, layer: Site) -> bool:
        return layer.input_grid in self.spared or layer.weights[0][1] in self.spared

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        return bias if self._spares_bias(site) else super().bias(site, bias)

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        if site.folded_into is not None and self._spares_bias(site.folded_into):
            return function(*args, **kwargs)
        return super().compute(site, op, function, args, kwargs)


class Recalibration(Calibration):
    """Observes only the activations that need a new range."""

    def __init__(self, simulation: Simulation, scope: Scope, fresh: Container[Quantizer]) -> None:
        super().__init__(simulation, scope)
        self.fresh = fresh

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return super().activation(quantizer, x) if quantizer in self.fresh else x
