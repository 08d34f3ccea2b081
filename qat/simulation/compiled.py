"""Training and eval mode under torch.compile, with the reference's sites and values in far fewer nodes.

Outside the compiler these are the reference executors, so an eager call can run a compiled part of its model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qat.backends import fused, traced
from qat.intercept.scopes import Call, Scope
from qat.quantizers.ranges import Parameters, Quantizer, RangeTable
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.executor import Executor, Training
from qat.simulation.fused_activations import LAYERS, layer_dtype
from qat.simulation.sites import Site


class _TracedActivations(Executor):
    observing = moving = learning = False
    seen: dict[RangeTable, Tensor]  # a graph writes to the pending ranges once, and not at each site

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        result = self._in_one_op(quantizer, x, x.dtype) if fused.traced_family(x) else None
        return super().activation(quantizer, x) if result is None else result

    def operand(self, site: Site, quantizer: Quantizer, x: Tensor) -> Tensor:
        is_cast = site.plan.kind in LAYERS and fused.traced_family(x)
        result = self._in_one_op(quantizer, x, layer_dtype(x)) if is_cast else None
        return super().operand(site, quantizer, x) if result is None else result

    def _in_one_op(self, quantizer: Quantizer, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        spec, table = quantizer.spec, quantizer.table
        if not (quantizer.ready and fused.supports(spec, False) and x.numel()):
            return None
        grid = spec.qmin, spec.qmax, spec.zero_point_shift
        if table is None:
            width = fused.token_width(quantizer.block_for(x), x, spec)
            return None if width is None else traced.dynamic(x, dtype, width, *grid, spec.mapping, spec.scale_floor)[0]
        observe = self.observing and self.moving and not table.is_fixed
        if (spec.learned and self.learning) or table.is_averaged or (observe and not table.observer.extrema_only):
            return None
        if observe and table not in self.seen:
            observer = table.observer
            self.seen[table] = torch.stack([observer.pending_min, observer.pending_max, observer.nonfinite])
        seen = self.seen[table] if observe else None
        y, seen = traced.activation(x, dtype, table.scale, table.offset, seen, quantizer.start, *grid)
        if observe:
            self.seen[table] = seen
        return y


class CompiledEvaluation(_TracedActivations, Evaluation):
    pass


class CompiledTraining(_TracedActivations, Training):
    def __init__(self, simulation: Simulation, scope: Scope, observing: bool) -> None:
        super().__init__(simulation, scope, observing)
        self.seen = {}
        self.snapshots: dict[RangeTable | None, Tensor] = {}  # under None, that of the multipliers

    def again(self) -> Call:
        twin = super().again()
        assert isinstance(twin, CompiledTraining)
        twin.seen, twin.snapshots = {}, dict(self.snapshots)
        return twin

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        for table, seen in self.seen.items():
            table.observer.pending_min.clamp_(max=seen[0])
            table.observer.pending_max.clamp_(min=seen[1])
            table.observer.nonfinite.clamp_(min=seen[2])
        self.seen, self.snapshots = {}, {}
        return super().leave(module, args, kwargs, result)

    def parameters(self, quantizer: Quantizer, learning: bool) -> Parameters:
        table = quantizer.table
        if table is None or not fused.is_traced():
            return super().parameters(quantizer, learning)
        if table not in self.snapshots:
            self.snapshots[table] = traced.snapshot([table.scale, table.offset])
        leaves = list(table.leaves[quantizer.index]) if learning and table.learner is not None else []
        scale, offset = traced.parts(self.snapshots[table], quantizer.start, table.shapes[quantizer.index], leaves)
        return quantizer.parameters(learning, Parameters(scale, offset))

    def multiplier(self, quantizer: WeightQuantizer) -> Tensor | None:
        if quantizer.multiplier is None or not fused.is_traced():
            return super().multiplier(quantizer)
        if None not in self.snapshots:
            self.snapshots[None] = traced.snapshot([self.simulation.state.multipliers])
        return traced.parts(self.snapshots[None], quantizer.first_multiplier, quantizer.channels, [])[0]

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        spec = quantizer.spec
        is_plain = quantizer.ready and quantizer.read_at_step and quantizer.table is not None
        is_plain = is_plain and quantizer.multiplier is None and quantizer.view == quantizer.shape
        if (
            not (is_plain and fused.traced_family(weight) and fused.supports(spec, False))
            or self.simulation.weight_methods
        ):
            return super().weight(site, quantizer, weight, bias)
        grid = quantizer.block, spec.qmin, spec.qmax, spec.zero_point_shift
        return traced.weight(weight, *self.parameters(quantizer, self.learning), *grid)

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        grid, quantizer = site.input_grid, site.weights[0][1]
        if grid is None or not (grid.ready and quantizer.ready and fused.traced_family(bias)):
            return super().bias(site, bias)
        return traced.round_bias(bias, self.parameters(grid, False).scale, self.parameters(quantizer, False).scale)
