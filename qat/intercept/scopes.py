"""Makes each module's forward a scope, in which a torch function mode sees every op."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Container, Iterator
from functools import cache, partial, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat import torch_private
from qat.errors import QatError
from qat.intercept import adapters, compiling, expressions, ops, sharing
from qat.intercept.callers import Callers
from qat.intercept.frozen_norms import FrozenNorm
from qat.intercept.matching import AmbiguousLine

# Gives the mode for one outermost call of a scope's module, or None to run it in float.
Begin = Callable[["Scope"], "Call | None"]


class Scope:
    """One module of a prepared model."""

    def __init__(self, owner: Any, begin: Begin | None, path: str, module: nn.Module, is_opaque: bool) -> None:
        self.owner = owner  # the same object in all scopes of one model
        self.begin = begin
        self.path = path
        self.module = module
        self.is_opaque = is_opaque
        self.is_loss = is_loss(module)
        self.replaced: Callable[..., Any] | None = module.__dict__.get("forward")
        self.synchronized = isinstance(module, nn.SyncBatchNorm)
        self.has_fused_path = isinstance(module, compiling.FUSED_MODULES)
        self.frozen_norm: FrozenNorm | None = None
        self.callers: Callers | None = None  # if one pass calls it from several lines

    def __setstate__(self, state: dict[str, Any]) -> None:
        _rebind_recomputation()  # this process may never have prepared a model
        self.__dict__.update(state)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.has_fused_path and torch.compiler.is_dynamo_compiling():
            return compiling.without_fused_path(self.module, self._forward, args, kwargs)
        return self._forward(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        if self.synchronized and self.module.training:
            return _synchronized_batch_norm(*args, *kwargs.values(), self.module)
        return type(self.module).forward(self.module, *args, **kwargs)


class Call(TorchFunctionMode):
    """What one outermost call of a module knows: where it is, and how often it has met each op."""

    # By module type: runs such a module without the mode's dispatch, or returns None to have it run as usual.
    shortcuts: ClassVar[dict[type, Callable[..., Tensor | None]]] = {}
    # Runs the outermost module in place of `with call`, as a CUDA graph does. Never set under torch.compile.
    replay: Callable[[Call, Scope, tuple[Any, ...], dict[str, Any]], Any] | None = None
    # Told of each module that runs inside the outermost one: its scope, its parent's, and the line that calls it.
    note_call: Callable[[Scope, Scope, expressions.Caller], None] | None = None
    # A call that rests is off PyTorch's stack of modes, and so sees no ops, except in the modules at `wakes_in`.
    rests = False
    wakes_in: Container[str] = ()

    def __init__(self, owner: Any, scope: Scope | None) -> None:
        self.owner = owner
        self.scope = scope  # None while suspended
        self.counts: dict[Any, int] = {}
        self.label = ""  # tells apart the ops inside numbered module calls, and in a decomposed function

    def run(self, scope: Scope, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        """Run one op of the table."""
        raise NotImplementedError

    def run_opaque(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a quantizer or observer that the user has put in the model. The mode is suspended."""
        return scope.forward(args, kwargs)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called before the module runs."""

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Called after the module has run; returns the call's result."""
        return result

    def met_ambiguous(self, error: AmbiguousLine) -> None:
        """A mode that can extend the plan goes on."""
        raise error

    def again(self) -> Call:
        """A mode that meets the coming ops as this one is about to, for activation checkpointing."""
        twin = copy.copy(self)
        twin.counts, twin.rests = dict(self.counts), False
        return twin

    def count(self, key: Any) -> int:
        occurrence = self.counts.get(key, 0)
        self.counts[key] = occurrence + 1
        return occurrence


def current_call() -> Call | None:
    index = torch_private.mode_count()
    while index:
        index -= 1
        if isinstance(mode := torch_private.mode_at(index), Call):
            return mode
    return None if torch.compiler.is_dynamo_compiling() else _thread.resting


