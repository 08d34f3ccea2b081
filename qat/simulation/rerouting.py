"""Leads the modules of transformers and PEFT past a quantizer, where their own code would take another way."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from qat.errors import QatWarning
from qat.intercept import adapters, experts, lora, scopes
from qat.simulation.core import Simulation
from qat.simulation.head import Head
from qat.tables import some


@dataclass
class _Routes:
    methods: dict[tuple[nn.Module, str], Any] = field(default_factory=dict)  # what each attribute held
    experts: dict[scopes.Scope, Any] = field(default_factory=dict)
    heads: dict[nn.Module, Head] = field(default_factory=dict)
    told: set[str] = field(default_factory=set)


def _routes(simulation: Simulation) -> _Routes:
    return vars(simulation).setdefault("routes", _Routes())


def heads(simulation: Simulation) -> list[Head]:
    return list(_routes(simulation).heads.values())


def attach(simulation: Simulation) -> None:
    """Once the modules have their scopes. Those that are rerouted already stay so."""
    routes, config = _routes(simulation), simulation.config
    if not config.enabled:
        return
    apart = []
    for path, module in simulation.model.named_modules():
        scope = scopes.scope_of(module)
        if adapters.is_lora(module):
            name = "_old_forward" if "_old_forward" in vars(module) else "forward"  # inside Accelerate's hook
            replace(simulation, module, name, partial(lora.forward, module))
        elif adapters.is_adapter(module) and simulation.flow.numbered:
            apart += [] if path in routes.told else [path]
        elif scope and scope not in routes.experts and experts.stacks(module) and simulation.flow.numbered:
            specs = config.resolve(scope.path, "experts")
            if specs.weight and not (specs.input_activation or specs.output_activation):
                routes.experts[scope] = scope.replaced
                scope.replaced = partial(experts.forward, module, scope.replaced)
        elif module not in routes.heads and Head.is_in(module):
            routes.heads[module] = Head(simulation, module)
    for module in simulation.model.modules():
        follow(simulation, module)
    if apart:
        routes.told.update(apart)
        message = (
            f"The adapters of {some(apart, 1)} are no plain LoRA, so they are quantized apart from their base layers, "
            "and the merged model will not be the trained one. Use LoRA without variants, or merge them first."
        )
        warnings.warn(message, QatWarning, stacklevel=2)


def replace(simulation: Simulation, module: nn.Module, name: str, method: Any) -> None:
    """Give one module another method, for as long as the simulation is attached."""
    _routes(simulation).methods.setdefault((module, name), vars(module).get(name))
    vars(module)[name] = method


def follow(simulation: Simulation, wrapper: nn.Module) -> None:
    """If `wrapper` is a PEFT model, take its calls for those of the model inside."""
    inner = adapters.inner_model(wrapper)
    if inner is not None and (head := _routes(simulation).heads.get(inner)) is not None:
        head.follow(wrapper)


def detach(simulation: Simulation) -> None:
    routes = vars(simulation).pop("routes", _Routes())
    for (module, name), before in routes.methods.items():
        vars(module).pop(name)
        vars(module).update({} if before is None else {name: before})
    for scope, before in routes.experts.items():
        scope.replaced = before
    for head in routes.heads.values():
        head.remove()
