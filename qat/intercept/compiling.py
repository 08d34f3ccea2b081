"""Keeps torch.compile from hiding ops, which would then run in float with no sign of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept import ops

# They have fused inference kernels, which they avoid under a mode, but not under the compiler's imitation of one.
FUSED_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_shown = 0


@torch_private.compile_time
def show_ops() -> bool:
    """Make the compiler pass every function of the op table to modes."""
    global _shown
    if _shown != len(ops.INDEX) and (dispatched := torch_private.compiler_dispatches()) is not None:
        dispatched.update(ops.INDEX)
        _shown = len(ops.INDEX)
    return True


@torch_private.compile_time
def _refuse_hidden_ops() -> bool:
    """Raise if an op of the table was traced in a scope, but did not pass through its mode."""
    for function, stack in torch_private.traced_calls():
        name = getattr(function, "__name__", "")
        known = function in ops.INDEX or getattr(Tensor, f"__{name}__", None) in ops.INDEX
        inside = stack.rpartition("result = scope.forward(")[2]
        if known and inside != stack and "__torch_function__" not in inside and "call.run(" not in inside:
            raise QatError(f"torch.compile hides {name}() from qat, so it would run in float. Write torch.{name}().")
    return True


def require_all_seen() -> None:
    if torch.compiler.is_dynamo_compiling():
        _refuse_hidden_ops()


def without_fused_path(module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run one of `FUSED_MODULES` with one of the conditions of its fused kernel unmet."""
    if isinstance(module, nn.MultiheadAttention):  # it wants query and key to be one object
        if args:
            return forward((args[0].view_as(args[0]), *args[1:]), kwargs)
        return forward(args, {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])})
    switch = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
    before = getattr(module, switch)
    try:
        setattr(module, switch, False)
        return forward(args, kwargs)
    finally:
        setattr(module, switch, before)
