"""Adding a user's own op to the table."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from qat.config import OP_KINDS
from qat.errors import QatError
from qat.intercept import ops
from qat.intercept.scopes import as_one_op

Function = TypeVar("Function", bound=Callable[..., Any])


def register_op(function: Function, *, kind: str | None = None, weight: int | None = None) -> Function:
    """Make `function` a site: its float tensor operands and its result are quantized, and nothing inside it is.

    Args:
        function: A PyTorch function, a `torch.library` op, or a Python function. Call a Python function through what
            this returns, as a decorator does.
        kind: Its name in rules and reports. By default, the function's name.
        weight: Which of its tensor operands, counted from 0, is a weight with its output channels on the first axis.
    """
    kind = kind or getattr(function, "__name__", None) or repr(function).rstrip(">)").rpartition("::")[2]
    if function in ops.INDEX:
        raise QatError(f"{function} is in the op table already, as {ops.OPS[ops.INDEX[function]].kind}.")
    is_python = inspect.isfunction(function) and not function.__module__.startswith("torch.")
    names = tuple(inspect.signature(function).parameters) if inspect.isfunction(function) else ("input", "other")
    data: tuple[ops.Role, ...] = ("data",)
    roles: tuple[ops.Role, ...] = data if weight is None else (*data * weight, "weight", "data")
    op = ops.Op(kind, names, roles)
    OP_KINDS.add(kind)
    if is_python:
        return as_one_op(function, op)  # type: ignore[return-value]
    ops.add_op(op, [function])
    return function
