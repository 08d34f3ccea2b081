"""A Lightning trainer, as the phases see it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from qat.config import QuantConfig
from qat.errors import QatError
from qat.integrations.lightning import loaders, private
from qat.integrations.lightning.dry_run import DryRun
from qat.integrations.lightning.packages import in_both, is_a
from qat.simulation.core import simulation_of
from qat.training.clock import Progress
from qat.training.loop import Loop
from qat.training.reading import Randomness

log = logging.getLogger(__name__)

_STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_DEFAULT_EPOCHS = 1000  # what Lightning takes when it is given no limit


class LightningLoop(Loop):
    """Lasts for one hook.

    Args:
        finished: How many batches of this epoch have run.
        current: The batch that the trainer is about to run, if it is about to run one.
    """

    def __init__(
        self, trainer: Trainer, calibration_data: Iterable[Any] | None, finished: int = 0, current: Any = None
    ) -> None:
        self.trainer, self.model, self.calibration_data = trainer, trainer.lightning_module, calibration_data
        self.finished, self.current = finished, current
        self._on_device: Any = None

    def progress(self) -> Progress:
        trainer = self.trainer
        return Progress(
            step=trainer.global_step,
            max_steps=trainer.max_steps,
            epoch=trainer.current_epoch,
            max_epochs=trainer.max_epochs or 0,
            batch=self.finished,
            epoch_length=trainer.num_training_batches,
            accumulation=trainer.accumulate_grad_batches,
        )

    def randomness(self) -> Randomness:
        return loaders.randomness(self.trainer)

    def training_batches(self, count: int) -> list[Any]:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return loaders.first_combined(_training_data(self.trainer), count)
        batches = loaders.training_batches(self.trainer, count)
        if self.current is None or self.rereads_data():
            return batches
        self._on_device = self.current
        return [self.current, *batches][:count]

    def forward_for(self, batches: list[Any]) -> DryRun:
        if batches and self.trainer.state.fn != TrainerFn.FITTING:
            forward = _working_step(self.trainer, batches[0])
        else:
            forward = DryRun(self.trainer)
        forward.on_device, forward.indices = self._on_device, {id(batch): index for index, batch in enumerate(batches)}
        return forward

    def rereads_data(self) -> bool:
        return all(map(loaders.replayable, loaders.train_loaders(self.trainer)))

    def needs_batchnorm(self) -> bool:
        return private.averaging_needs_batchnorm(self.trainer)

    def trained(self) -> set[Tensor]:
        # This also leaves out optimizers that keep master weights, which would undo the rounding.
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        return {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}

    def rounding_obstacles(self, config: QuantConfig) -> Iterator[str]:
        trainer, point = self.trainer, config.schedule.compensate
        if point and point.unit == "fraction" and trainer.max_steps < 0 and trainer.max_epochs == _DEFAULT_EPOCHS:
            yield "the run's length is unknown"
        if not self.rereads_data():
            yield "the training data cannot be read again for calibration"
        if not trainer.lightning_module.automatic_optimization:
            yield "manual optimization may step past it"
        for callback in private.callbacks(trainer):
            name = type(callback).__name__
            if is_a(callback, EarlyStopping) or (is_a(callback, Timer) and callback.time_remaining() is not None):
                yield f"{name} may end the run before that"
            elif is_a(callback, ModelCheckpoint) and callback.monitor is not None:
                yield f"{name} may find its best model before that"
            elif is_a(callback, WeightAveraging, StochasticWeightAveraging, ModelPruning):
                yield f"{name} would take the weights off their grid again"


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
    base = next(kind for kind in in_both(LightningModule) if isinstance(module, kind))
    if is_overridden("training_step", module, base):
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
