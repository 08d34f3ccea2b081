"""Puts a simulation on a model and takes it off, and chooses the executor of each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.intercept import callers, frozen_norms, scopes
from qat.intercept.dataflow import Dataflow
from qat.observers.base import RangeModule
from qat.simulation import rerouting
from qat.simulation.compiled import CompiledEvaluation, CompiledTraining
from qat.simulation.core import Simulation
from qat.simulation.fast import FloatTraining
from qat.simulation.shortcuts import DirectEvaluation, DirectTraining, add_those_of_transformers

REPLAY = "_qat_replay"  # where a model keeps its CUDA graphs


def attach(simulation: Simulation) -> None:
    """Give the model's modules their scopes. Call it again after swapping modules, as SyncBatchNorm does."""
    simulation.bind()
    scopes.attach(simulation.model, simulation, _begin, opaque=RangeModule)
    stand_in(simulation, frozen_norms.recorded(simulation.flow))
    tell_callers_apart(simulation, simulation.flow)
    simulation.model.__dict__["_qat"] = simulation
    rerouting.attach(simulation)
    add_those_of_transformers()
    # The ranges go wherever a quantized op last went, so that moving the network inside a task moves them too.
    paths = {simulation.flow.nodes[site.node].path for site in simulation.plan.sites if site.float_reason is None}
    for path, module in scopes.named_scopes(simulation.model):
        if module is simulation.model or path in paths:
            torch_private.follow_moves(module, partial(_move_along, simulation, module))


def detach(simulation: Simulation) -> None:
    rerouting.detach(simulation)
    scopes.detach(simulation.model)
    for module in simulation.model.modules():
        torch_private.follow_moves(module, None)
    simulation.model.__dict__.pop("_qat", None)
    for hook in simulation.hooks:
        hook.remove()


def stand_in(simulation: Simulation, norms: dict[str, frozen_norms.FrozenNorm]) -> None:
    """Have these modules, and no others, run as the BatchNorm that they spell out."""
    for scope in _scopes(simulation):
        scope.frozen_norm = norms.get(scope.path)


def tell_callers_apart(simulation: Simulation, flow: Dataflow) -> None:
    found = callers.recorded(flow)
    for scope in _scopes(simulation):
        scope.callers = found.get(scope.path)


def _scopes(simulation: Simulation) -> list[scopes.Scope]:
    found = map(scopes.scope_of, simulation.model.modules())
    return [scope for scope in found if scope is not None and scope.owner is simulation]


def _begin(scope: scopes.Scope) -> scopes.Call | None:
    simulation: Simulation = scope.owner
    model = simulation.model
    if simulation.executor is not None:
        return simulation.executor(scope)
    if not simulation.enabled or scope.is_loss:
        return None
    if simulation.trains_in_float and model.training:
        if REPLAY not in model.__dict__ or torch.compiler.is_compiling():
            return None
        in_float = FloatTraining(simulation, scope, not scopes.recomputing())
        in_float.replay = model.__dict__[REPLAY]
        return in_float
    # Lightning leaves a pretrained backbone in eval mode while it trains, and gradients tell the two apart.
    if scope.module.training or (model.training and torch.is_grad_enabled()):
        observing = not scopes.recomputing()
        if torch.compiler.is_compiling():
            return CompiledTraining(simulation, scope, observing)
        if observing:
            _watch(simulation, training=True)
        simulation.quantizers.memo.clear()
        call = DirectTraining(simulation, scope, observing)
        call.replay = model.__dict__.get(REPLAY)
        return call
    if torch.compiler.is_compiling():
        return CompiledEvaluation(simulation, scope)
    _watch(simulation, training=False)
    if simulation.quantizers.stepped:
        simulation.quantizers.log_nonfinite()
    return DirectEvaluation(simulation, scope)


def _watch(simulation: Simulation, training: bool) -> None:
    if simulation.watch.is_due(simulation.quantizers.tables, training) and not simulation.quantizers.is_capturing():
        simulation.check_ranges(training)


def _move_along(
    simulation: Simulation, module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> nn.Module:
    converted = torch_private.convert_tensors(module, convert, *args, **kwargs)
    simulation.quantizers.to(convert(simulation.state.multipliers.new_empty(0)).device)
    return converted
