"""Training on fused kernels. It has the sites and the values of `Training`, which does whatever no kernel can."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import fused
from qat.backends.operands import RELU, RELU6, Clip, Ranges
from qat.backends.tensor_lists import WeightList
from qat.intercept import ops
from qat.intercept.scopes import Call, Scope
from qat.quantizers.launches import Group, Member
from qat.quantizers.ranges import Quantizer, RangeTable
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.executor import Training
from qat.simulation.sites import Site

# Autocast casts the weights of these, and they never write to them.
_LAYERS = frozenset({"conv", "conv_transpose", "linear", "matmul"})
_CLIPS: dict[str, Clip] = {"relu": RELU, "relu6": RELU6}


class _Grids(NamedTuple):
    """A table as this call uses it."""

    ranges: Ranges
    learner: Tensor | None
    observed: bool
    extrema_only: bool
    device: torch.device


class _Results(NamedTuple):
    sources: list[Tensor]
    versions: list[int]
    quantized: tuple[Tensor, ...]

    def of(self, position: int, tensor: Tensor) -> Tensor | None:
        """The result at `position`, if it was made from `tensor` as that is now."""
        is_current = self.sources[position] is tensor and self.versions[position] == torch_private.version(tensor)
        return self.quantized[position] if is_current else None


class _Input(NamedTuple):
    source: Tensor
    # The quantizer, the source's version, the cast, and whether the result needs a graph.
    circumstances: tuple[Quantizer, int, torch.dtype, bool]
    quantized: Tensor


def _layer_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast would make of a layer's operand, where a kernel can make that at once."""
    is_cast = tensor.dtype == torch.float32 and tensor.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if is_cast else tensor.dtype


def _clip_of(op: ops.Op, args: ops.Args, kwargs: ops.Kwargs) -> Clip:
    if op.kind != "hardtanh":
        return _CLIPS.get(op.kind)
    low, high = op.argument("min_val", args, kwargs, -1.0), op.argument("max_val", args, kwargs, 1.0)
    # PyTorch rounds the bounds to the tensor's dtype, which leaves these as they are.
    is_exact = all(type(bound) in (int, float) and abs(bound) <= 256 and bound == int(bound) for bound in (low, high))
    return (low, high) if is_exact and low < high else None


