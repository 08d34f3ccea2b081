"""A mixture's experts as one op.

transformers stacks their weights, and slices the stacks in another way for each device, batch size and kernel. Only
before that is each stack one weight, with ranges that belong to an expert.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qat import torch_private
from qat.intercept import layouts, ops
from qat.intercept.scopes import as_one_op

_OPS = {
    is_transposed: ops.Op("experts", (), ("weight",), layouts.experts if is_transposed else layouts.stacked_rows)
    for is_transposed in (False, True)
}


def stacks(module: nn.Module) -> list[str]:
    """The names of the stacked weights, if the module has the interface of transformers' experts."""
    if not {"is_transposed", "has_gate"} <= vars(module).keys():
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]


def routers(model: nn.Module) -> set[nn.Module]:
    """The layers beside experts that give one score for each of them, or one for a shared expert."""
    found = set()
    for block in model.modules():
        counts = {len(getattr(child, name)) for child in block.children() for name in stacks(child)}
        for module in block.modules() if counts else ():
            weight = torch_private.own_tensor(module, "weight")
            is_beside = module in block.children() or any(module in c.children() for c in _named(block, "router"))
            if weight is not None and weight.ndim == 2 and len(weight) in (1, *counts) and is_beside:
                found.add(module)
    return found


def _named(block: nn.Module, part: str) -> list[nn.Module]:
    return [child for name, child in block.named_children() if part in name]


@contextmanager
def holding(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside, the module computes with these tensors in place of its parameters."""
    parameters = torch_private.own_parameters(module)
    before = {name: parameters[name] for name in tensors}
    parameters.update(tensors)
    try:
        yield
    finally:
        parameters.update(before)


def forward(module: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Run the experts on the weights that the mode gives back. `own` is a forward that replaced their class's."""
    names = stacks(module)

    def run(*weights: Tensor) -> Any:
        with holding(module, dict(zip(names, weights, strict=True))):
            return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)

    return as_one_op(run, _OPS[module.is_transposed])(*(getattr(module, name) for name in names))
