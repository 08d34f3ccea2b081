"""PEFT's modules, recognized without importing PEFT: its models, its LoRA layers, and its copies of whole layers."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_APART = "_qat_apart"


def is_a(module: nn.Module, source: str, *names: str) -> bool:
    """Whether it is of one of these classes of the Python module `source`, which nobody may have imported."""
    loaded = sys.modules.get(source)
    return loaded is not None and isinstance(module, tuple(getattr(loaded, name, ()) for name in names))


def is_peft_model(module: nn.Module) -> bool:
    return is_a(module, "peft.peft_model", "PeftModel")


def is_adapter(module: nn.Module) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_lora(module: Any) -> bool:
    """Whether it is a layer whose adapters add to its weight, and do nothing else."""
    if not is_a(module, "peft.tuners.lora.layer", "Linear", "Embedding"):
        return False
    is_plain = not (module.lora_variant or any(module.lora_bias.values()) or is_adapter(module.base_layer))
    return is_plain and _APART not in module.__dict__


def active(layer: Any) -> list[str]:
    """The adapters that a LoRA layer has to add to its base layer's weight."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def merged_weight(layer: Any) -> Tensor:
    """What merging would make of a LoRA layer's weight."""
    weight = layer.base_layer.weight
    for name in active(layer):
        weight = (weight + layer.get_delta_weight(name)).to(weight.dtype)
    return weight


def computing(module: Any) -> nn.Module:
    """The layer that stays in this module's place once adapters are merged and unloaded."""
    if is_a(module, "peft.utils.other", "ModulesToSaveWrapper") and _APART not in module.__dict__:
        names = [name for name in module.active_adapters if name in module.modules_to_save]
        return module.modules_to_save[names[0]] if names and not module.disable_adapters else module.original_module
    return module.base_layer if is_lora(module) else module


def merged_modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module, by every path that it will have once adapters are merged. A LoRA layer stands for its base layer."""
    layer = computing(model)
    yield path, model if is_lora(model) else layer
    for name, child in layer.named_modules(remove_duplicate=False):
        if name and "." not in name:
            yield from merged_modules(child, f"{path}.{name}" if path else name)


def merged_path(path: str) -> str:
    """The path that the layer at `path`, inside one of PEFT's, has among the scopes."""
    return re.sub(r"\.(base_layer|modules_to_save\.[^.]+)$", "", path)


def keep_apart(model: nn.Module) -> None:
    """For a plan of format 1, in which a base layer and each adapter are layers of their own."""
    for module in model.modules():
        if is_peft_model(module) or is_adapter(module) or computing(module) is not module:
            module.__dict__[_APART] = True


def inner_model(module: Any) -> nn.Module | None:
    """The model that a PEFT model holds, and that `merge_and_unload` will return."""
    return module.get_base_model() if is_peft_model(module) and _APART not in module.__dict__ else None
