"""Training on fused kernels. It has the sites and the values of `Training`, which does whatever no kernel can."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import fused
from qat.backends.operands import Ranges
from qat.backends.tensor_lists import WeightList
from qat.intercept.scopes import Call, Scope
from qat.quantizers.launches import Group, Member
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.compiled import CompiledTraining
from qat.simulation.core import Simulation
from qat.simulation.fused_activations import LAYERS, FusedActivations, layer_dtype
from qat.simulation.sites import Site


class _Results(NamedTuple):
    sources: list[Tensor]
    versions: list[int]
    quantized: tuple[Tensor, ...]

    def of(self, position: int, tensor: Tensor) -> Tensor | None:
        """The result at `position`, if it was made from `tensor` as that is now."""
        is_current = self.sources[position] is tensor and self.versions[position] == torch_private.version(tensor)
        return self.quantized[position] if is_current else None


class FastTraining(FusedActivations, CompiledTraining):
    def __init__(self, simulation: Simulation, scope: Scope, observing: bool) -> None:
        super().__init__(simulation, scope, observing)
        self.restart(scope)

    def restart(self, scope: Scope) -> None:
        """Be as before the call, also after a capture that has failed halfway."""
        simulation, self.path = self.simulation, scope.path
        self.counts, self.last_input = {}, None
        self.grouped = self.observing  # a recomputation has a backward pass of its own, so its weights go one by one
        self.grids, self.passive = {}, simulation.sites.passive
        self.results: dict[tuple[Group, torch.dtype, bool], _Results] = {}
        self.launched: set[Group] = set()
        self.planned = simulation.quantizers.launches.planned.get(scope.path, {})
        self.used: dict[Member, None] = {}
        self.written: set[int] = set()  # by id: tensors that may have changed since their group's launch

    def may_write(self, tensor: Tensor) -> None:
        super().may_write(tensor)
        self.written.add(id(tensor))

    def again(self) -> Call:
        twin = super().again()
        assert isinstance(twin, FastTraining)
        twin.grouped, twin.results, twin.last_input = False, {}, None
        return twin

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        self.results, self.last_input = {}, None
        if self.used and self.grouped:
            self.simulation.quantizers.launches.note(self.path, self.used)
        return super().leave(module, args, kwargs, result)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_plain = quantizer.ready and quantizer.read_at_step and not self.simulation.weight_methods
        result = self._member(site, quantizer, weight) if is_plain else None
        return super().weight(site, quantizer, weight, bias) if result is None else result

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        is_ready = site.input_grid is not None and site.input_grid.ready and site.weights[0][1].ready
        result = self._member(site, site.bias_quantizer, bias) if is_ready and site.bias_quantizer else None
        return super().bias(site, bias) if result is None else result

    def _quantize(self, quantizer: Quantizer, x: Tensor, observe: bool) -> Tensor:
        """A weight that only the forward pass sees, as under FSDP, is observed while it is quantized."""
        kernels, table = fused.kernels_for(x), quantizer.table
        if observe and table is not None and quantizer.ready and kernels is not None and hasattr(kernels, "observing"):
            grids = self.grids_of(table)
            if grids and grids.observed and grids.extrema_only and x.device == grids.device and fused.is_dense(x):
                span = slice(quantizer.start, quantizer.start + quantizer.size)
                own = Ranges(table.spec, *quantizer.parameters(), *(pending[span] for pending in grids.ranges[3:6]))
                if (result := kernels.observing(x, own, quantizer.block)) is not None:
                    return result
        return super()._quantize(quantizer, x, observe)

    def _member(self, site: Site, member: Member, tensor: Tensor) -> Tensor | None:
        """A quantized weight or bias, from the launch that serves its whole group if it has one."""
        is_layer, has_grad = site.plan.kind in LAYERS, torch.is_grad_enabled()
        dtype = layer_dtype(tensor) if is_layer else tensor.dtype
        is_grouped = is_layer and self.grouped and id(tensor) not in self.written
        place = self.planned.get(member) if is_grouped else None
        group, position = place or (None, 0)
        results = None if group is None else self.results.get((group, dtype, has_grad))
        result = None if results is None else results.of(position, tensor)
        if result is None and fused.kernels_for(tensor) is None:
            return None
        if is_grouped and has_grad:
            self.used[member] = None
        if group is not None and results is None and (results := self._launch(group, dtype)) is not None:
            self.results[group, dtype, has_grad] = results
            result = results.of(position, tensor)
        return self._alone(member, tensor, dtype) if result is None else result

    def _alone(self, member: Member, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        group = self.simulation.quantizers.launches.alone(member)
        results = None if group is None else self._launch(group, dtype)
        return None if results is None else results.of(0, tensor)

    def _launch(self, group: Group, dtype: torch.dtype) -> _Results | None:
        grids, sources = self.grids_of(group.table), group.tensors()
        if sources is None:
            self.planned = {}
            self.simulation.quantizers.launches.planned.pop(self.path, None)
        if grids is None or sources is None:
            return None
        self.launched.add(group)
        if isinstance(group.tensor_list, WeightList):
            multipliers = self.simulation.state.multipliers
            quantized = group.tensor_list.quantize(sources, grids.ranges, multipliers, dtype, grids.learner)
        else:
            quantized = group.tensor_list.quantize(sources, grids.ranges.scale, dtype)
        return _Results(sources, [torch_private.version(source) for source in sources], quantized)


class FloatTraining(FastTraining):
    """Sees no op. It lets the passes that train in float until `schedule.compensate` be captured like any others."""

    def restart(self, scope: Scope) -> None:
        super().restart(scope)
        self.scope = None

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        return result
