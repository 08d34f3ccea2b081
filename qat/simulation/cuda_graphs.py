"""Replays the training passes of a prepared model as CUDA graphs, so that they cost the host almost nothing.

The unit is one outermost call of a module: a graph for its forward pass and one for its backward pass, behind one
autograd node. The loss, the optimizer and `qat.step` run as they always do, and so do eval mode and any call whose
shapes or phase are new. Those calls are the warm-up too, so no step is ever run twice.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import backend_name
from qat.errors import QatError, QatWarning
from qat.intercept.scopes import Scope
from qat.simulation.attachment import REPLAY
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.fast import FastTraining

__all__ = ["disable", "enable"]

_WARM_UP = 2  # eager calls of one kind before it is captured
_MEMORY = 16  # calls after which a kind that has not come back is forgotten
_PATIENCE = 64  # eager calls in a row that earn a warning
_MARGIN = 1.25  # of memory, for what the allocator cannot reuse
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


def enable(model: nn.Module, *, optional: bool = False) -> None:
    """Replay the model's training passes from now on. It may be prepared before or after.

    With `optional`, a module that cannot be captured, or whose graphs might not fit, runs eagerly after a warning.
    """
    model = unwrapped(model)
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) != 1 or not min(devices).startswith("cuda"):
        raise QatError(
            f"Capture replays CUDA graphs, and needs the model on one GPU, but it is on: {', '.join(sorted(devices))}. "
            "Move it, or turn capture off."
        )
    model.__dict__.setdefault(REPLAY, _Replay(optional)).optional = optional


def disable(model: nn.Module) -> None:
    """Run eagerly again, and free the graphs' memory."""
    unwrapped(model).__dict__.pop(REPLAY, None)


class _Watch:
    """What a graph takes for granted about a model, in a form that is quick to read."""

    def __init__(self, simulation: Simulation, module: nn.Module) -> None:
        self.simulation = simulation
        self.modules = list(simulation.model.modules())
        self.parameters = [torch_private.own_parameters(part) for part in self.modules]
        self.buffers = [torch_private.own_buffers(part) for part in self.modules]
        self.settings = []  # `training`, a dropout rate, a momentum
        for part in module.modules():
            names = [name for name, value in vars(part).items() if isinstance(value, (int, float))]
            self.settings.append((itemgetter(*names), vars(part)))

    def read(self) -> Hashable:
        simulation = self.simulation
        return (
            tuple([(p.data_ptr(), p.requires_grad) for own in self.parameters for p in own.values() if p is not None]),
            tuple([buffer.data_ptr() for own in self.buffers for buffer in own.values() if buffer is not None]),
            tuple([get(attributes) for get, attributes in self.settings]),
            tuple([quantizer.ready for quantizer in simulation.quantizers]),
            (simulation.frozen, simulation.trains_in_float, simulation.disabled_names, backend_name("cuda")),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )

    @contextmanager
    def aliases(self) -> Iterator[dict[Tensor, Tensor]]:
        """Swap each parameter for a new leaf over its memory.

        A leaf's autograd node belongs to the stream that first used it, and a capture may not wait for another stream.
        """
        places = [(own, name, p) for own in self.parameters for name, p in own.items() if p is not None]
        aliases: dict[Tensor, Tensor] = {p: nn.Parameter(p.detach(), p.requires_grad) for _, _, p in places}
        try:
            for own, name, parameter in places:
                own[name] = aliases[parameter]
            for table in self.simulation.quantizers.tables:
                table.make_views()
            yield aliases
        finally:
            for own, name, parameter in places:
                own[name] = parameter
            for table in self.simulation.quantizers.tables:
                table.make_views()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    # Only this thread is held to a capture's rules: a data loader goes on pinning memory on another.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        try:
            # Raise before a wait reaches the driver: a capture that it aborts leaves the random generator unusable.
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class _Graphs:
    """The forward and backward pass of one kind of call, with the tensors that they read and write."""

    def __init__(self, run: Callable[[list[Tensor]], Any], inputs: list[Tensor], watch: _Watch) -> None:
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.awaited: Callable[[], object] = lambda: None  # the node whose backward pass is still to come
        autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
        with watch.aliases() as aliases:
            with _capturing(self.forward), autocast:
                leaves, self.structure = torch_private.tree_flatten(run(self.inputs))
            outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            self.differentiable = [y.requires_grad for y in outputs]
            roots = [y for y in outputs if y.requires_grad]
            self.output_grads = [torch.empty_like(y) for y in roots]
            if roots:
                with _capturing(self.backward, self.forward.pool()), torch.autocast("cuda", enabled=False):
                    torch.autograd.backward(roots, self.output_grads)
        self.leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.outputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.parameters = [parameter for parameter, alias in aliases.items() if alias.grad is not None]
        self.grads = [leaf.grad for leaf in (*self.inputs, *(aliases[parameter] for parameter in self.parameters))]
        self.anchor = torch.empty(
            0, requires_grad=True
        )  # learned ranges need a backward pass even if nothing else does

    def __call__(self, inputs: list[Tensor]) -> Any:
        outputs = _Replayed.apply(self, self.anchor, *inputs, *self.parameters)
        return torch_private.tree_unflatten(_refilled(self.leaves, outputs), self.structure)


