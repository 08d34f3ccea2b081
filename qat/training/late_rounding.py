"""`schedule.compensate`: train in float, round with compensation near the end, and train the rest quantized.

The model is quantized from `schedule.start` all the same, in eval mode and in its checkpoints.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NoReturn

import torch

from qat.checkpoint import state
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.simulation.core import Simulation
from qat.training.loop import Loop
from qat.training.reading import first_batches

log = logging.getLogger(__name__)


def as_begun(config: QuantConfig, begun: QuantConfig) -> QuantConfig:
    """`config` for resuming a run that began with `begun`, perhaps before its preset rounded as it does now."""
    if (begun.methods.rounding, config.methods.rounding) == ("nearest", "compensated"):
        methods = replace(config.methods, rounding="nearest", compensate_ranges=begun.methods.compensate_ranges)
        config = replace(config, methods=methods)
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


def is_ahead(loop: Loop, simulation: Simulation, config: QuantConfig, is_due: bool) -> bool:
    """Whether a run with `config` is to round late, and has not yet. Where it cannot, the log says why."""
    if simulation.config.schedule.compensate is None or config.mode != "qat" or config.methods.compensate:
        return False
    if simulation.config.methods.compensate:
        if is_due:
            return False
        # An earlier or a shorter run has rounded them, and on their grid they would hardly learn.
        state.reconfigure(simulation, _compensating(simulation.config, False))
    obstacle = next(loop.obstacles(simulation), None)
    if obstacle is not None:
        log.info("All steps train quantized, with no rounding at schedule.compensate: %s.", obstacle)
    return obstacle is None


def round_now(loop: Loop, simulation: Simulation) -> None:
    if obstacle := next(loop.obstacles(simulation), None):
        message = f"The rest of the run trains quantized, with no rounding at schedule.compensate: {obstacle}."
        warnings.warn(message, QatWarning, stacklevel=2)
        return
    before, data = simulation.config, loop.calibration_data
    if data is not None:  # the first calibration may have used it up, and then the training data serves
        with loop.randomness().isolated():
            data = first_batches(data, before.schedule.calibration_batches) or None
    state.reconfigure(simulation, _compensating(before, True))
    try:
        _calibrate(loop, simulation.config, data)
    except BaseException:
        state.reconfigure(simulation, before)  # a checkpoint must not say that it is done
        raise
    log.info("Training quantized from step %d.", loop.progress().step)


def _calibrate(loop: Loop, config: QuantConfig, data: Iterable[Any] | None) -> None:
    """Without keeping activations: the optimizer's state is in memory now, and eval mode may not checkpoint them."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse):
            return loop.calibrate(config, data)
    except RuntimeError as error:
        log.info("Calibrating again, with activations kept: %s", error)
    loop.calibrate(config, data)


def _refuse(_: None) -> NoReturn:
    raise QatError("training_step differentiates by itself")


def _compensating(config: QuantConfig, compensate: bool) -> QuantConfig:
    return replace(config, methods=replace(config.methods, compensate=compensate))
