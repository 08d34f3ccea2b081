"""The folders of transformers, PEFT and Accelerate: which files hold the weights, and where the quantizers go."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from qat.checkpoint import state
from qat.errors import QatError
from qat.files import atomic_path
from qat.intercept import adapters
from qat.simulation.core import Simulation

QUANTIZERS = "qat.safetensors"  # beside weights whose writer keeps only the keys that it knows
ADAPTER = "adapter_config.json"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
)


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)


def shards_of(index: Path) -> list[Path]:
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise QatError(f"{index} names the shard {missing[0]}, which is not beside it. Copy the whole folder.")
    return [index.parent / name for name in names]


def save_quantizers(simulation: Simulation, folder: str | os.PathLike[str]) -> None:
    tensors = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.entries(simulation).items()}
    with atomic_path(Path(folder, QUANTIZERS)) as scratch:
        save_file(tensors, scratch)


def with_tied(stored: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """safetensors holds a tied weight under only one of its names."""
    named = list(model.named_parameters(remove_duplicate=False))
    found = {id(parameter): stored[name] for name, parameter in named if name in stored}
    added = {name: found[id(parameter)] for name, parameter in named if name not in stored and id(parameter) in found}
    return {**stored, **added} if added else stored


def converted(model: Any, path: Path) -> dict[str, Tensor] | None:
    """The weights as transformers reads them, which renames some and stacks experts. None if it cannot."""
    folder = path if path.is_dir() else path.parent
    is_pretrained = path in (folder, weights_in(folder)) and (folder / "config.json").is_file()
    if not (is_pretrained and adapters.is_a(model, "transformers.modeling_utils", "PreTrainedModel")):
        return None
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it lists the quantizers' keys as unexpected
    try:
        twin, found = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    except (OSError, RuntimeError, ValueError):
        return None
    finally:
        logging.set_verbosity(verbosity)
    return None if found["missing_keys"] or not all(map(state.is_ours, found["unexpected_keys"])) else twin.state_dict()