def _refilled(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _copies(tensors: Sequence[Tensor | None]) -> list[Any]:
    """What a graph has written, where its next replay cannot overwrite it."""
    sources = [tensor for tensor in tensors if tensor is not None]
    copies = [torch.empty_like(tensor) for tensor in sources]
    if copies:
        torch_private.copy_all(copies, sources)
    return _refilled(tensors, copies)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        for static, given in zip(graphs.inputs, tensors, strict=False):
            static.copy_(given)
        graphs.forward.replay()
        outputs = _copies(graphs.outputs)
        ctx.graphs = graphs
        ctx.mark_non_differentiable(
            *[y for y, wanted in zip(outputs, graphs.differentiable, strict=True) if not wanted]
        )
        ctx.set_materialize_grads(False)
        graphs.awaited = weakref.ref(ctx)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        if torch.is_grad_enabled() or graphs.awaited() is not ctx:
            raise QatError(
                "A captured pass can be differentiated only once, so retain_graph=True and create_graph=True do not "
                "work with it. Turn capture off."
            )
        wanted = [grad for grad, differentiable in zip(grads, graphs.differentiable, strict=True) if differentiable]
        for static, grad in zip(graphs.output_grads, wanted, strict=True):
            if grad is None:
                static.zero_()
            else:
                static.copy_(grad)
        graphs.backward.replay()
        graphs.awaited = lambda: None
        return None, None, *_copies(graphs.grads)


@dataclass
class _Kind:
    """Calls with the same shapes, in the same phase."""

    first: int
    last: int
    calls: int = 0
    graphs: _Graphs | None = None
    launched: object = None  # the graphs read these groups' tables


class _Module:
    """The captures of one outermost module."""

    def __init__(self, simulation: Simulation, scope: Scope) -> None:
        self.name = f"The module {scope.path!r}" if scope.path else "The model"
        self.watch = _Watch(simulation, scope.module)
        self.kinds: dict[Hashable, _Kind] = {}
        self.calls = self.last_replay = 0
        self.refused = False

    def refuse(self, reason: str) -> None:
        self.refused = True
        self.kinds.clear()
        warnings.warn(f"{self.name} runs without CUDA graphs: {reason}.", QatWarning, stacklevel=2)

    def __call__(
        self, call: FastTraining, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any], optional: bool
    ) -> Any:
        leaves, structure = torch_private.tree_flatten((args, kwargs))
        if odd := _odd_one(leaves):
            self.refuse(f"it takes {odd}")
            return _eagerly(call, scope, args, kwargs)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        shapes = [(x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, Tensor) else x for x in leaves]
        # nn.MultiheadAttention, for one, takes another path when its arguments are the same tensor.
        twins = [next(i for i, other in enumerate(inputs) if other is x) for x in inputs]
        state = self.watch.read()
        kind = self._meet((state, structure, tuple(shapes), tuple(twins)))

        def run(statics: list[Tensor]) -> Any:
            filled = _refilled(leaves, [statics[twin] for twin in twins])
            return _eagerly(call, scope, *torch_private.tree_unflatten(filled, structure))

        if kind.graphs is None and kind.calls > _WARM_UP:
            if obstacle := self._capture(kind, run, inputs, optional):
                self.refuse(obstacle)
                call.restart(scope)
                call.enter(args, kwargs)
                return _eagerly(call, scope, args, kwargs)
            kind.launched = call.launched
        if kind.graphs is not None and kind.graphs.awaited() is None:
            self.last_replay = self.calls
            return kind.graphs(inputs)

        versions = list(map(torch_private.version, inputs))
        result = _eagerly(call, scope, args, kwargs)
        outputs = torch_private.tree_leaves(result)
        if odd := _odd_one(outputs):
            self.refuse(f"it returns {odd} (for a cache, pass use_cache=False)")
        elif versions != list(map(torch_private.version, inputs)):
            self.refuse("it writes to its input")
        elif self.calls > 1 and state != self.watch.read():
            self.refuse("its forward replaces a buffer or changes an attribute")
        elif call.simulation.config.methods.distill and call.simulation.config.methods.distill_blocks:
            self.refuse("methods.distill_blocks cannot reach its blocks inside a graph")
        elif call.simulation.config.methods.distill and any(isinstance(y, Tensor) and y.ndim == 0 for y in outputs):
            self.refuse("it computes its own loss, into which methods.distill cannot reach inside a graph")
        elif self.calls - self.last_replay == _PATIENCE:
            message = f"{self.name} has not been replayed in {_PATIENCE} calls: its shapes or attributes keep changing."
            warnings.warn(message, QatWarning, stacklevel=2)
        return result

    def _meet(self, key: Hashable) -> _Kind:
        self.calls += 1
        kind = self.kinds.get(key)
        if kind is None or (kind.graphs is None and self.calls - kind.last > _MEMORY):
            recent = self.calls - _MEMORY
            self.kinds = {other: old for other, old in self.kinds.items() if old.graphs or old.last >= recent}
            kind = self.kinds[key] = _Kind(self.calls, self.calls)
        kind.last = self.calls
        kind.calls += 1
        return kind

    def _capture(self, kind: _Kind, run: Callable[[list[Tensor]], Any], inputs: list[Tensor], optional: bool) -> str:
        """Returns what stood in the way of an optional capture, if anything."""
        # Each graph keeps a pass's worth of memory. One that this kind has displaced is from an earlier phase.
        self.kinds = {key: other for key, other in self.kinds.items() if other.last >= kind.first}
        device = self.watch.simulation.quantizers.device
        if optional and not _has_room(device):
            return "the GPU may lack the memory for a graph beside the eager calls"
        try:
            with torch.cuda.device(device):
                kind.graphs = _Graphs(run, inputs, self.watch)
        except RuntimeError as error:
            if optional:
                return f"capturing it failed ({str(error).splitlines()[0]})"
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise QatError(
                f"{self.name} cannot be captured in a CUDA graph. Most often its forward reads a tensor on the host, "
                "by .item(), an `if` or a boolean index, or copies one from there. Remove that, or turn capture off."
            ) from error
        return ""


