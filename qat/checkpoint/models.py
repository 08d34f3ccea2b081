"""Putting a `state_dict` into a model, after checking that it will fit."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.checkpoint import state
from qat.errors import QatError
from qat.intercept import adapters
from qat.intercept.scopes import module_path
from qat.simulation.attachment import detach
from qat.simulation.core import Simulation, simulation_of, unwrapped

StateDict = Mapping[str, Any]

_IN_PEFT = "base_model.model."


def plan_prefixes(stored: StateDict) -> list[str]:
    """One for each prepared module: "" for the model itself, "student." for a submodule."""
    plans = [key for key in stored if state.is_ours(key) and key.endswith(state.PLAN_KEY)]
    return [key.removesuffix(state.PLAN_KEY) for key in plans]


def float_part(stored: StateDict) -> StateDict:
    weights = OrderedDict((key, value) for key, value in stored.items() if not state.is_ours(key))
    vars(weights).update(getattr(stored, "__dict__", {}))  # the modules' versions, which load_state_dict reads
    return weights


def renamed(stored: StateDict, model: nn.Module) -> StateDict:
    """Under the model's names, where the checkpoint's differ by the wrappers of DDP, `torch.compile` or PEFT."""
    own = {module_path(key): key for key in model.state_dict()}
    wrapped = all(module_path(key).startswith("module.") for key in stored) and not hasattr(model, "module")
    paths = {key: module_path(key).removeprefix("module." if wrapped else "") for key in stored}
    if not any(name.startswith(_IN_PEFT) for name in own) and any(path.startswith(_IN_PEFT) for path in paths.values()):
        paths = {key: path.removeprefix(_IN_PEFT) for key, path in paths.items()}
    names = {key: own.get(path, path) for key, path in paths.items()}
    if all(key == name for key, name in names.items()):
        return stored
    return {name: stored[key] for key, name in names.items()}


def describe_mismatch(model: nn.Module, stored: StateDict) -> str:
    """How the checkpoint's weights differ from the model's in name or shape; empty if they do not."""

    def shapes(tensors: StateDict) -> dict[str, tuple[int, ...] | None]:
        return {
            module_path(key): tuple(value.shape) if torch.is_tensor(value) and not nn.parameter.is_lazy(value) else None
            for key, value in tensors.items()
            if not state.is_ours(key)
        }

    own, theirs = shapes(model.state_dict()), shapes(stored)
    groups = [
        [f"it lacks {key}" for key in own if key not in theirs],
        [f"the model has no {key}" for key in theirs if key not in own],
        [
            f"its {key} has the shape {theirs[key]}, not {own[key]}"
            for key in own
            if theirs.get(key, own[key]) != own[key]
        ],
    ]
    return "; ".join(group[0] + (f" (and {len(group) - 1} more)" if group[1:] else "") for group in groups if group)


def check_ties(model: nn.Module, stored: StateDict) -> None:
    """Of two values for one parameter, `load_state_dict` would keep the last and drop the other."""
    firsts: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        value: Any = stored.get(name)
        if type(value) not in (Tensor, nn.Parameter) or value.is_meta or firsts.setdefault(parameter, name) == name:
            continue
        first = stored[firsts[parameter]]
        if first.shape == value.shape and not torch.equal(first.nan_to_num(), value.to(first).nan_to_num()):
            raise QatError(
                f"This model ties {name} to {firsts[parameter]}, but the checkpoint has different values for them. "
                "Untie them, as they were in the model that was saved."
            )


def keep_old_adapters(model: nn.Module, stored: StateDict) -> None:
    """A plan of format 1 knows PEFT's modules one by one, under their own names."""
    has_peft = any(adapters.is_adapter(module) for module in model.modules())
    if has_peft and any(not state.is_numbered(stored, prefix) for prefix in plan_prefixes(stored)):
        adapters.keep_apart(model)


def build_simulations(model: nn.Module, stored: StateDict) -> list[Simulation]:
    """Built and checked, but not attached."""
    prefixes = plan_prefixes(stored)
    if not prefixes and any(map(state.is_ours, stored)):
        raise QatError(f"The checkpoint has ranges but no plan: its key {state.PLAN_KEY} has been dropped.")
    keep_old_adapters(model, stored)
    modules = {module_path(name): unwrapped(module) for name, module in model.named_modules()}
    simulations = []
    for prefix in prefixes:
        path = module_path(prefix.removesuffix("."))
        if path not in modules:
            raise QatError(f"The checkpoint is from another model: this one has no submodule {path!r}.")
        simulations.append(state.build(modules[path], stored, prefix))
    return simulations


def replace_simulations(model: nn.Module, simulations: list[Simulation]) -> None:
    for module in model.modules():
        if (old := simulation_of(module)) is not None:
            detach(old)
    for simulation in simulations:
        state.install(simulation)
        simulation.follow()
        simulation.watch.after_loading()


def load_whole(model: nn.Module, stored: StateDict, load_weights: Callable[[StateDict], Any]) -> Any:
    """Make `model` what `stored` describes, with `load_weights` doing the float part. Returns what that returns."""
    weights = float_part(stored)
    check_ties(model, weights)
    mismatch = describe_mismatch(model, weights)
    if not mismatch:
        simulations = build_simulations(model, stored)
        result = load_weights(weights)
    else:
        # Loading may still succeed (strict=False, hooks that rename keys, lazy layers), but it can fail half-way.
        own = [value for value in float_part(model.state_dict()).values() if isinstance(value, Tensor)]
        backup = [(value, value.to("cpu", copy=True)) for value in own if not nn.parameter.is_lazy(value)]
        try:
            result = load_weights(weights)
            simulations = build_simulations(model, stored)
        except RuntimeError as error:
            for value, before in backup:
                value.copy_(before)
            if isinstance(error, QatError):
                raise
            raise QatError(
                f"The checkpoint is from another model than this {type(model).__name__}: {mismatch}."
            ) from error
    replace_simulations(model, simulations)
    return result
