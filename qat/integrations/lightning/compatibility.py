"""What Lightning's strategies and stock callbacks need in order to work beside quantization."""

from __future__ import annotations

import logging
import math
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, strategies
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau

from qat.checkpoint import models
from qat.errors import QatError
from qat.integrations.lightning import private
from qat.integrations.lightning.packages import is_a

log = logging.getLogger(__name__)


def is_on_one_gpu(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, strategies.SingleDeviceStrategy) and trainer.strategy.root_device.type == "cuda"


def check_strategy(trainer: Trainer, capture: bool) -> None:
    strategy = trainer.strategy
    name = type(strategy).__name__
    sharded = is_a(strategy, strategies.ModelParallelStrategy)
    if is_a(strategy, strategies.ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        name += " with tensor parallelism"
    elif sharded and capture:
        raise QatError(f"capture=True does not work with {name}. Turn one of them off.")
    elif not is_a(strategy, strategies.DeepSpeedStrategy, strategies.SingleDeviceXLAStrategy) and (
        sharded or is_a(strategy, strategies.SingleDeviceStrategy, strategies.DDPStrategy)
    ):
        return
    raise QatError(
        f"QuantizationAwareTraining does not support {name}. Use one device, DDP, or FSDP2: "
        "ModelParallelStrategy(data_parallel_size=N, tensor_parallel_size=1), with fully_shard in configure_model."
    )


def is_tuning(trainer: Trainer) -> bool:
    """Whether a finder will run trial steps in `on_fit_start`. It takes all other callbacks away for those."""
    return any(is_a(callback, LearningRateFinder, BatchSizeFinder) for callback in private.callbacks(trainer))


def go_before_finders(trainer: Any, callback: Callback) -> None:
    if is_tuning(trainer):
        trainer.callbacks = [callback, *(other for other in trainer.callbacks if other is not callback)]


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def forget_float_scores(trainer: Trainer) -> None:
    """Float scores are often out of a quantized model's reach, so nothing may go on comparing with them."""
    for callback in private.callbacks(trainer):
        if is_a(callback, ModelCheckpoint) and callback.monitor is not None:
            if callback.best_model_path:
                log.info("The float checkpoint %s is kept, but no longer counts as best.", callback.best_model_path)
            callback.best_k_models = {}
            callback.best_model_path = callback.kth_best_model_path = ""
            callback.best_model_score = callback.current_score = None
            callback.kth_value = _worst(callback.mode)
        elif is_a(callback, EarlyStopping):
            callback.best_score, callback.wait_count = _worst(callback.mode), 0
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau):
            config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0


class EarlyStoppingHold:
    """Keeps early stopping from ending a run in its float warm-up, other than for divergence."""

    def __init__(self, trainer: Trainer) -> None:
        self.held = [(callback, callback.stopping_threshold) for callback in trainer.early_stopping_callbacks]

    def renew(self) -> None:
        for callback, _ in self.held:
            callback.best_score, callback.wait_count, callback.stopping_threshold = _worst(callback.mode), 0, None

    def release(self) -> None:
        for callback, threshold in self.held:
            callback.stopping_threshold = threshold
        self.held = []


def keep_averages_float(trainer: Trainer) -> None:
    """Averaging callbacks copy the model, but never run the copy. Quantizers in it would only go stale."""
    for callback in private.callbacks(trainer):
        is_averaging = is_a(callback, WeightAveraging, StochasticWeightAveraging)
        if is_averaging and (average := private.averaged_model(callback)) is not None:
            models.replace_simulations(average, [])


def show_only_float(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Leave the other callbacks only float weights to load into their copies."""
    keep_averages_float(trainer)
    for key in ("state_dict", "current_model_state"):
        if key in checkpoint:
            checkpoint[key] = models.float_part(checkpoint[key])