def _has_room(device: torch.device) -> bool:
    """Whether two more passes fit: the graph's, and an eager one."""
    torch.cuda.empty_cache()
    one_pass = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return 2 * _MARGIN * one_pass < torch.cuda.mem_get_info(device)[0]


def _odd_one(leaves: Sequence[Any]) -> str:
    """What a graph can neither take nor return among these, if anything."""
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if not leaf.is_cuda:
                return f"a tensor on {leaf.device}"
        elif not isinstance(leaf, _PLAIN):
            return f"a {type(leaf).__name__}"
    return ""


def _eagerly(call: FastTraining, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with call:
        return scope.forward(args, kwargs)


class _Replay:
    def __init__(self, optional: bool = False) -> None:
        self.optional = optional
        self.launches: object = None  # a simulation makes new ones when its plan, its modules or its device change
        self.modules: dict[str, _Module] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replay, (self.optional,)  # a copy of the model captures graphs of its own

    def __call__(self, call: FastTraining, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        simulation = call.simulation
        if self.launches is not simulation.quantizers.launches:
            self.launches, self.modules = simulation.quantizers.launches, {}
        if scope.path not in self.modules:
            self.modules[scope.path] = _Module(simulation, scope)
        module = self.modules[scope.path]
        is_ordinary = torch.is_grad_enabled() and call.observing and simulation.quantizers.device.type == "cuda"
        if module.refused or not is_ordinary or torch.cuda.is_current_stream_capturing():
            return _eagerly(call, scope, args, kwargs)
        return module(call, scope, args, kwargs, self.optional)
