"""Eval mode on fused kernels, with each weight folded and quantized once. It has the values of `Evaluation`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import fused
from qat.backends.registry import cuda_has_triton, selection
from qat.backends.tensor_lists import WeightList
from qat.intercept import ops
from qat.intercept.scopes import Scope
from qat.quantizers.weights import TensorRef, WeightQuantizer
from qat.simulation.compiled import CompiledEvaluation
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.fused_activations import LAYERS, FusedActivations, layer_dtype
from qat.simulation.sites import Site

_NORM = ("running_mean", "running_var", "weight", "bias")


class FastEvaluation(FusedActivations, CompiledEvaluation):
    def __init__(self, simulation: Simulation, scope: Scope) -> None:
        super().__init__(simulation, scope)
        quantizers = simulation.quantizers
        self.grids, self.memo = {}, quantizers.memo
        self.remembers = not (selection.name == "torch_builtins" or self.memo.is_blind or quantizers.is_capturing())
        self.remembers &= torch_private.is_stored(simulation.state.multipliers) and quantizers.device.type != "meta"
        self.remembers &= quantizers.device.type != "cuda" or cuda_has_triton()  # which takes the checksums
        # FSDP frees memory by resizing it, which PyTorch cannot do to memory that a stamp has marked.
        self.remembers &= not torch_private.has_sharded_parts(simulation.model)
        if self.remembers:
            versions = [(id(buffer), torch_private.version(buffer)) for buffer in simulation.state.buffers()]
            self.memo.begin((versions, [table.is_averaged for table in quantizers.tables]))
        self.ready_made = self.memo.ready_made if self.remembers and not self.disabled else {}

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        self.last_input = None
        if self.kind is not None and not self.rests:
            self.kind.unseen = {key: count for key, count in self.counts.items() if key[0] not in self.wakes_in}
        elif self.kind is not None:
            if self.simulation.rest.weights_only:  # so no layer counts on another op's grid
                return result
            self.counts.update(self.kind.unseen)
        return super().leave(module, args, kwargs, result)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (quantizer.ready and quantizer.read_at_step and self._may_keep(weight)):
            return super().weight(site, quantizer, weight, bias)
        dtype = layer_dtype(weight) if site.plan.kind in LAYERS else weight.dtype

        def compute() -> tuple[Tensor]:
            return (Evaluation.weight(self, site, quantizer, weight, bias).to(dtype),)

        sources = _sources(quantizer, [weight, bias] if quantizer.input_grids else [weight])
        kept = self._recall((quantizer, dtype), sources, weight.numel() * dtype.itemsize, compute)
        result = self._in_one_launch(quantizer, weight, dtype) if kept is None else kept[0]
        return super().weight(site, quantizer, weight, bias) if result is None else result

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        kept = None
        if self._may_keep(bias):
            dtype = layer_dtype(bias) if site.plan.kind in LAYERS else bias.dtype
            kept = self._recall((site, dtype), [bias], 0, lambda: (Evaluation.bias(self, site, bias).to(dtype),))
        return super().bias(site, bias) if kept is None else kept[0]

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        if site.folded_into is not None and "bias" in op.names:
            named = {**dict(zip(op.names, args, strict=False)), **kwargs}
            own = [named.get(name) for name in _NORM]
            if not op.argument("training", args, kwargs, False) and (kept := self.norm(site, own)) is not None:
                return function(**named | dict(zip(_NORM, kept, strict=True)))
        return super().compute(site, op, function, args, kwargs)

    def norm(self, site: Site, own: Sequence[Any]) -> tuple[Tensor, ...] | None:
        """A folded norm's mean, variance, weight and bias as it is to run. They are copies, since it may write."""
        layer = site.folded_into
        assert layer is not None
        quantizer = layer.weights[0][1]
        if not (quantizer.ready and all(map(self._may_keep, own))):
            return None

        def compute() -> tuple[Tensor, ...]:
            shift = own[3] if layer.input_grid is None else self.shift(layer, own[3], own[0].dtype)
            return tuple(tensor.clone() for tensor in (*own[:3], shift))

        # Its own tensors are those that the layer folds in, so only the layer's bias is still to be watched.
        return self._recall(site, own if layer.bias is None else [*own, layer.bias.plain()], 0, compute)

    def remember(self, key: Any, site: Site, module: nn.Module, results: Sequence[Tensor | None]) -> None:
        """Note that a stock module runs on these tensors, if they are all kept ones or its own, for the next call."""
        if self.remembers and not self.disabled:
            layer = site.folded_into or site
            refs = filter(None, [layer.bias, *_norm_tensors(layer.weights[0][1])])
            self.memo.make_ready(key, {module, *(ref.module for ref in refs)}, results)

    def _may_keep(self, tensor: Tensor | None) -> bool:
        return self.remembers and type(tensor) in fused.PLAIN_TYPES and not torch.compiler.is_compiling()

    def _recall(
        self, key: Any, sources: Sequence[Any], size: int, compute: Callable[[], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...] | None:
        has_grad = torch.is_grad_enabled()
        for source in sources:
            if type(source) not in fused.PLAIN_TYPES or (has_grad and source.requires_grad):
                return None
        return self.memo.recall(key, sources, size, compute) if torch_private.is_stored(sources[0]) else None

    def _in_one_launch(self, quantizer: WeightQuantizer, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        """For a weight that is not kept, and that deploys as it trains."""
        if quantizer.norm is not None or quantizer.input_grids or torch.is_grad_enabled():
            return None
        if quantizer.spec.scale_dtype == "e4m3":  # deployed, its least scales are subnormal
            return None
        group = self.simulation.quantizers.launches.alone(quantizer)
        grids = None if group is None else self.grids_of(group.table)
        if group is None or grids is None or not group.tensor_list.fits([weight]):
            return None
        assert isinstance(group.tensor_list, WeightList)
        return group.tensor_list.quantize([weight], grids.ranges, self.simulation.state.multipliers, dtype, None)[0]


def _sources(quantizer: WeightQuantizer, given: list[Tensor | None]) -> list[Tensor | None]:
    """The model's tensors on which a deployed weight depends. None stands for one that is not stored whole."""
    return [*(tensor for tensor in given if tensor is not None), *(ref.plain() for ref in _norm_tensors(quantizer))]


def _norm_tensors(quantizer: WeightQuantizer) -> list[TensorRef]:
    norm = quantizer.norm
    return [] if norm is None else [ref for ref in (norm.mean, norm.variance, norm.weight, norm.bias) if ref]
