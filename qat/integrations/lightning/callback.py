"""The Lightning callback: it passes the trainer's hooks on to the phases."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from qat.config import get_config
from qat.errors import QatError
from qat.integrations.lightning import compatibility, private
from qat.integrations.lightning.loop import LightningLoop
from qat.integrations.lightning.packages import in_both
from qat.integrations.lightning.resume import Bookmark
from qat.integrations.lightning.storage import Storage, bring_quantizers_back_from_spawn
from qat.methods.teacher import appoint, check_teacher
from qat.simulation import cuda_graphs
from qat.simulation.attachment import attach, detach
from qat.simulation.core import simulation_of
from qat.simulation.inputs import require_simulation
from qat.training.pace import HostPace
from qat.training.phases import Phases
from qat.training.statistics import range_statistics


class QuantizationAwareTraining(Callback):
    """Trains any LightningModule with fake quantization, on the schedule of its config.

    Args:
        config: A precision's name, a `QuantConfig`, a `DictConfig`, or the path of a YAML file.
        include: Patterns of the only submodules to quantize, such as a student or a generator.
        calibration_data: Batches like the training data's, to calibrate on in its place. It also lets `validate`,
            `test` and `predict` calibrate a float model.
        requantize: Take only the weights of a checkpoint or model that has another precision, and calibrate anew.
        capture: Replay the forward and backward passes as CUDA graphs. "auto" does so on a single GPU, for the modules
            that allow it.
        teacher: A module for `methods.distill` to learn from, in place of the model's own float weights. It takes
            the arguments of the network that `training_step` calls.
    """

    def __init__(
        self,
        config: Any = "a8w8",
        *,
        include: str | Iterable[str] | None = None,
        calibration_data: Iterable[Any] | None = None,
        requantize: bool = False,
        capture: bool | Literal["auto"] = False,
        teacher: nn.Module | None = None,
    ) -> None:
        self.config = get_config(config)
        if include is not None:
            self.config = replace(self.config, include=(include,) if isinstance(include, str) else tuple(include))
        if teacher is not None:
            check_teacher(teacher, self.config)
        if isinstance(calibration_data, Tensor | dict):
            raise QatError("calibration_data is an iterable of batches, not one batch. Pass [batch].")
        self.calibration_data = calibration_data
        self.requantize = requantize
        self.capture = capture
        self.teacher = teacher
        self._last_fit: tuple[int, int] | None = None
        self._begin_run()
        # Each package's trainer takes a lone callback only of its own class, and has its own way back from a spawn.
        self._trainers = in_both(Trainer)
        QuantizationAwareTraining.__bases__ = in_both(Callback)
        for launcher in private.spawn_launchers():
            bring_quantizers_back_from_spawn(launcher, QuantizationAwareTraining)

    def _begin_run(self) -> None:
        self._phases = Phases(self.config, self.requantize)
        self._bookmark = Bookmark()
        self._step_before = 0
        self._optimizer_stepped = False
        self._grad_scale: Tensor | None = None
        self._hold: compatibility.EarlyStoppingHold | None = None
        self._pace: HostPace | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def _loop(self, trainer: Trainer, finished: int = 0, current: Any = None) -> LightningLoop:
        return LightningLoop(trainer, self.calibration_data, finished, current)

    # Setting up, and checkpoints

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, self._trainers):
            raise QatError("Import pytorch_lightning before making QuantizationAwareTraining for its trainer.")
        compatibility.check_strategy(trainer, bool(self.capture) and self.capture != "auto")
        self._phases.config, self._phases.requantize = self.config, self.requantize
        appoint(pl_module, self.teacher)
        if stage == "fit":
            # Another `fit` of the same pair, after raising the trainer's limits, goes on with the schedule.
            pair, earlier = (id(trainer), id(pl_module)), self._phases
            self._begin_run()
            if pair == self._last_fit and trainer.global_step > 0:
                self._phases.clock, self._phases.started = earlier.clock, earlier.started
            self._last_fit = pair
            compatibility.go_before_finders(trainer, self)
        Storage(trainer, self._phases.keeps, expects_quantized=stage != "fit" and self.config.enabled)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.config.enabled and compatibility.is_tuning(trainer) and self._phases.own_simulation(pl_module) is None:
            # A learning rate or a batch size must be found for the model that will be trained, the quantized one.
            private.set_up_train_loader(trainer)
            self._loop(trainer).start(self.config, self._phases.norms.untrained(pl_module))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go(pl_module)
        if (simulation := simulation_of(pl_module)) is not None:
            attach(simulation)  # Lightning has swapped SyncBatchNorm out again.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._phases.state_dict()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"][self.state_key]["bookmarks"] = self._bookmark.save(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # `load_state_dict` follows only if the checkpoint was written with this callback.
        self._phases.clock, self._phases.started = None, False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        resumes = self._phases.load_state_dict(state_dict)
        self._bookmark.load(state_dict.get("bookmarks", []) if resumes else [])  # A new run has its own seed.

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bookmark.resume(trainer)
        compatibility.keep_averages_float(trainer)
        self._phases.begin(self._loop(trainer))
        if not pl_module.automatic_optimization:
            # `global_step` misses the steps of `self.optimizers(use_pl_optimizer=False)`.
            self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]
        may_capture = compatibility.is_on_one_gpu(trainer)
        if self.capture and (may_capture or self.capture != "auto"):
            cuda_graphs.enable(pl_module, optional=self.capture == "auto")
        elif may_capture and not private.is_compiled(pl_module):
            self._pace = HostPace()
        if self.config.enabled and not self._phases.started:
            self._hold = compatibility.EarlyStoppingHold(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bookmark.begin_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_before, self._optimizer_stepped = trainer.global_step, False
        self._phases.before_batch(self._loop(trainer, batch_idx, batch))
        trainer.should_stop |= self._phases.only_calibrates
        if self._hold is not None and not self._phases.started:
            self._hold.renew()
        elif self._hold is not None:
            self._hold.release()
            self._hold = None
            compatibility.forget_float_scores(trainer)
        if self._pace is not None and self._phases.started:
            self._pace.before_forward()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._pace is not None and self._pace.after_backward():
            self._pace = None

    def _note_step(self, *_: Any) -> None:
        self._optimizer_stepped = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._phases.only_calibrates:
            # Lightning validates and saves only after a step, so there is one. Without gradients it moves nothing.
            optimizer.zero_grad(set_to_none=True)
        if (scaler := trainer.scaler) is not None:
            # Read now, before the scaler updates itself; `get_scale` would wait for the device.
            self._grad_scale = scaler.scale(torch.ones((), device=pl_module.device))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._phases.clock is None:
            return
        if trainer.is_last_batch:
            self._phases.clock.epoch_length = batch_idx + 1
        stepped = trainer.global_step != self._step_before or self._optimizer_stepped
        self._phases.after_batch(self._loop(trainer, batch_idx + 1), stepped, self._grad_scale)
        if stepped and self._phases.started and private.logs_this_step(trainer):
            simulation = require_simulation(pl_module)
            simulation.quantizers.log_nonfinite()
            if trainer.loggers:
                pl_module.log_dict(range_statistics(simulation), on_step=True, on_epoch=False, batch_size=1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.checkpoint_callbacks:
            self._phases.measure(self._loop(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phases.end(self._loop(trainer))
        self._let_go(pl_module)

    def _let_go(self, pl_module: LightningModule) -> None:
        """Hand back everything that a run holds."""
        self._phases.release(pl_module)
        if self._hold is not None:
            self._hold.release()
        for hook in self._hooks:
            hook.remove()
        if self.capture:
            cuda_graphs.disable(pl_module)

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._phases.require_ranges(self._loop(trainer))
        elif trainer.sanity_checking:
            simulation = self._phases.own_simulation(pl_module)
            if simulation is not None and not simulation.quantizers.calibrated:
                detach(simulation)  # It could not be evaluated, and the run prepares it again from real batches.
        else:
            self._phases.measure(self._loop(trainer))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phases.require_ranges(self._loop(trainer))

    on_predict_start = on_test_start
