"""Whom a model learns from: its own float weights from before any were rounded, or a module of the user's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.config import QuantConfig
from qat.errors import ConfigError, QatError, QatWarning
from qat.intercept.ops import Args, Kwargs
from qat.intercept.scopes import Scope, module_path
from qat.methods.rounding import has_rounded
from qat.simulation.core import Method, Simulation, simulation_of, unwrapped
from qat.simulation.injection import executing
from qat.simulation.inputs import require_simulation

_MARK = "is_the_users"  # the buffer that a checkpoint holds in place of the weights

# By student, since a schedule may prepare that again.
teachers: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


def set_teacher(model: nn.Module, teacher: nn.Module) -> None:
    """Distil a prepared model from `teacher`, and not from its own float weights. Checkpoints do not hold the teacher.

    Args:
        teacher: Takes the model's arguments, and returns tensors of the same shapes. It runs in eval mode, and is moved
            to the model's device. Its blocks are not matched.
    """
    simulation = require_simulation(model)
    check_teacher(teacher, simulation.config)
    appoint(simulation.model, teacher)


def check_teacher(teacher: Any, config: QuantConfig) -> None:
    if not isinstance(teacher, nn.Module):
        raise QatError(f"The teacher must be an nn.Module, not {type(teacher).__name__}.")
    if config.enabled and not config.methods.distill:
        raise ConfigError("A teacher has no effect while methods.distill is 0. Set methods.distill=1.")


def appoint(model: nn.Module, teacher: nn.Module | None) -> None:
    """Without a teacher, a prepared model keeps the one that it has, and a float model starts afresh."""
    if teacher is None:
        if simulation_of(model) is None:
            teachers.pop(model, None)
        return
    if unwrapped(teacher) is model:
        raise QatError("The teacher is the model itself. Leave it out, to distil from the model's float weights.")
    teachers[model] = teacher
    if (method := teacher_of(simulation_of(model))) is not None:
        method.drop_weights()


def teacher_of(simulation: Simulation | None) -> Teacher | None:
    return next((each for each in simulation.methods if isinstance(each, Teacher)), None) if simulation else None


class Teacher(Method):
    """Its buffers are copies of the model's parameters and running statistics, sharded as those are."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.buffer_of: dict[str, str] = {}  # by each name that a tensor has in the model
        self.stands_for: str | None = None  # the module that the user's teacher has answered for
        self._is_sharded = False
        self._copy_weights(simulation)
        self._may_be_rounded = True  # until calibration or a checkpoint says what the weights are

    @property
    def has_weights(self) -> bool:
        return not hasattr(self, _MARK)

    @torch.no_grad()
    def _copy_weights(self, simulation: Simulation) -> None:
        if simulation.model in teachers or not self.has_weights:
            return self.drop_weights()
        self.buffer_of, self._is_sharded = {}, False
        torch_private.own_buffers(self).clear()
        named: dict[int, str] = {}
        for name, tensor in _learned(simulation.model):
            if id(tensor) not in named:
                named[id(tensor)] = f"teacher_{len(named)}"
                self.register_buffer(named[id(tensor)], tensor.detach().clone())
            self.buffer_of[name] = named[id(tensor)]

    def drop_weights(self) -> None:
        self.buffer_of, self.stands_for = {}, None
        torch_private.own_buffers(self).clear()
        self.register_buffer(_MARK, torch.tensor(True))

    def before_ranges(self, simulation: Simulation, run: Callable[[], Any]) -> None:
        """The transforms have acted by now, so the blocks' outputs have the student's basis. Rounding comes later."""
        self._copy_weights(simulation)
        self._may_be_rounded = False

    def after_step(self, simulation: Simulation) -> None:
        """Follow a model that was sharded after its calibration."""
        if not self._is_sharded and torch_private.has_sharded_parts(simulation.model):
            self._is_sharded = True
            for name, tensor in _learned(simulation.model):
                if (buffer := self.buffer_of.get(name)) is not None:
                    setattr(self, buffer, _laid_out_as(tensor, self.get_buffer(buffer)))

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **kwargs: Any) -> None:
        stored = state_dict
        self._may_be_rounded &= not any(key.startswith(prefix) for key in stored)
        if prefix + _MARK in stored or not self.has_weights:
            self.drop_weights()
            stored = {prefix + _MARK: self.get_buffer(_MARK)}
        for name, buffer in self.named_buffers():
            if prefix + name in stored:
                stored[prefix + name] = _laid_out_as(buffer, stored[prefix + name])
        super()._load_from_state_dict(stored, prefix, *args, **kwargs)

    @contextmanager
    def gathered(self, keep: bool) -> Iterator[None]:
        """All ranks enter. Where `keep`, the buffers are whole and on the CPU meanwhile."""
        with ExitStack() as stack:
            for name, buffer in list(self.named_buffers()):
                gathered = whole(buffer)
                if keep and gathered is not buffer:
                    stack.callback(setattr, self, name, buffer)
                    setattr(self, name, gathered.cpu())
            yield

    def answer(self, scope: Scope, args: Args, kwargs: Kwargs, caller: nn.Module | None = None) -> Any:
        """What the teacher returns for a call of the scope's module, in float and in eval mode.

        Args:
            caller: The module, or a wrapper of it, if its own hooks are to run. Inside a call they have run already.
        """
        simulation: Simulation = scope.owner
        args, kwargs = tuple(map(_own_copy, args)), {name: _own_copy(value) for name, value in kwargs.items()}
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(executing(simulation, lambda _: None))
            if not self.has_weights:
                module = self._users(scope)
                stack.enter_context(_in_eval(module))
                return module(*args, **kwargs)
            if self._may_be_rounded and has_rounded(simulation):
                self._may_be_rounded = False
                message = (
                    "methods.distill was turned on after calibration had rounded the weights, so the teacher has the "
                    "rounded ones. Turn it on before calibrating, or give the float model as the teacher."
                )
                warnings.warn(message, QatWarning, stacklevel=2)
            module = scope.module if caller is None else caller
            stack.enter_context(_in_eval(module))
            self._lend_weights(stack, simulation.model, module, is_called=caller is not None)
            return scope.forward(args, kwargs) if caller is None else caller(*args, **kwargs)

    def weights_of(self, model: nn.Module, layer: nn.Module) -> dict[str, Any]:
        """The teacher's parameters for one layer, whole."""
        with ExitStack() as undo:
            self._swap(_paths(model), undo, layer)
            return dict(torch_private.own_parameters(layer))

    def _users(self, scope: Scope) -> nn.Module:
        model = scope.owner.model
        if (teacher := teachers.get(model)) is None:
            raise QatError(
                "This model was distilled from a teacher of yours, which checkpoints and copies do not hold. Give it "
                "again: qat.methods.set_teacher(model, teacher), or teacher= for the callback."
            )
        first = next(teacher.parameters(), None)
        device = scope.owner.quantizers.device
        if first is not None and first.device != device and not torch_private.has_sharded_parts(teacher):
            with torch.inference_mode(False):
                teacher.to(device)
        if type(unwrapped(teacher)) is type(model) and scope.path:
            return unwrapped(teacher).get_submodule(scope.path)
        if self.stands_for not in (None, scope.path):
            raise QatError(
                f"Training calls both {self.stands_for or 'the model'} and {scope.path or 'the model'}, and the "
                f"teacher can answer for only one. Give a {type(model).__name__} as the teacher."
            )
        self.stands_for = scope.path
        return teacher

    def _lend_weights(self, stack: ExitStack, model: nn.Module, top: nn.Module, is_called: bool) -> None:
        """FSDP puts a unit's weights in place as it is called, so the teacher's go in after that, a unit at a time."""
        paths = _paths(model)
        if not (is_called and is_unit(top)):
            self._swap(paths, stack, top)
        for unit in top.modules():
            if is_unit(unit) and (is_called or unit is not top):
                own = stack.enter_context(ExitStack())
                stack.enter_context(unit.register_forward_pre_hook(partial(self._swap, paths, own)))
                stack.enter_context(unit.register_forward_hook(lambda *_, own=own: own.close(), prepend=True))

    def _swap(self, paths: dict[nn.Module, str], undo: ExitStack, module: nn.Module, *_: Any) -> None:
        path = paths.get(module)
        for table in (torch_private.own_parameters(module), torch_private.own_buffers(module)):
            for name, tensor in list(table.items()):
                buffer = None if path is None else self.buffer_of.get(module_path(f"{path}.{name}".lstrip(".")))
                if buffer is not None and tensor is not None:
                    undo.callback(table.__setitem__, name, tensor)
                    table[name] = whole(self.get_buffer(buffer).to(tensor.device, tensor.dtype))
        for child in module.children():
            if not is_unit(child):
                self._swap(paths, undo, child)


def is_unit(module: nn.Module) -> bool:
    """Whether FSDP gathers this module's weights when it is called."""
    return hasattr(module, "reshard")


def _paths(model: nn.Module) -> dict[nn.Module, str]:
    return {module: path for path, module in model.named_modules()}


def _learned(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Parameters and running statistics. Other buffers are tables and caches, which the teacher shares."""
    for unit in filter(is_unit, model.modules()):
        unit.reshard()  # type: ignore[operator]  # gathered weights may have a lower precision
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return [
        (module_path(name), tensor)
        for name, tensor in named
        if isinstance(tensor, nn.Parameter) or name.rpartition(".")[2] in ("running_mean", "running_var")
    ]


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if torch_private.is_sharded(tensor) else tensor


def _laid_out_as(like: Any, tensor: Tensor) -> Tensor:
    if not torch_private.is_sharded(like):
        return whole(tensor)
    if torch_private.is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value  # a forward may change its input in place


@contextmanager
def _in_eval(top: nn.Module) -> Iterator[None]:
    training = [module for module in top.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
