"""Activations on fused kernels, in training and in eval mode. The reference does whatever no kernel can."""

from __future__ import annotations

from collections.abc import Callable, Container
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat import torch_private
from qat.backends import fused
from qat.backends.operands import RELU, RELU6, Clip, Ranges, TensorScale
from qat.intercept import ops
from qat.quantizers.ranges import Quantizer, RangeTable
from qat.simulation.executor import Executor, Training
from qat.simulation.resting import Kind
from qat.simulation.sites import Site

# Autocast casts the weights of these, and they never write to them.
LAYERS = frozenset({"conv", "conv_transpose", "linear", "matmul"})
_CLIPS: dict[str, Clip] = {"relu": RELU, "relu6": RELU6}


class _Grids(NamedTuple):
    """A table as this call uses it."""

    ranges: Ranges
    learner: Tensor | None
    observed: bool
    extrema_only: bool
    device: torch.device


class _Input(NamedTuple):
    source: Tensor
    # The quantizer, the source's version, the cast, and whether the result needs a graph.
    circumstances: tuple[Quantizer, int, torch.dtype, bool]
    quantized: Tensor


def layer_dtype(tensor: Tensor) -> torch.dtype:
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


class FusedActivations(Executor):
    """Comes before the reference executor among a class's bases."""

    skips_idle = True
    observing = moving = learning = False
    passive: Container[tuple[str, str]] = ()  # the modules and ops at which there is nothing to do
    last_input: _Input | None = None
    grids: dict[RangeTable, _Grids | None]
    kind: Kind | None = None

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().enter(args, kwargs)
        config, scope = self.simulation.config, self.scope
        if scope is not None and self.replay is None and not (config.strict or config.methods.distill):
            self.kind, self.rests = self.simulation.rest.meet(scope.path, isinstance(self, Training), args, kwargs)
            self.wakes_in = self.simulation.rest.wakes_in

    def may_write(self, tensor: Tensor) -> None:
        self.last_input = None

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
        if not (site.inputs or site.weights or site.folded_into):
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
        kernels = fused.kernels_for(x) if site.plan.kind in LAYERS and not quantizer.spec.learned else None
        if kernels is None:
            return super().operand(site, quantizer, x)
        dtype, last = layer_dtype(x), self.last_input
        circumstances = quantizer, torch_private.version(x), dtype, torch.is_grad_enabled() and x.requires_grad
        # A recomputation may get two tensors where its first run had one. An inference tensor counts no versions.
        shared = not (torch_private.saving_is_hooked() or x.is_inference())
        if shared and last is not None and last.source is x and last.circumstances == circumstances:
            return last.quantized
        if quantizer.table is None:
            result = self._dynamic(kernels, quantizer, x, dtype, shared)
        else:
            result = self.fused_activation(quantizer, x, None, False, shared, dtype)
        if shared and result is not None:
            self.last_input = _Input(x, circumstances, result)
        return super().activation(quantizer, x) if result is None else result

    def grids_of(self, table: RangeTable) -> _Grids | None:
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
        is_supported &= learner is not None or not table.is_averaged  # whose offsets are rounded as they are read
        return self.grids.setdefault(table, grids if is_supported else None)

    def fused_activation(
        self,
        quantizer: Quantizer,
        x: Tensor,
        clip: Clip,
        in_place: bool,
        shared: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        """Clip, observe and quantize in one pass; None if no kernel can, and then nothing was done."""
        kernels = fused.kernels_for(x)
        if kernels is None or quantizer.table is None or not quantizer.ready or not x.numel():
            return None
        grids = self.grids_of(quantizer.table)
        if grids is None or x.device != grids.device or quantizer.name in self.disabled:
            return None
        observe = self.observing and grids.observed
        if grids.observed and not grids.extrema_only:
            if clip is not None:  # also in a recomputation, which must save what the first run saved
                return None
            if observe:
                quantizer.observe(x)
            observe = False
        if quantizer.spec.is_two_level:  # which only a layer's input is
            width = fused.token_width((quantizer.spec.group_size or 1,), x, quantizer.spec)
            stored = TensorScale(grids.ranges, quantizer.start, observe)
            return None if width is None else fused.dynamic(kernels, x, quantizer.spec, width, dtype, shared, stored)
        return fused.activation(
            kernels, x, grids.ranges, quantizer.start, clip, observe, in_place, grids.learner, shared, dtype
        )

    def _dynamic(
        self, kernels: ModuleType, quantizer: Quantizer, x: Tensor, dtype: torch.dtype, shared: bool
    ) -> Tensor | None:
        width = fused.token_width(quantizer.block_for(x), x, quantizer.spec) if x.numel() else None
        return None if width is None else fused.dynamic(kernels, x, quantizer.spec, width, dtype, shared)