class FastTraining(Training):
    skips_idle = True

    def __init__(self, simulation: Simulation, scope: Scope, observing: bool) -> None:
        super().__init__(simulation, scope, observing)
        self.path = scope.path
        self.grouped = observing  # a recomputation has a backward pass of its own, so its weights go one by one
        self.grids: dict[RangeTable, _Grids | None] = {}
        self.results: dict[tuple[Group, torch.dtype, bool], _Results] = {}
        self.launched: set[Group] = set()
        self.planned = simulation.quantizers.launches.planned.get(scope.path, {})
        self.used: dict[Member, None] = {}
        self.last_input: _Input | None = None
        self.written: set[int] = set()  # by id: tensors that may have changed since their group's launch

    def may_write(self, tensor: Tensor) -> None:
        self.written.add(id(tensor))
        self.last_input = None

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

    def run_site(
        self,
        site: Site,
        op: ops.Op,
        function: Callable[..., Any],
        operands: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
    ) -> Any:
        if torch.compiler.is_compiling():  # after a graph break, the compiler takes over in the middle of a call
            return super().run_site(site, op, function, operands, args, kwargs)
        if not site.inputs and not site.weights:
            if site.output is None:
                return function(*args, **kwargs)
            if (clip := _clip_of(op, args, kwargs)) is not None:
                result = self.fused_activation(site.output, operands[0], clip, op.writes_in_place(args, kwargs))
                if result is not None:
                    return result
            elif op.in_place and op.kind in ("add", "sub"):  # whose backward passes do not read their result
                target = function(*args, **kwargs)
                result = self.fused_activation(site.output, target, None, True)
                return target.copy_(self.activation(site.output, target.clone())) if result is None else result
        return super().run_site(site, op, function, operands, args, kwargs)

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer.name in self.disabled:
            return x
        if quantizer.table is not None:
            result = self.fused_activation(quantizer, x, None, False)
        else:
            kernels = fused.kernels_for(x)
            result = None if kernels is None else self._dynamic(kernels, quantizer, x, x.dtype, False)
        return super().activation(quantizer, x) if result is None else result

    def operand(self, site: Site, quantizer: Quantizer, x: Tensor) -> Tensor:
        """Layers that read one tensor in turn, as attention's projections do, share its quantized values."""
        kernels = fused.kernels_for(x) if site.plan.kind in _LAYERS and not quantizer.spec.learned else None
        if kernels is None:
            return self.activation(quantizer, x)
        dtype, last = _layer_dtype(x), self.last_input
        circumstances = quantizer, torch_private.version(x), dtype, torch.is_grad_enabled() and x.requires_grad
        # A recomputation may get two tensors where its first run had one. An inference tensor counts no versions.
        shared = not (torch_private.saving_is_hooked() or x.is_inference())
        if shared and last is not None and last.source is x and last.circumstances == circumstances:
            return last.quantized
        if quantizer.table is None:
            result = self._dynamic(kernels, quantizer, x, dtype, shared)
        else:
            result = self.fused_activation(quantizer, x, None, False, shared)
        if shared and result is not None:
            self.last_input = _Input(x, circumstances, result)
        return super().activation(quantizer, x) if result is None else result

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
            grids = self._grids_of(table)
            if grids and grids.observed and grids.extrema_only and x.device == grids.device and fused.is_dense(x):
                span = slice(quantizer.start, quantizer.start + quantizer.size)
                own = Ranges(table.spec, *quantizer.parameters(), *(pending[span] for pending in grids.ranges[3:6]))
                if (result := kernels.observing(x, own, quantizer.block)) is not None:
                    return result
        return super()._quantize(quantizer, x, observe)

    def _grids_of(self, table: RangeTable) -> _Grids | None:
        try:
            return self.grids[table]
        except KeyError:
            ranges, learner = table.operands, None
        if self.learning and ranges.gradient is not None:
            # The backward pass computes with them again, and a step may come first, as when a GAN trains.
            ranges = ranges._replace(scale=ranges.scale.clone(), offset=ranges.offset.clone())
            learner = table.leaves[0].scale
        observed = self.moving and not (table.spec.learned or table.is_fixed)
        grids = _Grids(ranges, learner, observed, table.observer.extrema_only, ranges.scale.device)
        is_supported = fused.supports(table.spec, learner is not None and ranges.scale.is_cuda)
        return self.grids.setdefault(table, grids if is_supported else None)

    def fused_activation(
        self, quantizer: Quantizer, x: Tensor, clip: Clip, in_place: bool, shared: bool = False
    ) -> Tensor | None:
        """Clip, observe and quantize in one pass; None if no kernel can, and then nothing was done."""
        kernels = fused.kernels_for(x)
        if kernels is None or quantizer.table is None or not quantizer.ready or not x.numel():
            return None
        grids = self._grids_of(quantizer.table)
        if grids is None or x.device != grids.device or quantizer.name in self.disabled:
            return None
        observe = self.observing and grids.observed
        if grids.observed and not grids.extrema_only:
            if clip is not None:  # also in a recomputation, which must save what the first run saved
                return None
            if observe:
                quantizer.observe(x)
            observe = False
        return fused.activation(
            kernels, x, grids.ranges, quantizer.start, clip, observe, in_place, grids.learner, shared
        )

    def _dynamic(
        self, kernels: ModuleType, quantizer: Quantizer, x: Tensor, dtype: torch.dtype, shared: bool
    ) -> Tensor | None:
        spec = quantizer.spec
        if not x.numel() or spec.scale is not None:
            return None
        block = quantizer.block_for(x)
        if block is None or block[-1] % 8 or x.shape[-1] % block[-1] or not fused.supports(spec, False):
            return None
        return fused.dynamic(kernels, x, spec, block[-1], dtype, shared)

    def _member(self, site: Site, member: Member, tensor: Tensor) -> Tensor | None:
        """A quantized weight or bias, from the launch that serves its whole group if it has one."""
        is_layer, has_grad = site.plan.kind in _LAYERS, torch.is_grad_enabled()
        dtype = _layer_dtype(tensor) if is_layer else tensor.dtype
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
        grids, sources = self._grids_of(group.table), group.tensors()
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
