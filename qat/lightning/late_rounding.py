"""`schedule.compensate`: train in float, round with compensation near the end, and train the rest quantized.

The model is quantized from `schedule.start` all the same, in eval mode and in its checkpoints.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, Timer, WeightAveraging

from qat import torch_private
from qat.config import QuantConfig
from qat.graph import Runtime, state
from qat.lightning import calibration, companions
from qat.lightning.clock import length_is_known
from qat.methods.compensation import left_out

log = logging.getLogger(__name__)

_DEFAULT_EPOCHS = 1000  # what Lightning takes when it is given no limit


def as_rounded(config: QuantConfig, found: QuantConfig) -> QuantConfig:
    """`config` for going on with a model that has `found`, which tells whether its weights have been rounded."""
    is_done = config.schedule.compensate is not None and found.methods.compensate
    return _compensating(config, True) if is_done else config


def is_ahead(trainer: Trainer, runtime: Runtime, config: QuantConfig, is_due: bool) -> bool:
    """Whether a run with `config` is to round late, and has not yet. Where it cannot, the log says why."""
    if config.schedule.compensate is None or config.mode != "qat" or config.methods.compensate:
        return False
    if runtime.config.methods.compensate:
        if is_due:
            return False
        # An earlier or a shorter run has rounded them, and on their grid they would hardly learn.
        state.reconfigure(runtime, _compensating(runtime.config, False))
    obstacle = next(_obstacles(trainer, runtime), None)
    if obstacle is not None:
        log.info("All steps train quantized, with no rounding at schedule.compensate: %s.", obstacle)
    return obstacle is None


def _obstacles(trainer: Trainer, runtime: Runtime) -> Iterator[str]:
    point, methods = runtime.config.schedule.compensate, runtime.config.methods
    is_open = not length_is_known(trainer) or (trainer.max_steps < 0 and trainer.max_epochs == _DEFAULT_EPOCHS)
    if point is not None and point.unit == "fraction" and is_open:
        yield "the run's length is unknown"
    for callback in companions.callbacks_of(trainer):
        if isinstance(callback, EarlyStopping) or (
            isinstance(callback, Timer) and callback.time_remaining() is not None
        ):
            yield f"{type(callback).__name__} may end the run before that"
        elif isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            yield f"{type(callback).__name__} would take the weights off their grid again"
    if methods.distill or methods.quantized_share < 1 or methods.oscillation != "none":
        yield "distillation, quantization noise and oscillation control act on quantized steps"
    if any(map(torch_private.is_sharded, runtime.model.parameters())):
        yield "FSDP has no whole weights to round"
    for weight in left_out(runtime):
        yield f"compensation cannot rewrite {weight.name}"
    for weight in runtime.weights:
        if weight.source is not None and not weight.source.local().requires_grad:
            yield f"{weight.name} is frozen, and rounding would change it"


def round_now(trainer: Trainer, runtime: Runtime, data: Iterable[Any] | None, batch: Any) -> None:
    before = runtime.config
    state.reconfigure(runtime, _compensating(before, True))
    try:
        # The first calibration has used up an iterator.
        calibration.calibrate(trainer, runtime.config, None if isinstance(data, Iterator) else data, batch)
    except BaseException:
        state.reconfigure(runtime, before)  # a checkpoint must not say that it is done
        raise
    log.info("Training quantized from step %d.", trainer.global_step)


def _compensating(config: QuantConfig, compensate: bool) -> QuantConfig:
    return replace(config, methods=replace(config.methods, compensate=compensate))
