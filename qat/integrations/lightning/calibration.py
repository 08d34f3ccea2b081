"""Preparing and calibrating a LightningModule through its own steps."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from qat import api
from qat.config import QuantConfig
from qat.errors import QatError
from qat.integrations.lightning import loaders, private
from qat.integrations.lightning.dry_run import DryRun
from qat.quantizers import distributed
from qat.simulation.core import simulation_of

log = logging.getLogger(__name__)

_STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


@contextmanager
def dry_running(
    trainer: Trainer, count: int, data: Iterable[Any] | None = None, current: Any = None
) -> Iterator[tuple[list[Any], DryRun]]:
    """Up to `count` batches, of `data` or else of the training data, and the `forward=` that runs one.

    `current` is the batch that the trainer is about to run, if it is about to run one.
    """
    with torch.inference_mode(False), loaders.isolated_randomness(trainer):
        forward = DryRun(trainer)
        if data is not None:
            batches = loaders.first_batches(data, count)
        elif trainer.state.fn != TrainerFn.FITTING:
            batches = loaders.first_combined(_training_data(trainer), count)
        else:
            batches = loaders.training_batches(trainer, count)
            if current is not None and not all(map(loaders.replayable, loaders.train_loaders(trainer))):
                forward.on_device = current
                batches = [current, *batches][:count]
        # A step may hold collectives, as FSDP's does, so all ranks must run equally many.
        batches = [batch for batch in batches if batch is not None]
        batches = batches[: min(distributed.from_all_ranks(len(batches)))]
        if batches and trainer.state.fn != TrainerFn.FITTING:
            forward = _working_step(trainer, batches[0])
        forward.indices = {id(batch): index for index, batch in enumerate(batches)}
        yield batches, forward


def calibrate(
    trainer: Trainer,
    config: QuantConfig,
    data: Iterable[Any] | None,
    current: Any = None,
    untrained_norms: Sequence[Any] = (),
) -> None:
    """Prepare the trainer's module if it is not yet, and set its ranges. If that fails, it stays float."""
    module = trainer.lightning_module
    fresh = simulation_of(module) is None
    with dry_running(trainer, config.schedule.calibration_batches, data, current) as (batches, forward):
        if not batches:
            raise QatError("There is no batch to calibrate on. Is the data empty, or an iterator that is used up?")
        if untrained_norms:
            _first_statistics(module, untrained_norms, batches, forward)
        if fresh:
            api.prepare(module, config, batches[0], forward=forward)
        try:
            if len(forward.failures) == 2:  # so eval mode was not the cause
                raise forward.failures[True]
            api.calibrate(module, batches, forward=forward)
        except BaseException:
            if fresh:
                api.remove(module)
            raise


def _first_statistics(model: torch.nn.Module, norms: Sequence[Any], batches: list[Any], forward: DryRun) -> None:
    """Calibration runs in eval mode, where an untrained BatchNorm gives values nothing like those of training."""
    log.info("%d BatchNorm layers are untrained, so their statistics are measured before calibration.", len(norms))
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for norm in norms:
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.training, norm.momentum = True, None  # a plain average over the batches
        for batch in batches:
            forward(batch)
    distributed.take_from_first_rank([part for norm in norms for part in (norm.running_mean, norm.running_var)])


def _training_data(trainer: Trainer) -> Any:
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    source = private.train_source(trainer)
    advice = (
        "Pass the ckpt_path of a quantized checkpoint, or fit first, or give data to calibrate on: "
        "QuantizationAwareTraining(config, calibration_data=loader), or a datamodule with a train_dataloader."
    )
    # Never the data under evaluation: ranges fitted to it would flatter the result.
    problem = f"Trainer.{trainer.state.fn.value if trainer.state.fn else ''} needs ranges, and this model has none yet."
    if not source.is_defined():
        raise QatError(f"{problem} {advice}")
    try:
        if source.instance is datamodule and datamodule is not None:
            datamodule.setup(TrainerFn.FITTING)
        return source.dataloader()
    except Exception as error:
        raise QatError(f"{problem} Its train_dataloader failed with {error!r}. {advice}") from error


def _working_step(trainer: Trainer, batch: Any) -> DryRun:
    """Outside `fit` there are no optimizers, which many a `training_step` asks for. Then use the stage's own step."""
    module = trainer.lightning_module
    assert trainer.state.fn is not None
    own_step = _STEPS[trainer.state.fn.value]
    if is_overridden("training_step", module):
        training = DryRun(trainer)
        simulation = simulation_of(module)
        enabled = simulation is not None and simulation.enabled
        try:
            if simulation is not None:
                simulation.enabled = False
            with warnings.catch_warnings(action="ignore"):
                training(batch)
            return training
        except Exception as error:
            log.info("training_step fails outside fit (%r), so calibration runs %s.", error, own_step)
        finally:
            if simulation is not None:
                simulation.enabled = enabled
    return DryRun(trainer, own_step)
