"""Running a LightningModule's real step for the sake of its forward passes alone, leaving no trace."""

from __future__ import annotations

import copy
import itertools
import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_hook

from qat.errors import QatError
from qat.integrations.lightning import private
from qat.integrations.lightning.packages import is_a
from qat.intercept.scopes import is_loss
from qat.torch_private import BatchNorm

log = logging.getLogger(__name__)

# nn.Module's own tables hold hooks, parameters and children. Those are not the step's to undo.
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"_buffers"}
_MOST_FETCHES = 64  # for a step that takes `dataloader_iter` and fetches by itself


class _NeedsActivations(Exception):
    pass


def _miss(saved: None) -> Tensor:
    raise _NeedsActivations


class DryRun:
    """The `forward=` of `prepare` and `calibrate`: takes a batch as the loader yields it, and runs one step on it."""

    def __init__(self, trainer: Trainer, step: str = "training_step") -> None:
        self.trainer, self.step = trainer, step
        self.on_device: Any = None  # a batch that Lightning has already transferred
        self.indices: dict[int, int] = {}  # by the batch's id; steps that take turns go by `batch_idx`
        # Copying every weight for every batch would cost more than the step. The first step in each mode shows which
        # ones it writes itself, as it does to a moving-average teacher.
        self._written: dict[bool, list[Tensor]] = {}
        self.failures: dict[bool, Exception] = {}  # by the module's `training`
        self._needs_activations = False

    def __call__(self, batch: Any) -> Any:
        """Few steps differentiate by themselves, as for a gradient penalty. The others need save no activations."""
        if len(self.failures) == 2:  # so eval mode was not the cause
            raise self.failures[True]
        if not self._needs_activations:
            with suppress(_NeedsActivations):
                return self._run(batch)
            self._needs_activations, self._written = True, {}
        return self._run(batch)

    def _run(self, batch: Any) -> Any:
        module, index = self.trainer.lightning_module, self.indices.get(id(batch), 0)
        finished: set[nn.Module] = set()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            nullcontext() if self._needs_activations else saved_tensors_hooks(_nothing, _miss),
            torch.compiler.set_stance("force_eager"),
            self._weights_kept(module),
            _attributes_kept(module),
            _muted(self.trainer),
            register_module_forward_hook(lambda part, *_: finished.add(part)),
        ):
            # Steps and transfer hooks often change their batch: `labels = batch.pop("labels")`.
            batch = _copy(batch) if batch is self.on_device else private.to_device(self.trainer, _copy(batch))
            step = getattr(module, self.step)
            with self.trainer.precision_plugin.train_step_context():
                try:
                    return step(*_arguments(step, batch, index))
                except Exception as error:
                    is_hooked = not self._needs_activations
                    if is_hooked and (isinstance(error, _NeedsActivations) or "saved tensor hooks" in str(error)):
                        raise _NeedsActivations from error  # the second is torch.func's
                    self.failures[module.training] = error
                    is_fitting = self.trainer.state.fn == TrainerFn.FITTING
                    if module.training or not is_fitting or not _only_lacks_a_loss(error, finished):
                        raise
                    log.debug("In eval mode, training_step fails after the model has run: %r", error)
                    return None

    @contextmanager
    def _weights_kept(self, module: nn.Module) -> Iterator[None]:
        sharded = [part for part in module.modules() if hasattr(part, "reshard")]
        weights: list[Tensor] = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        flags = [(weight, weight.requires_grad, weight.grad) for weight in weights]
        watched = [] if sharded else self._written.get(module.training, weights)
        values = [(weight, weight.detach().to("cpu", copy=True)) for weight in watched]
        for weight in weights:
            weight.grad = None
        try:
            yield
        finally:
            for part in sharded:
                part.reshard()  # type: ignore[operator]  # FSDP keeps weights gathered for a backward pass.
            written = [weight for weight, value in values if _put_back(weight, value)]
            self._written.setdefault(module.training, written)
            for weight, requires_grad, grad in flags:
                weight.requires_grad, weight.grad = requires_grad, grad


