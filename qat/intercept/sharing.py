"""Modules without weights that several models hold, such as an activation that is a default argument or a global."""

from __future__ import annotations

import copy
import sys
from itertools import chain
from types import FrameType
from typing import Any

from torch import nn

from qat import torch_private


def _owner(module: nn.Module) -> Any:
    return getattr(module.__dict__.get("_qat_scope"), "owner", None)


def may_be_shared(module: nn.Module) -> bool:
    return torch_private.is_stateless_leaf(module) and "_qat" not in module.__dict__


def copy_shared(model: nn.Module, owner: Any) -> list[nn.Module]:
    """Give the model its own copy of each such module that another prepared model has. Returns the copies."""
    copies: dict[nn.Module, nn.Module] = {}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and may_be_shared(module) and _owner(module) not in (None, owner):
            parent_path, _, name = path.rpartition(".")
            if _owner(parent := model.get_submodule(parent_path)) in (None, owner):
                parent.add_module(name, copies.setdefault(module, copy.copy(module)))
    return list(copies.values())


def is_called_by_another_model(owner: Any) -> bool:
    """Whether the nearest calling module that has parameters has none from the model of `owner`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        # PyTorch's own frames hold the module whose forward is running.
        if frame.f_code is torch_private.MODULE_CALL:
            holders = filter(torch_private.own_parameters, frame.f_locals["self"].modules())
            if (first := next(holders, None)) is not None:
                return all(_owner(holder) is not owner for holder in chain([first], holders))
        frame = frame.f_back
    return False
