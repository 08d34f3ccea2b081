"""PEFT saves and loads adapters alone. Here the quantizers go along, in a file of their own beside them."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from qat.checkpoint import pretrained
from qat.checkpoint.files import read
from qat.checkpoint.models import StateDict, build_simulations, replace_simulations
from qat.checkpoint.state import is_ours
from qat.errors import QatError
from qat.intercept import adapters, wrappers
from qat.simulation import rerouting
from qat.simulation.core import simulation_of, unwrapped


def _wrapper(model: nn.Module) -> Any:
    return next((module for module in wrappers.peeled(model) if adapters.inner_model(module) is not None), None)


def follow(model: nn.Module) -> None:
    """If a PEFT model is around the prepared one, let it save and load the quantizers until those are removed."""
    wrapper, simulation = _wrapper(model), simulation_of(model)
    if wrapper is not None and simulation is not None:
        rerouting.follow(simulation, wrapper)
        rerouting.replace(simulation, wrapper, "save_pretrained", partial(_save_pretrained, wrapper))
        rerouting.replace(simulation, wrapper, "load_adapter", partial(_load_adapter, wrapper))


def _save_pretrained(wrapper: Any, /, save_directory: str, *args: Any, **kwargs: Any) -> None:
    type(wrapper).save_pretrained(wrapper, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True) and (simulation := simulation_of(wrapper)) is not None:
        pretrained.save_quantizers(simulation, save_directory)


def _load_adapter(
    wrapper: Any, /, model_id: str | os.PathLike[str], adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    file = Path(model_id, pretrained.QUANTIZERS)
    # There is one set of ranges, and it belongs to the adapter in use.
    is_ours_too = file.is_file() and adapter_name in wrapper.active_adapters
    simulations = build_simulations(unwrapped(wrapper), read(file)["state_dict"]) if is_ours_too else []
    result = type(wrapper).load_adapter(wrapper, model_id, adapter_name, *args, **kwargs)
    if simulations:
        replace_simulations(wrapper, simulations)
        follow(wrapper)
    return result


def load(model: nn.Module, folder: Path, stored: StateDict) -> None:
    """Load a folder of adapters and the quantizers in `stored`. A model without adapters has them merged in."""
    try:
        import peft
    except ModuleNotFoundError:
        raise QatError(f"{folder} holds PEFT's adapters. To load them: pip install peft") from None

    root, wrapper = unwrapped(model), _wrapper(model)
    simulations = build_simulations(root, {key: value for key, value in stored.items() if is_ours(key)})
    weights = {key: value for key, value in stored.items() if not is_ours(key)}
    trained = [(parameter, parameter.requires_grad) for parameter in root.parameters()]
    holder = wrapper or peft.get_peft_model(root, peft.PeftConfig.from_pretrained(str(folder)))
    try:
        own = peft.get_peft_model_state_dict(holder, adapter_name=holder.active_adapter, save_embedding_layers=False)
        if wrong := [key for key in own if key not in weights or weights[key].shape != own[key].shape]:
            raise QatError(f"The adapters in {folder} are another model's: {wrong[0]} is missing or has another shape.")
        if extra := [key for key in weights if "lora_" in key and key not in own]:
            raise QatError(f"The adapters in {folder} are another model's: this one has no {extra[0]}.")
        peft.set_peft_model_state_dict(holder, weights, adapter_name=holder.active_adapter)
    except BaseException:
        if wrapper is None:
            holder.unload()
        raise
    else:
        replace_simulations(root, [])
        if wrapper is None:
            holder.merge_and_unload()
    finally:
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)
    replace_simulations(root, simulations)
    follow(model)
