"""Stopping a run that has turned NaN, before anything of it is saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from qat import torch_private
from qat.app import console
from qat.app.job import Job
from qat.errors import QatError

_BATCHES = 50  # between two checks, each of which waits for the device


class DivergenceCheck(Callback):
    """Looks at every weight and buffer, and at whether the loss is ever finite."""

    def __init__(self, job: Job, phase: str) -> None:
        self.job, self.phase = job, phase
        self._exempt: set[str] = set()
        self._batches = 0
        self._bad_losses: Tensor | int = 0  # in a row

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._exempt = set(_not_finite(pl_module))  # such as a mask of -inf

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._bad_losses = (self._bad_losses + 1) * ~loss.isfinite().all()
        self._batches += 1
        if self._batches % _BATCHES == 0:
            self.check(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.check(trainer)

    def check(self, trainer: Trainer) -> None:
        """Every rank must call this, and all of them raise."""
        found = None
        if names := [name for name in _not_finite(trainer.lightning_module) if name not in self._exempt]:
            found = f"{_some(names)} turned NaN or infinite"
        # A gradient scaler skips such steps. A few are normal, but a run of nothing else learns nothing.
        elif (count := int(self._bad_losses)) >= max(2, min(_BATCHES, trainer.num_training_batches)):
            found = f"the loss was NaN or infinite in the last {count} batches"
        if not trainer.strategy.reduce_boolean_decision(found is not None, all=False):
            return
        last = self.job.checkpoint("last")
        kept = f"The last good checkpoint is {console.short_path(last)}." if last.exists() else "Nothing was saved."
        rate = "float.lr" if self.phase == "float" else "qat.lr"
        raise QatError(
            f"Training diverged by step {trainer.global_step} of the {self.phase} phase: "
            f"{found or 'another process found NaN or infinity'}. {kept} "
            f"Look for NaN or infinity in the data, or start anew with a lower {rate} or trainer.gradient_clip_val=1."
        )


def refuse_nan_weights(module: nn.Module) -> None:
    """Before a run starts from them."""
    weights = [(name, weight) for name, weight in module.named_parameters() if _has_values(weight)]
    if names := [name for name, weight in weights if weight.isnan().any()]:
        raise QatError(f"The run would start from weights that hold NaN: {_some(names)}. Give an earlier checkpoint.")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


def _has_values(tensor: Tensor) -> bool:
    usable = not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout == torch.strided
    return usable and tensor.is_floating_point() and tensor.element_size() > 1  # 8-bit floats lack the ops


def _not_finite(module: nn.Module) -> Iterator[str]:
    tensors: dict[str, Any] = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, tensor in tensors.items():
        if (
            _has_values(tensor)
            and not (tensor.to_local() if torch_private.is_sharded(tensor) else tensor).isfinite().all()
        ):
            yield name
