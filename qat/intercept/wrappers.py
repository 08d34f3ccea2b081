"""The modules that other libraries put around a whole model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from qat import torch_private
from qat.intercept import adapters


def peeled(model: nn.Module) -> Iterator[nn.Module]:
    """The model, then whatever it wraps, down to the user's own."""
    inner: nn.Module | None = model
    while inner is not None:
        yield inner
        inner = _inside(inner)


def _inside(model: Any) -> nn.Module | None:
    if "_qat" in model.__dict__:
        return None
    is_fabric = any(
        adapters.is_a(model, f"{package}.wrappers", "_FabricModule")
        for package in ("lightning.fabric", "lightning_fabric")
    )
    if is_fabric or isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module
    children = dict(model.named_children())
    inner = next((children[name] for name in torch_private.WRAPPED_ATTRIBUTES if name in children), None)
    return adapters.inner_model(model) if inner is None else inner
