"""The Lightning callback."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from qat import api
from qat.checkpoint import state
from qat.config import QuantConfig, get_config
from qat.errors import QatError, QatWarning
from qat.integrations.lightning import calibration, compatibility, late_rounding, private
from qat.integrations.lightning.clock import Clock, length_is_known
from qat.integrations.lightning.norms import Norms
from qat.integrations.lightning.resume import Bookmark
from qat.integrations.lightning.statistics import range_statistics
from qat.integrations.lightning.storage import Storage, bring_quantizers_back_from_spawn
from qat.methods.mixed_precision import with_widths_of
from qat.simulation import cuda_graphs
from qat.simulation.attachment import attach
from qat.simulation.core import Simulation, simulation_of
from qat.simulation.inputs import require_simulation

log = logging.getLogger(__name__)

# Keys of a config that say how a model is trained, and have no bearing on its grids.
_TRAINING_KEYS = ("name", "mode", "schedule", "methods", "strict")


class QuantizationAwareTraining(Callback):
    """Trains any LightningModule with fake quantization, on the schedule of its config.

    Args:
        config: A precision's name, a `QuantConfig`, a `DictConfig`, or the path of a YAML file.
        include: Patterns of the only submodules to quantize, such as a student or a generator.
        calibration_data: Batches like the training data's, to calibrate on in its place. It also lets `validate`,
            `test` and `predict` calibrate a float model.
        requantize: Take only the weights of a checkpoint or model that has another precision, and calibrate anew.
        capture: Replay the forward and backward passes as CUDA graphs.
    """

    def __init__(
        self,
        config: Any = "a8w8",
        *,
        include: str | Iterable[str] | None = None,
        calibration_data: Iterable[Any] | None = None,
        requantize: bool = False,
        capture: bool = False,
    ) -> None:
        self.config = get_config(config)
        if include is not None:
            self.config = replace(self.config, include=(include,) if isinstance(include, str) else tuple(include))
        if isinstance(calibration_data, Tensor | dict):
            raise QatError("calibration_data is an iterable of batches, not one batch. Pass [batch].")
        self.calibration_data = calibration_data
        self.requantize = requantize
        self.capture = capture
        self._last_fit: tuple[int, int] | None = None
        self._begin_run()
        bring_quantizers_back_from_spawn(QuantizationAwareTraining)

    def _begin_run(self) -> None:
        self._clock: Clock | None = None
        self._bookmark = Bookmark()
        self._started = False  # the warm-up is over
        self._rounds_late: bool | None = None  # `schedule.compensate` is still to come; None until that is known
        self._mid_step = False  # gradients are being accumulated
        self._step_before = 0
        self._optimizer_stepped = False
        self._grad_scale: Tensor | None = None
        self._norms = Norms(self.config)
        self._hold: compatibility.EarlyStoppingHold | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    # Setting up, and checkpoints

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        compatibility.check_strategy(trainer, self.capture)
        Storage(trainer, self._keeps, expects_quantized=stage != "fit" and self.config.enabled)
        if stage == "fit":
            # Another `fit` of the same pair, after raising the trainer's limits, goes on with the schedule.
            pair, clock, started = (id(trainer), id(pl_module)), self._clock, self._started
            self._begin_run()
            if pair == self._last_fit and trainer.global_step > 0:
                self._clock, self._started = clock, started
            self._last_fit = pair
            compatibility.go_before_finders(trainer, self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.config.enabled and compatibility.is_tuning(trainer) and self._own_simulation(pl_module) is None:
            # A learning rate or a batch size must be found for the model that will be trained, the quantized one.
            private.set_up_train_loader(trainer)
            self._calibrate_for_training(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go(pl_module)
        if (simulation := simulation_of(pl_module)) is not None:
            attach(simulation)  # Lightning has swapped SyncBatchNorm out again.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go(pl_module)

    def state_dict(self) -> dict[str, Any]:
        clock = None if self._clock is None else asdict(self._clock)
        return {"run": self._run_key(), "clock": clock, "started": self._started, "norms": self._norms.state_dict()}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"][self.state_key]["bookmarks"] = self._bookmark.save(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # `load_state_dict` follows only if the checkpoint was written with this callback.
        self._clock, self._started = None, False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A checkpoint of another precision or mode starts a new run, with its own seed and the whole schedule.
        # Key by key, so that a key which a later release adds does not make it another run.
        mode, grids = json.loads(state_dict["run"])
        own = self.config.as_begun(QuantConfig.from_dict(grids))
        resumes = mode == own.mode and not any(_differences(grids, _grids(own)))
        self._bookmark.load(state_dict.get("bookmarks", []) if resumes else [])
        self._clock = Clock(**state_dict["clock"]) if resumes and state_dict["clock"] else None
        self._started = resumes and state_dict["started"]
        if self._started:
            self._norms.load_state_dict(state_dict["norms"])

    def _run_key(self) -> str:
        return json.dumps([self.config.mode, _grids(self.config)], sort_keys=True)

    def _keeps(self, found: QuantConfig, where: str = "checkpoint") -> bool:
        """Whether quantizers made with another config serve this run."""
        wanted = with_widths_of(self.config, found).as_begun(found)
        differences = [
            *_differences(found.methods.average_bits, wanted.methods.average_bits, "methods.average_bits"),
            *_differences(_grids(found), _grids(wanted)),
        ]
        if differences and not self.requantize:
            raise QatError(
                f"The {where} is quantized as {found.name}, but this run is {self.config.name} "
                f"({'; '.join(differences[:3])}). Use its config to go on with it, or start this run from its weights "
                "with QuantizationAwareTraining(..., requantize=True)."
            )
        return not differences

    def _own_simulation(self, pl_module: LightningModule) -> Simulation | None:
        """The module's simulation, if it has one that this run can go on with."""
        simulation = simulation_of(pl_module)
        if simulation is None:
            return None
        if not (simulation.config.enabled and self._keeps(simulation.config, "model")):
            api.remove(pl_module)
            return None
        attach(simulation)  # Lightning may have swapped SyncBatchNorm in.
        return simulation

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bookmark.resume(trainer)
        compatibility.keep_averages_float(trainer)
        simulation = self._own_simulation(pl_module)
        if simulation is not None:
            config = with_widths_of(self.config, simulation.config).as_begun(simulation.config)
            state.reconfigure(simulation, late_rounding.going_on(config, simulation.config, self._started))
        self._started &= simulation is not None
        if not pl_module.automatic_optimization:
            # `global_step` misses the steps of `self.optimizers(use_pl_optimizer=False)`.
            self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]
        if self.capture:
            cuda_graphs.enable(pl_module)
        if self.config.enabled and not self._started:
            self._check_length(trainer)
            self._hold = compatibility.EarlyStoppingHold(trainer)

    def _check_length(self, trainer: Trainer) -> None:
        if length_is_known(trainer):
            return
        schedule = self.config.schedule
        advice = "Set the trainer's max_steps, or give the schedule in steps."
        if schedule.start.unit == "fraction" and schedule.start.value > 0:
            raise QatError(f"schedule.start is a share of the run, but the run's length is unknown. {advice}")
        if any(point and point.unit == "fraction" for point in (schedule.freeze_ranges, schedule.freeze_batchnorm)):
            log.info("The run's length is unknown, so nothing freezes at a share of it. %s", advice)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bookmark.begin_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.config.enabled:
            return
        self._step_before, self._optimizer_stepped = trainer.global_step, False
        clock = self._clock = self._clock or Clock.starting_now(trainer, batch_idx)
        schedule = self.config.schedule
        if not self._started:
            if not clock.is_due(schedule.start, trainer, batch_idx) or self._mid_step:
                self._warm_up(pl_module)
                return
            self._start(trainer, pl_module, batch)

        only_calibrates = self.config.mode == "calibrate"
        trainer.should_stop |= only_calibrates
        freeze_norms, simulation = None, require_simulation(pl_module)
        if not self._mid_step:
            self._round_if_due(trainer, simulation, clock, batch_idx)
            simulation.frozen = only_calibrates or clock.reached(schedule.freeze_ranges, trainer, batch_idx)
            freeze_norms = only_calibrates or clock.reached(schedule.freeze_batchnorm, trainer, batch_idx)
        self._norms.before_batch(trainer, batch, freeze_norms)
        simulation.trains_in_float = bool(self._rounds_late)

    def _round_if_due(self, trainer: Trainer, simulation: Simulation, clock: Clock, batch_idx: int) -> None:
        is_due = clock.is_due(self.config.schedule.compensate, trainer, batch_idx)
        if self._rounds_late is None:
            self._rounds_late = late_rounding.is_ahead(trainer, simulation, self.config, is_due)
        if self._rounds_late and is_due:
            late_rounding.round_now(trainer, simulation, self.calibration_data)
            self._rounds_late = False

    def _warm_up(self, pl_module: LightningModule) -> None:
        if simulation_of(pl_module) is not None:
            log.info("The float warm-up drops the ranges that the model came with. It is calibrated again afterwards.")
            api.remove(pl_module)
        if self._hold is not None:
            self._hold.renew()

    def _calibrate_for_training(self, trainer: Trainer, pl_module: LightningModule, batch: Any = None) -> None:
        simulation, untrained = simulation_of(pl_module), self._norms.untrained(pl_module)
        if simulation is not None and untrained:
            api.remove(pl_module)  # Its ranges come from statistics that the first step would overturn.
        if simulation is None or untrained or not simulation.quantizers.calibrated:
            calibration.calibrate(trainer, self.config, self.calibration_data, batch, untrained)

    def _start(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self._calibrate_for_training(trainer, pl_module, batch)
        if self._hold is not None:
            self._hold.release()
        compatibility.forget_float_scores(trainer)
        self._started = True
        log.info("Quantizing as %s from step %d.", self.config.name, trainer.global_step)

    def _note_step(self, *_: Any) -> None:
        self._optimizer_stepped = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._started and self.config.mode == "calibrate":
            # Lightning validates and saves only after a step, so there is one. Without gradients it moves nothing.
            optimizer.zero_grad(set_to_none=True)
        if (scaler := trainer.scaler) is not None:
            # Read now, before the scaler updates itself; `get_scale` would wait for the device.
            self._grad_scale = scaler.scale(torch.ones((), device=pl_module.device))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._clock is None:
            return
        if self._started:
            require_simulation(pl_module).trains_in_float = False
        if trainer.is_last_batch:
            self._clock.epoch_length = batch_idx + 1
        self._mid_step = trainer.global_step == self._step_before and not self._optimizer_stepped
        if self._mid_step:
            return
        self._norms.agree(pl_module)
        if not self._started:
            return
        if self.config.mode == "qat":
            api.step(pl_module, grad_scale=self._grad_scale)
        if self._clock.is_over(trainer, batch_idx):
            self._norms.measure(trainer)
        if private.logs_this_step(trainer):
            simulation = require_simulation(pl_module)
            simulation.quantizers.log_nonfinite()
            if trainer.loggers:
                pl_module.log_dict(range_statistics(simulation), on_step=True, on_epoch=False, batch_size=1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.checkpoint_callbacks:
            self._norms.measure(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._norms.measure(trainer)
        self._let_go(pl_module)
        if (simulation := simulation_of(pl_module)) is not None:
            simulation.quantizers.log_nonfinite()
            if self._rounds_late:
                message = (
                    "The run ended before schedule.compensate, so the weights were trained in float, and have only "
                    "their nearest codes. Resume it, or set schedule.compensate=null to train quantized throughout."
                )
                warnings.warn(message, QatWarning, stacklevel=2)
        elif self.config.enabled:
            message = "The run ended before schedule.start, so the model and its checkpoints are still float."
            warnings.warn(message, QatWarning, stacklevel=2)

    def _let_go(self, pl_module: LightningModule) -> None:
        """Hand back everything that a run holds."""
        self._norms.thaw()
        if self._hold is not None:
            self._hold.release()
        for hook in self._hooks:
            hook.remove()
        if self._started and (simulation := simulation_of(pl_module)) is not None:
            simulation.frozen = simulation.trains_in_float = False
        if self.capture:
            cuda_graphs.disable(pl_module)

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._require_ranges(trainer, pl_module)
        elif trainer.sanity_checking:
            simulation = self._own_simulation(pl_module)
            if simulation is not None and not simulation.quantizers.calibrated:
                api.remove(pl_module)  # It could not be evaluated, and the run prepares it again from real batches.
        else:
            self._norms.measure(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_ranges(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_ranges(trainer, pl_module)

    def _require_ranges(self, trainer: Trainer, pl_module: LightningModule) -> None:
        simulation = self._own_simulation(pl_module)
        if self.config.enabled and (simulation is None or not simulation.quantizers.calibrated):
            calibration.calibrate(trainer, self.config, self.calibration_data)


def _grids(config: QuantConfig) -> dict[str, Any]:
    if not config.enabled:
        return {"enabled": False}
    return {key: value for key, value in config.to_dict().items() if key not in _TRAINING_KEYS}


def _differences(found: Any, wanted: Any, key: str = "") -> Iterator[str]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for name in (name for name in found if name in wanted):
            yield from _differences(found[name], wanted[name], f"{key}.{name}" if key else name)
    elif found != wanted:
        yield f"{key} is {str(found)[:60]} there and {str(wanted)[:60]} here"
