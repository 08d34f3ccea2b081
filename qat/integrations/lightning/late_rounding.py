"""`schedule.compensate`: train in float, round with compensation near the end, and train the rest quantized.

The model is quantized from `schedule.start` all the same, in eval mode and in its checkpoints.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)

from qat import torch_private
from qat.checkpoint import state
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.integrations.lightning import calibration, loaders, private
from qat.integrations.lightning.clock import length_is_known
from qat.methods.gptq import left_out
from qat.simulation.core import Simulation

log = logging.getLogger(__name__)

_DEFAULT_EPOCHS = 1000  # what Lightning takes when it is given no limit


def as_begun(config: QuantConfig, begun: QuantConfig) -> QuantConfig:
    """`config` for resuming a run that began with `begun`, perhaps before its preset rounded late."""
    if config.schedule.compensate is None or begun.schedule.compensate is not None:
        return config
    log.info("This run began without schedule.compensate, and so goes on training quantized.")
    return replace(config, schedule=replace(config.schedule, compensate=None))


def going_on(config: QuantConfig, found: QuantConfig, resumes: bool) -> QuantConfig:
    """`config` for a model that has `found`, which tells how it has trained and whether its weights are rounded."""
    if resumes:
        config = as_begun(config, found)
    is_rounded = config.schedule.compensate is not None and found.methods.compensate
    return _compensating(config, True) if is_rounded else config


def is_ahead(trainer: Trainer, simulation: Simulation, config: QuantConfig, is_due: bool) -> bool:
    """Whether a run with `config` is to round late, and has not yet. Where it cannot, the log says why."""
    if simulation.config.schedule.compensate is None or config.mode != "qat" or config.methods.compensate:
        return False
    if simulation.config.methods.compensate:
        if is_due:
            return False
        # An earlier or a shorter run has rounded them, and on their grid they would hardly learn.
        state.reconfigure(simulation, _compensating(simulation.config, False))
    obstacle = next(_obstacles(trainer, simulation), None)
    if obstacle is not None:
        log.info("All steps train quantized, with no rounding at schedule.compensate: %s.", obstacle)
    return obstacle is None


def _obstacles(trainer: Trainer, simulation: Simulation) -> Iterator[str]:
    schedule, methods = simulation.config.schedule, simulation.config.methods
    is_open = not length_is_known(trainer) or (trainer.max_steps < 0 and trainer.max_epochs == _DEFAULT_EPOCHS)
    if schedule.compensate is not None and schedule.compensate.unit == "fraction" and is_open:
        yield "the run's length is unknown"
    if not all(map(loaders.replayable, loaders.train_loaders(trainer))):
        yield "the training data cannot be read again for calibration"
    if not schedule.calibration_batches:
        yield "schedule.calibration_batches is 0"
    if not trainer.lightning_module.automatic_optimization:
        yield "manual optimization may step past it"
    for callback in private.callbacks(trainer):
        name, is_timed = type(callback).__name__, isinstance(callback, Timer) and callback.time_remaining() is not None
        if is_timed or isinstance(callback, EarlyStopping):
            yield f"{name} may end the run before that"
        elif isinstance(callback, ModelCheckpoint) and callback.monitor is not None:
            yield f"{name} may find its best model before that"
        elif isinstance(callback, WeightAveraging | StochasticWeightAveraging | ModelPruning):
            yield f"{name} would take the weights off their grid again"
    if methods.distill or methods.quantized_share < 1 or methods.oscillation != "none":
        yield "distillation, quantization noise and oscillation control act on quantized steps"
    if any(map(torch_private.is_sharded, simulation.model.parameters())):
        yield "FSDP has no whole weights to round"
    for weight in left_out(simulation):
        yield f"compensation cannot rewrite {weight.name}"
    # This also leaves out optimizers that keep master weights, which would undo the rounding.
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    trained = {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}
    for weight in simulation.quantizers.weights:
        if weight.source is not None and weight.source.local() not in trained:
            yield f"{weight.name} is not being trained, and rounding would change it"


def round_now(trainer: Trainer, simulation: Simulation, data: Iterable[Any] | None) -> None:
    if obstacle := next(_obstacles(trainer, simulation), None):
        message = f"The rest of the run trains quantized, with no rounding at schedule.compensate: {obstacle}."
        warnings.warn(message, QatWarning, stacklevel=2)
        return
    before = simulation.config
    if data is not None:  # the first calibration may have used it up, and then the training data serves
        with loaders.isolated_randomness(trainer):
            data = loaders.first_batches(data, before.schedule.calibration_batches) or None
    state.reconfigure(simulation, _compensating(before, True))
    try:
        _calibrate(trainer, simulation.config, data)
    except BaseException:
        state.reconfigure(simulation, before)  # a checkpoint must not say that it is done
        raise
    log.info("Training quantized from step %d.", trainer.global_step)


def _calibrate(trainer: Trainer, config: QuantConfig, data: Iterable[Any] | None) -> None:
    """Without keeping activations: the optimizer's state is in memory now, and eval mode may not checkpoint them."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse):
            return calibration.calibrate(trainer, config, data)
    except RuntimeError as error:
        log.info("Calibrating again, with activations kept: %s", error)
    calibration.calibrate(trainer, config, data)


def _refuse(_: None) -> NoReturn:
    raise QatError("training_step differentiates by itself")


def _compensating(config: QuantConfig, compensate: bool) -> QuantConfig:
    return replace(config, methods=replace(config.methods, compensate=compensate))