def _shortcut(call: Call, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if torch.compiler.is_dynamo_compiling() or (shortcut := call.shortcuts.get(type(scope.module))) is None:
        return None
    return shortcut(call, scope, args, kwargs)


def _run(scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
    outer = current_call()
    if outer is None:
        return _run_outermost(scope, args, kwargs)
    parent, label = outer.scope, outer.label
    try:
        if (scope.callers or outer.note_call) and parent is not None and outer.owner is scope.owner:
            outer.label = label + _label_of_call(outer, scope, parent)
        is_awake = not outer.rests or scope.path in outer.wakes_in
        if is_awake and (result := _shortcut(outer, scope, args, kwargs)) is not None:
            return result
        if outer.owner is not scope.owner:
            outer.scope = None
            return _run_outermost(scope, args, kwargs)
        if parent is not None and scope.is_opaque:
            outer.scope = None
            return outer.run_opaque(scope, args, kwargs)
        if parent is not None and not parent.is_loss:
            outer.scope = scope
            if scope.frozen_norm is not None and scope.frozen_norm.takes(args, kwargs):
                return scope.frozen_norm.run(scope.module, args[0])
            if outer.rests and is_awake:
                return _awake(outer, scope, args, kwargs)
        return scope.forward(args, kwargs)
    finally:
        outer.scope, outer.label = parent, label


def _resting(call: Call, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before, _thread.resting = _thread.resting, call
    try:
        return scope.forward(args, kwargs)
    finally:
        _thread.resting = before


def _awake(call: Call, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call.rests = False
    try:
        with call:
            return scope.forward(args, kwargs)
    finally:
        call.rests = True


@torch_private.only_inlined
def _label_of_call(call: Call, scope: Scope, parent: Scope) -> str:
    if torch.compiler.is_dynamo_compiling() and scope.callers is not None:
        label = scope.callers.labels.get((parent.path, expressions.traced(True, 2)))  # type: ignore[arg-type]
        if label is not None:
            return label
        torch_private.leave_graph("qat cannot see which line calls a module; run qat.calibrate on such inputs")
    here = expressions.running(2)
    if call.note_call is not None:
        call.note_call(scope, parent, here)
    try:
        return "" if scope.callers is None else scope.callers.label(parent.path, here)
    except AmbiguousLine as error:
        call.met_ambiguous(error)
        return ""


@torch_private.only_inlined
def _run_leaf(scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
    """A stateless leaf is no boundary for call sites, so each line that calls `self.relu` is a site of its own."""
    call = current_call()
    if call is None or call.owner is not scope.owner or call.scope is None or call.scope.is_loss:
        return _run(scope, *args, **kwargs)
    if not call.rests and (result := _shortcut(call, scope, args, kwargs)) is not None:
        return result
    parent = call.scope
    try:
        call.scope = scope
        return scope.forward(args, kwargs)
    finally:
        call.scope = parent


expressions.stop_at(_run.__code__)


def _is_borrowed(scope: Scope) -> bool:
    if scope.is_loss or torch.compiler.is_dynamo_compiling():
        return False
    return sharing.may_be_shared(scope.module) and sharing.is_called_by_another_model(scope.owner)


def _run_outermost(scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = None if scope.is_opaque or scope.begin is None or _is_borrowed(scope) else scope.begin(scope)
    if call is None:
        return scope.forward(args, kwargs)
    compiling.show_ops()
    call.enter(args, kwargs)
    if call.replay is not None:
        result = call.replay(call, scope, args, kwargs)
    elif call.rests:
        result = _resting(call, scope, args, kwargs)
    else:
        with call:
            result = scope.forward(args, kwargs)
    compiling.require_all_seen()
    return call.leave(scope.module, args, kwargs, result)


def as_one_op(function: Callable[..., Any], op: ops.Op) -> Callable[..., Any]:
    """Show a Python function to the mode as one op, and hide the ops inside it."""

    @wraps(function)
    def shown(*args: Any, **kwargs: Any) -> Any:
        call = current_call()
        if call is None or call.scope is None:
            return function(*args, **kwargs)
        scope = call.scope
        try:
            call.scope = None
            return call.run(scope, op, function, args, kwargs)
        finally:
            call.scope = scope

    return shown


def module_path(name: str) -> str:
    """A dotted name without the parts that PyTorch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPED_ATTRIBUTES)


def named_scopes(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    places: dict[nn.Module, str] = {}  # a layer inside PEFT's has the name that it will have once merged
    for name, module in model.named_modules():
        if (layer := adapters.computing(module)) is not module:
            places[layer] = name
        elif not any(child in torch_private.WRAPPED_ATTRIBUTES for child, _ in module.named_children()):
            yield module_path(places.get(module, name)), module


def scope_of(module: nn.Module) -> Scope | None:
    return module.__dict__.get("_qat_scope")


def scopes_in(model: nn.Module) -> list[Scope]:
    """Those of a prepared model, a part of one or a wrapper around it. None for a float model that shares a module."""
    found = [scope for module in model.modules() if (scope := scope_of(module)) is not None]
    owners = {scope.owner for scope in found if not sharing.may_be_shared(scope.module)}
    has_weights = next(model.parameters(), None) is not None
    return [scope for scope in found if scope.owner in owners or not has_weights]


def attach(model: nn.Module, owner: Any, begin: Begin, opaque: type[nn.Module]) -> None:
    """Give a scope to each module that has none. No mode sees the ops inside a module of the type `opaque`."""
    _rebind_recomputation()
    for twin in sharing.copy_shared(model, owner):
        detach(twin)
        torch_private.follow_moves(twin, None)
    for path, module in named_scopes(model):
        if scope_of(module) is None and torch_private.has_forward(module):
            scope = Scope(owner, begin, path, module, isinstance(module, opaque))
            forward = partial(_run_leaf if torch_private.is_stateless_leaf(module) else _run, scope)
            forward.__dict__.update(__wrapped__=module.forward, __name__="forward")  # keeps the signature
            module.__dict__.update(forward=forward, _qat_scope=scope, __prepare_scriptable__=_refuse_script)


def _refuse_script() -> None:
    raise QatError(
        "TorchScript cannot hold a prepared model's quantizers. Write a file with qat.export, or call qat.remove to "
        "script the float model."
    )


def detach(model: nn.Module) -> None:
    for module in model.modules():
        scope = module.__dict__.pop("_qat_scope", None)
        if scope is None:
            continue
        module.__dict__.pop("__prepare_scriptable__", None)
        if getattr(module.__dict__.get("forward"), "args", None) != (scope,):
            scope.owner, scope.begin = (
                object(),
                None,
            )  # somebody has wrapped our forward in theirs, which must keep working
        elif scope.replaced is None:
            del module.__dict__["forward"]
        else:
            module.__dict__["forward"] = scope.replaced


def is_loss(module: nn.Module) -> bool:
    names = [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("torchmetrics")]
    name = type(module).__name__
    by_name = name.endswith(("Loss", "Criterion")) and "With" not in name
    return by_name or "Metric" in names or isinstance(module, torch_private.LossModule)


def _batch_norm_module(input: Tensor, module: nn.Module) -> Tensor:
    # On GPUs, SyncBatchNorm trains through kernels of its own, and never calls F.batch_norm.
    return type(module).forward(module, input)


_synchronized_batch_norm = as_one_op(_batch_norm_module, ops.Op("batch_norm", ("input",)))


class _Thread(threading.local):
    recomputing = False
    resting: Call | None = None


_thread = _Thread()


def recomputing() -> bool:
    """Whether activation checkpointing is running a forward again. Raises if it does so behind our back."""
    if torch.compiler.is_compiling():
        return False
    if _thread.recomputing:
        return True
    if torch_private.in_backward():
        raise QatError(
            "A quantized module ran during the backward pass, but not through torch.utils.checkpoint, so its sites "
            "cannot be matched with the forward pass. Use torch.utils.checkpoint for activation checkpointing."
        )
    return False


def _rebind(function: Callable[..., Any]) -> Callable[..., Any]:
    call = current_call()
    start = None if call is None else call.again()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        before = _thread.recomputing
        _thread.recomputing = True
        try:
            if start is None:
                return function(*args, **kwargs)
            with start.again():
                return function(*args, **kwargs)
        finally:
            _thread.recomputing = before

    expressions.stop_at(recompute.__code__)
    return recompute


@cache
def _rebind_recomputation() -> None:
    torch_private.on_checkpoint(_rebind)
