"""The callback for transformers' Trainer and those built on it: it passes the trainer's hooks on to the phases."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, PreTrainedTokenizerBase, Trainer, TrainerCallback

from qat.checkpoint import models, peft_models, pretrained, stored_config
from qat.checkpoint.files import read
from qat.checkpoint.state import is_ours, saved_apart
from qat.config import QuantConfig, get_config
from qat.errors import QatError
from qat.export.weights.network import trained_tokenizers
from qat.methods.teacher import appoint, check_teacher, teacher_of
from qat.simulation import cuda_graphs
from qat.simulation.core import simulation_of, unwrapped
from qat.training.clock import Progress
from qat.training.loop import Forward, Loop
from qat.training.phases import Phases
from qat.training.reading import Randomness, first_batches
from qat.training.statistics import range_statistics

__all__ = ["QuantizationAwareTraining"]

_SCHEDULE = "qat"  # its key among the callbacks' states in trainer_state.json


class QuantizationAwareTraining(TrainerCallback):
    """Trains the model of a `Trainer` with fake quantization, on the schedule of its config.

    Args:
        config: A precision's name, a `QuantConfig`, a `DictConfig`, or the path of a YAML file.
        include: Patterns of the only submodules to quantize.
        calibration_data: Batches of the model's keyword arguments, to calibrate on in place of the training data.
        requantize: Take only the weights of a checkpoint or model that has another precision, and calibrate anew.
        capture: Replay the forward and backward passes as CUDA graphs. "auto" does so on a single GPU, for the modules
            that allow it.
        teacher: A module for `methods.distill` to learn from, in place of the model's own float weights. It takes
            the arguments of the model.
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
        if isinstance(calibration_data, Tensor | Mapping):
            raise QatError("calibration_data is an iterable of batches, not one batch. Pass [batch].")
        self.calibration_data, self.requantize, self.capture = calibration_data, requantize, capture
        self.teacher = teacher
        self._phases = Phases(self.config, requantize)
        self._trainer: Any = None
        self._grad_scale: Tensor | None = None

    def _loop(self) -> _TrainerLoop:
        return _TrainerLoop(self._trainer, self.calibration_data)

    # Setting up, and checkpoints

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._join(_running("self"))

    def _join(self, trainer: Any) -> None:
        if trainer is self._trainer:
            return
        _check_strategy(trainer, bool(self.capture) and self.capture != "auto")
        self._trainer = trainer
        # Before the callbacks that report, so that they get the ranges' statistics. The first one sets the flow.
        first, *others = (callback for callback in trainer.callback_handler.callbacks if callback is not self)
        trainer.callback_handler.callbacks = [first, self, *others]
        # No hook comes before an evaluation, and none comes at all if training raises.
        trainer.evaluation_loop = partial(self._evaluate, trainer.evaluation_loop)
        trainer.train = partial(self._train, trainer.train)

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = unwrapped(self._trainer.model)
        hook = model.register_load_state_dict_pre_hook(_leave_quantizers)
        if self._trainer.is_fsdp_enabled:  # its loader fails on a key that names no parameter or buffer
            saved_apart.add(model)
        try:
            return train(*args, **kwargs)
        finally:
            hook.remove()
            saved_apart.discard(model)
            self._trainer.is_in_train = False
            self._let_go()

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.is_in_train:
            self._phases.measure(self._loop())
        else:
            self._phases.require_ranges(self._loop())
            peft_models.follow(self._trainer.model)
        return evaluate(*args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._join(_running("self"))
        self._phases, loop = Phases(self.config, self.requantize), self._loop()
        appoint(loop.model, self.teacher)
        if checkpoint := _running("resume_from_checkpoint"):
            self._resume(Path(checkpoint), loop.model, state.stateful_callbacks.get(_SCHEDULE))
        self._phases.begin(loop)
        if isinstance(tokenizer := given.get("processing_class"), PreTrainedTokenizerBase):
            trained_tokenizers[loop.model] = tokenizer
        is_on_one_gpu = args.device.type == "cuda" and args.world_size == 1 and not self._trainer.is_fsdp_enabled
        if self.capture and (is_on_one_gpu or self.capture != "auto"):
            cuda_graphs.enable(loop.model, optional=self.capture == "auto")
        if args.eval_on_start:
            self.on_step_begin(args, state, control)

    def _resume(self, folder: Path, model: nn.Module, schedule: dict[str, Any] | None) -> None:
        """The trainer has loaded the weights by now."""
        stored = _quantizers_in(folder)
        config = stored_config(stored) if models.plan_prefixes(stored) else None
        is_kept = config is not None and self._phases.keeps(config)
        models.replace_simulations(model, models.build_simulations(model, stored) if is_kept else [])
        if schedule is not None:
            self._phases.load_state_dict(schedule)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        simulation = simulation_of(self._trainer.model)
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if simulation is not None and self._trainer.is_fsdp_enabled:
            with teacher.gathered(args.should_save) if (teacher := teacher_of(simulation)) else nullcontext():
                if args.should_save and folder.is_dir():
                    pretrained.save_quantizers(simulation, folder)

    # Training

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        had_started = self._phases.started
        self._phases.before_batch(self._loop())
        peft_models.follow(self._trainer.model)
        if self._phases.started and not had_started:  # what the float model scored is no longer the best
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if not (self._phases.started and had_started) and self.config.enabled:
            for callback in self._trainer.callback_handler.callbacks:
                if isinstance(callback, EarlyStoppingCallback):
                    callback.early_stopping_patience_counter = 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._phases.only_calibrates:
            given["optimizer"].zero_grad(set_to_none=True)
        if (scaler := self._trainer.accelerator.scaler) is not None:
            self._grad_scale = scaler.scale(torch.ones((), device=self._trainer.args.device))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        loop = self._loop()
        self._phases.after_batch(loop, grad_scale=self._grad_scale)
        if self._phases.only_calibrates:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
        if control.should_save:
            self._phases.measure(loop)
        state.stateful_callbacks[_SCHEDULE] = self._phases.state_dict()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save:
            self._phases.measure(self._loop())

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "loss" in given["logs"] and self._phases.started and (simulation := simulation_of(self._trainer.model)):
            simulation.quantizers.log_nonfinite()
            statistics = range_statistics(simulation)
            given["logs"].update(statistics)
            state.log_history[-1].update(statistics)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        loop, best = self._loop(), args.load_best_model_at_end and state.best_model_checkpoint
        if best and loop.model in saved_apart:
            models.replace_simulations(loop.model, models.build_simulations(loop.model, _quantizers_in(Path(best))))
        self._phases.end(loop)
        self._let_go()

    def _let_go(self) -> None:
        model = unwrapped(self._trainer.model)
        self._phases.release(model)
        if self.capture:
            cuda_graphs.disable(model)


class _TrainerLoop(Loop):
    def __init__(self, trainer: Any, calibration_data: Iterable[Any] | None) -> None:
        self.trainer, self.model, self.calibration_data = trainer, unwrapped(trainer.model), calibration_data

    def progress(self) -> Progress:
        now, accumulation = self.trainer.state, self.trainer.args.gradient_accumulation_steps
        loader = self.trainer.callback_handler.train_dataloader
        length = len(loader) if isinstance(loader.dataset, Sized) else now.max_steps * accumulation
        epoch, batch = divmod(round((now.epoch or 0) * length), length)
        return Progress(now.global_step, now.max_steps, epoch, 0, batch, length, accumulation)

    def randomness(self) -> Randomness:
        return Randomness(self.trainer.args.device, [])

    def training_batches(self, count: int) -> list[Any]:
        if self.trainer.train_dataset is None:
            raise QatError(
                "The evaluation needs ranges, and this model has none yet. Train it, qat.load a checkpoint, or give "
                "data to calibrate on: QuantizationAwareTraining(config, calibration_data=batches)."
            )
        data = self.trainer.train_dataset
        if not isinstance(data, Sized) and iter(data) is iter(data):
            raise QatError(
                "The training data can be read only once, so calibration would take batches from training. Give it "
                "others: QuantizationAwareTraining(config, calibration_data=batches)."
            )
        loader = self.trainer.get_train_dataloader()  # another than the trainer's, with a sampler of its own
        try:
            return first_batches(iter(loader), count)
        finally:  # Accelerate takes the last loader that was begun for the trainer's, until it is read to its end
            if self.trainer.accelerator.gradient_state.active_dataloader is loader:
                loader.end()

    def forward_for(self, batches: list[Any]) -> Forward:
        """The model's own call, since `compute_loss` may keep metrics, and may go around the head."""
        names = inspect.signature(type(self.model).forward).parameters

        def forward(batch: Any) -> Any:
            inputs = {key: value for key, value in batch.items() if key in names} if isinstance(batch, Mapping) else {}
            if not inputs:
                raise QatError(
                    f"No key of this batch is an argument of {type(self.model).__name__}.forward. Give batches that "
                    "it takes: QuantizationAwareTraining(config, calibration_data=[{'input_ids': ...}])."
                )
            return self.trainer.model(**send_to_device(inputs, self.trainer.args.device))

        return forward

    def trained(self) -> set[Tensor]:
        groups = self.trainer.optimizer.param_groups
        return {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}

    def rounding_obstacles(self, config: QuantConfig) -> Iterator[str]:
        if self.trainer.args.metric_for_best_model is not None:
            yield "the trainer may find its best model, or stop early, before that"


def _quantizers_in(folder: Path) -> dict[str, Tensor]:
    own = folder / pretrained.QUANTIZERS
    stored = read(own if own.exists() else folder, lazy=True)["state_dict"]
    return {key: value for key, value in stored.items() if is_ours(key)}


def _running(name: str) -> Any:
    """A variable of the trainer's running method. It tells callbacks neither of itself nor of what it resumes."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer) and name in frame.f_locals:
            return frame.f_locals[name]
        frame = frame.f_back
    raise QatError("QuantizationAwareTraining runs only under transformers' Trainer, or one that derives from it.")


def _check_strategy(trainer: Any, capture: bool) -> None:
    is_fsdp = trainer.is_fsdp_enabled
    if trainer.is_deepspeed_enabled or (is_fsdp and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2):
        raise QatError("DeepSpeed and FSDP1 flatten the weights out of a quantizer's sight. Use DDP or FSDP2.")
    if trainer.args.n_gpu > 1:
        raise QatError("DataParallel's copies of a model have no quantizers. Use torchrun, or make one GPU visible.")
    if capture and is_fsdp:
        raise QatError("capture=True needs weights that stay in place, and FSDP gathers them anew. Leave it out.")


def _leave_quantizers(model: nn.Module, stored: dict[str, Tensor], *_: Any) -> None:
    """A float model would report them as unexpected. They are read once training begins."""
    if simulation_of(model) is None:
        for key in [key for key in stored if is_ours(key)]:
            del stored[key]
