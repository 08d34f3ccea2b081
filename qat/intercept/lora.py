"""PEFT's LoRA layer as its base layer, run on the merged weight W + BA. A quantizer then sees what will be shipped."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept import adapters
from qat.intercept.experts import holding
from qat.intercept.scopes import current_call


def forward(layer: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("adapter_names") is not None:
        raise QatError("A quantized layer has one weight, so a batch cannot mix adapters. Use set_adapter.")
    names = adapters.active(layer)
    if not names:
        return type(layer).forward(layer, x, *args, **kwargs)
    with _unseen(), torch.autocast(x.device.type, enabled=False):
        weight = adapters.merged_weight(layer)
    with holding(layer.base_layer, {"weight": weight}):
        result = layer.base_layer(x, *args)
    for name in () if _is_recorded() else names:
        dropout = layer.lora_dropout[name]
        if name in layer.lora_A and isinstance(dropout, nn.Dropout) and dropout.training:
            # Dropout acts on the adapter's input alone, so what it changes there is added in float.
            with _unseen():
                down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
                change = (F.dropout(x, dropout.p) - x).to(down.dtype)
                result = result + (change @ down.T @ up.T * layer.scaling[name]).to(result.dtype)
    return result


def _unseen() -> AbstractContextManager[Any]:
    """The adapters' own arithmetic is never quantized. Only a recording has to know where a weight comes from."""
    return nullcontext() if torch.compiler.is_compiling() or _is_recorded() else torch_private.without_modes()


def _is_recorded() -> bool:
    return not torch.compiler.is_compiling() and hasattr(current_call(), "recorder")