def _only_lacks_a_loss(error: Exception, finished: set[nn.Module]) -> bool:
    """In eval mode a detector returns boxes, and a training step then fails to make a loss of them.

    By then the model has run, which is all that calibration needs. A failure before that, or in a model, counts.
    """
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_ours = isinstance(error, QatError | torch.OutOfMemoryError)
    return not is_ours and not any(map(_is_model, owners)) and any(map(_is_model, finished))


def _is_model(owner: Any) -> bool:
    is_part = isinstance(owner, nn.Module) and not is_a(owner, LightningModule) and not is_loss(owner)
    return is_part and next(owner.parameters(), None) is not None


def _copy(batch: Any) -> Any:
    try:
        return copy.deepcopy(batch)
    except (TypeError, RuntimeError):  # It holds a handle, or a tensor with a history.
        return apply_to_collection(batch, Tensor, torch.clone)


def _arguments(step: Callable[..., Any], batch: Any, index: int) -> tuple[Any, ...]:
    if is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
        return (itertools.repeat((batch, index, 0), _MOST_FETCHES),)
    if is_param_in_hook_signature(step, "dataloader_idx", explicit=True):
        return (batch, index, 0)
    return (batch, index) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else (batch,)


def _put_back(tensor: Tensor, value: Tensor) -> bool:
    """Give `tensor` its old value, and say whether it had changed."""
    if tensor.shape != value.shape:
        tensor.data = value.to(tensor.device)
    elif torch.equal(tensor.detach().to(value.device), value):
        return False
    else:
        tensor.data.copy_(value)
    return True


@contextmanager
def _attributes_kept(root: nn.Module) -> Iterator[None]:
    """Undo what a step does to counters, lists of outputs, buffers and the state of torchmetrics."""
    containers: list[tuple[Any, Any]] = []
    tensors: dict[int, tuple[Tensor, Tensor]] = {}
    for module in root.modules():
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
            continue
        if isinstance(module, BatchNorm) and module.training:
            continue  # A caller who asks for training mode wants the statistics, or restores them itself.
        containers.append((vars(module), dict(vars(module))))
        for name, value in itertools.chain(vars(module).items(), module.named_buffers(recurse=False)):
            if isinstance(value, list | dict | set | deque) and name not in _MODULE_TABLES:
                containers.append((value, copy.copy(value)))
            elif type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
                tensors[id(value)] = (value, value.detach().clone())
    try:
        yield
    finally:
        for container, old in containers:
            if not _same_items(container, old):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(old)
        for tensor, value in tensors.values():
            _put_back(tensor, value)


def _same_items(container: Any, old: Any) -> bool:
    if len(container) != len(old):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is value for key, value in old.items())
    return all(now is before for now, before in zip(container, old, strict=True))


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _closure_only(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure() if closure is not None else None


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give this one object another attribute or method for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def _muted(trainer: Trainer) -> Iterator[None]:
    """Turn logging, backward passes, optimizers and schedulers into no-ops."""
    with ExitStack() as stack:
        for module in trainer.lightning_module.modules():
            if is_a(module, LightningModule):
                for name in ("log", "log_dict", "print", "manual_backward", "clip_gradients"):
                    stack.enter_context(replaced(module, name, _nothing))
        for optimizer in (*trainer.optimizers, *private.wrapped_optimizers(trainer)):
            stack.enter_context(replaced(optimizer, "step", _closure_only))
        for config in trainer.lr_scheduler_configs:
            stack.enter_context(replaced(config.scheduler, "step", _nothing))
        stack.enter_context(replaced(trainer, private.LOGGERS, [DummyLogger() for _ in trainer.loggers]))
        stack.enter_context(replaced(trainer, "should_stop", trainer.should_stop))
        yield
