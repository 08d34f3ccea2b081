"""Loading a checkpoint into a model whole or not at all."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from qat.checkpoint import peft_models, pretrained, state
from qat.checkpoint.files import Source, read
from qat.checkpoint.models import describe_mismatch, float_part, keep_old_adapters, load_whole, plan_prefixes, renamed
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.simulation.core import unwrapped
from qat.simulation.handles import ROUNDED

Model = TypeVar("Model", bound=nn.Module)


def load(model: Model, source: Source, *, quantized: bool = True, strict: bool = True) -> Model:
    """Give a model a checkpoint's weights, quantizers and ranges, and return it. It needs no config.

    If anything is wrong with the checkpoint, the model stays as it was. A float checkpoint gives a float model.

    Args:
        source: A Lightning checkpoint or a `state_dict`: in memory, or as a torch file, a safetensors file or a
            folder: that of a sharded checkpoint, of `save_pretrained`, or of a checkpoint of transformers' Trainer.
            PEFT's adapters go into the model's own, or else are merged into its weights.
        quantized: False takes only the float weights, and warns if calibration has rounded them.
        strict: Whether the names of the weights must all match, as in `load_state_dict`.
    """
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise QatError(f"qat.load takes a model first, not {given}: qat.load(MyModel(...), path).")
    stored = read(source)["state_dict"]
    if not quantized and any(state.has_rounded(stored, prefix) for prefix in plan_prefixes(stored)):
        warnings.warn(ROUNDED, QatWarning, stacklevel=2)
    stored = stored if quantized else float_part(stored)
    keep_old_adapters(model, stored)
    root, path = unwrapped(model), None if isinstance(source, Mapping) else Path(source).expanduser()
    if path is not None and (path / pretrained.ADAPTER).is_file():
        peft_models.load(model, path, stored)
        return model
    stored = pretrained.with_tied(renamed(stored, root), root)
    if path is not None and describe_mismatch(root, stored) and (weights := pretrained.converted(root, path)):
        stored = {**weights, **{key: value for key, value in stored.items() if state.is_ours(key)}}
    load_whole(root, stored, partial(root.load_state_dict, strict=strict))
    peft_models.follow(model)
    return model


class QuantizedCheckpointMixin(nn.Module):
    """A base class that makes `load_from_checkpoint` and `load_state_dict` rebuild the quantizers."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        load_weights = partial(super().load_state_dict, strict=strict, assign=assign)
        return load_whole(self, state_dict, load_weights) if plan_prefixes(state_dict) else load_weights(state_dict)


def stored_config(source: Source) -> QuantConfig | None:
    """The config that a checkpoint was quantized with, or None for a float checkpoint."""
    stored = read(source)["state_dict"]
    return next((state.stored_config(stored, prefix) for prefix in plan_prefixes(stored)), None)
