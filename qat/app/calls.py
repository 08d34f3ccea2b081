"""Which network a LightningModule's steps call, and with what. That gives example inputs for any task."""

import inspect
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from qat.integrations.lightning.dry_run import replaced


class Call(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self, module: nn.Module) -> tuple[Any, ...] | dict[str, Any]:
        """In the form that `example_inputs` takes: all by position, or all by name."""
        if not self.kwargs:
            return self.args
        names = inspect.signature(module.get_submodule(self.path).forward).parameters
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}


def replay(module: nn.Module, calls: list[Call]) -> list[Any]:
    """Repeat the calls of one step, on whichever device the module is now."""
    device = next(module.parameters()).device
    outputs = []
    for path, *inputs in calls:
        args, kwargs = apply_to_collection(inputs, Tensor, lambda tensor: tensor.to(device, copy=True))
        outputs.append(module.get_submodule(path)(*args, **kwargs))
    return outputs


class CallRecorder(Callback):
    """Keeps, for the first evaluation steps, the outermost calls of modules that have weights."""

    def __init__(self, steps: int) -> None:
        self.steps: list[list[Call]] = []
        self._limit = steps
        self._inside = False
        self._watching = ExitStack()

    def _start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if len(self.steps) < self._limit:
            self.steps.append([])
            # Not hooks: steps often call `self.forward(x)`, which runs none.
            for path, part in pl_module.named_modules():
                if next(part.parameters(), None) is not None:
                    self._watching.enter_context(replaced(part, "forward", self._recording(path, part.forward)))

    def _stop(self, *_: Any, **__: Any) -> None:
        self._watching.close()

    on_validation_batch_start = on_test_batch_start = _start
    on_validation_batch_end = on_test_batch_end = on_exception = _stop

    def _recording(self, path: str, forward: Any) -> Any:
        def record(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return forward(*args, **kwargs)
            # Copies made under inference mode could not be traced for export.
            with torch.inference_mode(False):
                copies = apply_to_collection([args, kwargs], Tensor, lambda tensor: tensor.to("cpu", copy=True))
            self.steps[-1].append(Call(path, *copies))
            self._inside = True
            try:
                return forward(*args, **kwargs)
            finally:
                self._inside = False

        record.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        return record
