"""Stands between the trainer's strategy and its checkpoints.

Callback hooks come too late for this: by `on_load_checkpoint` the weights are loaded, and after `on_save_checkpoint`
another callback may still swap the `state_dict` for that of a float copy.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy

from qat.checkpoint import models, state, stored_config
from qat.checkpoint.files import read
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.files import atomic_path
from qat.integrations.lightning import compatibility, private
from qat.integrations.lightning.packages import in_both, is_a
from qat.simulation.core import simulation_of


class Storage:
    """Replaces three methods of one strategy, for as long as that lives.

    Args:
        keeps: Given a checkpoint's config, whether to keep its quantizers. It raises to refuse the checkpoint.
    """

    def __init__(self, trainer: Trainer, keeps: Callable[[QuantConfig], bool], expects_quantized: bool) -> None:
        self.trainer, self.keeps, self.expects_quantized = trainer, keeps, expects_quantized
        for method in (self.save_checkpoint, self.load_checkpoint, self.load_model_state_dict):
            setattr(trainer.strategy, method.__name__, method)

    def _original(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.trainer.strategy), name), self.trainer.strategy)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        strategy, save = self.trainer.strategy, self._original("save_checkpoint")
        simulation = simulation_of(self.trainer.lightning_module)
        if simulation is not None and checkpoint.get("state_dict"):
            weights = checkpoint["state_dict"]
            weights.update({key: value for key, value in state.entries(simulation).items() if key not in weights})
        if type(strategy.checkpoint_io) not in in_both(TorchCheckpointIO) or not _is_local(filepath):
            save(checkpoint, filepath, storage_options=storage_options)
            return
        # Lightning writes shards in place, and a file by way of the system's temporary folder: across disks, a copy.
        sharded = is_a(strategy, ModelParallelStrategy)
        with atomic_path(filepath) if strategy.is_global_zero else nullcontext(Path(filepath)) as scratch:
            save(checkpoint, scratch, storage_options=storage_options)  # All ranks write where the first one says.
            if sharded:
                strategy.barrier()
            if sharded and strategy.is_global_zero:
                _make_room(Path(filepath), scratch)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        load = functools.partial(self._original("load_checkpoint"), checkpoint_path, weights_only=weights_only)
        if is_a(self.trainer.strategy, ModelParallelStrategy):
            return self._load_sharded(Path(self.trainer.strategy.broadcast(checkpoint_path)), load)
        if not _is_local(checkpoint_path):
            return load()
        if Path(checkpoint_path).is_dir():
            return read(checkpoint_path)
        try:
            return load()
        except Exception:
            read(checkpoint_path, lazy=True)  # raises an error that names the cause, if it knows one
            raise

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        if is_a(self.trainer.strategy, ModelParallelStrategy):
            return  # It loads the model together with the file.
        stored = self._wanted(checkpoint["state_dict"])
        load = self._original("load_model_state_dict")
        models.load_whole(
            self.trainer.lightning_module, stored, lambda weights: load({**checkpoint, "state_dict": weights}, strict)
        )
        compatibility.show_only_float(self.trainer, checkpoint)

    def _load_sharded(self, path: Path, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        model = self.trainer.lightning_module
        stored = self._wanted(read(path, lazy=True)["state_dict"])
        if model.strict_loading and (mismatch := models.describe_mismatch(model, stored)):
            raise QatError(f"The checkpoint is from another model than this {type(model).__name__}: {mismatch}.")
        simulations = models.build_simulations(model, stored)
        models.replace_simulations(model, [])
        checkpoint = load()
        models.replace_simulations(model, simulations)
        return checkpoint

    def _wanted(self, stored: models.StateDict) -> models.StateDict:
        config = stored_config(stored) if any(map(state.is_ours, stored)) else None
        if config is not None:
            return stored if self.keeps(config) else models.float_part(stored)
        if self.expects_quantized:
            message = f"{self.trainer.ckpt_path} is a float checkpoint. It is calibrated now, but was not trained so."
            warnings.warn(message, QatWarning, stacklevel=2)
        return stored


def _make_room(target: Path, scratch: Path) -> None:
    """A rename replaces only a file by a file. Otherwise the earlier checkpoint has to step aside first."""
    if (target / "meta.pt").exists() or (target.is_file() and scratch.is_dir()):
        target.rename(scratch.with_name(scratch.name + ".earlier"))


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


@functools.cache
def bring_quantizers_back_from_spawn(launcher: type, callback_type: type) -> None:
    """After `ddp_spawn`, Lightning loads the trained weights into the main process's model with `strict=False`.

    No hook runs in that process, so the quantizers would be dropped in silence. Hence this patch of the launcher's
    class, which does nothing for a trainer without the callback.
    """

    def with_quantizers(recover: Callable[[], None], trainer: Trainer, weights_path: str | None) -> None:
        if weights_path is None or not any(isinstance(each, callback_type) for each in private.callbacks(trainer)):
            return recover()
        model, stored = trainer.lightning_module, trainer.strategy.checkpoint_io.load_checkpoint(weights_path)
        models.replace_simulations(model, [])
        recover()
        # Of a model that is built in configure_model, Lightning has not brought the weights back either.
        if any(True for _ in model.parameters()):
            models.replace_simulations(model, models.build_simulations(model, stored))

    private.around_return_from_spawn(launcher, with_quantizers)
