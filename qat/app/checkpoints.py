"""A run's checkpoints: one for each finished phase, and `last.ckpt`. Each says which phase it belongs to."""

import logging
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

import qat
from qat.app.arguments import key_of, mentions
from qat.app.cache import link
from qat.app.divergence import DivergenceCheck
from qat.app.exits import Terminated, sigterm
from qat.app.job import PHASES, Job
from qat.checkpoint.files import read
from qat.config import QuantConfig
from qat.errors import ConfigError, QatError, QatWarning
from qat.files import atomic_path, naming_a_full_disk
from qat.integrations.lightning import private
from qat.methods import widening
from qat.simulation.core import simulation_of
from qat.training.late_rounding import as_begun

log = logging.getLogger(__name__)

_ENTRY = "qat_train"
_NARROW, _WIDE = "qat.tasks.models.DepthwiseNet", "qat.tasks.models.WideDepthwiseNet"
_IDENTITY = ("model._target_", "model.name", "data._target_")


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run picks up from."""

    path: Path
    phase: str
    finished: bool
    lineage: str  # the key of the float model that it comes from


class PhaseCheckpoint(Checkpoint):
    """Writes `last.ckpt` while a phase trains and on SIGTERM, and the phase's own checkpoint when it ends."""

    def __init__(self, job: Job, phase: str, lineage: str) -> None:
        self.job, self.phase, self.lineage = job, phase, lineage
        self.divergence = DivergenceCheck(job, phase)
        self._finished = False
        self._saved_step = 0
        self._step_before = 0
        self._between_steps = False  # with no gradient accumulated, which a checkpoint would lose

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_ENTRY] = self.entry(self._finished)
        # save_hyperparameters() also stores networks and partials, which no safe loader would open again.
        for name in ("hyper_parameters", "datamodule_hyper_parameters"):
            if name in checkpoint:
                checkpoint[name] = {key: value for key, value in checkpoint[name].items() if _is_data(value)}

    def entry(self, finished: bool) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "finished": finished,
            "lineage": self.lineage,
            "precision": self.job.precision.to_dict(),
            "settings": _training_settings(self.job, self.phase),
        }

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before, self._between_steps = trainer.global_step, False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._between_steps = trainer.global_step != self._step_before
        every = self.job.settings["checkpoint_every_n_steps"]
        if self._between_steps:
            self._save_last(trainer, due=bool(every) and trainer.global_step >= self._saved_step + every)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._between_steps = False
        self._save_last(trainer, due=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # The signal has also ended the loader's workers, so that the next batch never came.
        fetching = self._between_steps and trainer.training and not private.place(trainer).inside_batch
        if sigterm.received and fetching and trainer.world_size == 1:
            self._save_last(trainer, due=False, stop=False)

    def _save_last(self, trainer: Trainer, due: bool, stop: bool = True) -> None:
        if self.phase == "calibrated":
            return
        # Ranks get a signal at different steps, if they all get it.
        terminated = trainer.strategy.reduce_boolean_decision(sigterm.received, all=False)
        if due or terminated:
            self._save(trainer, "last")
        if terminated:
            self._between_steps = False
            log.info(f"SIGTERM: saved step {trainer.global_step} of the {self.phase} phase.")
            if stop:
                raise Terminated

    def finish(self, trainer: Trainer) -> None:
        self._finished = True
        self._save(trainer, self.phase)

    def _save(self, trainer: Trainer, name: str) -> None:
        self.divergence.check(trainer)
        # Not `atomic_path`, because all ranks take part in saving and only the first one writes.
        scratch = self.job.checkpoint(f".{name}")
        with naming_a_full_disk(self.job.checkpoint(name)):
            trainer.save_checkpoint(scratch, weights_only=False)
        if trainer.is_global_zero:
            os.replace(scratch, self.job.checkpoint(name))
        trainer.strategy.barrier()
        self._saved_step = trainer.global_step

    def save_untrained(self, module: LightningModule) -> None:
        """The checkpoint of a float phase that takes its weights as they are."""
        with atomic_path(self.job.checkpoint(self.phase)) as scratch:
            torch.save({"state_dict": module.state_dict(), _ENTRY: self.entry(finished=True)}, scratch)


def keep_narrow_model(job: Job) -> None:
    """A command that names no model goes on with `depthwise` where its checkpoint has that, the default of old."""
    source, node = job.settings["ckpt_path"] or job.settings["float"]["checkpoint"], job.settings["model"]
    if not source or node["_target_"] != _WIDE or {"model", "model._target_"} & set(map(key_of, job.arguments)):
        return
    with suppress(QatError):  # whatever reads it next says why it cannot
        stored = read(Path(source).expanduser(), lazy=True).get(_ENTRY, {}).get("settings", {})
        if stored.get("model._target_") == _NARROW:
            node["_target_"] = _NARROW


def pick_up(job: Job, path: Path, module: LightningModule, lineage: str) -> Start:
    """Check a checkpoint against the job, and take the finished phases that lie beside it into the job's folder.

    Without a precision of its own on the command line, the job takes that of a quantized checkpoint.
    """
    checkpoint = read(path)
    entry = checkpoint.get(_ENTRY)
    if entry:
        _compare_settings(path, entry["settings"], _training_settings(job, entry["phase"]), job)
    qat.load(module, checkpoint["state_dict"])
    simulation = simulation_of(module)
    if entry:
        start = Start(path, entry["phase"], entry["finished"], entry["lineage"])
        stored = QuantConfig.from_dict(entry["precision"])
    elif simulation:
        log.info(f"{path} was not written by this command: taking it as the end of quantized training.")
        start, stored = Start(path, "qat", True, lineage), simulation.config
    else:
        raise ConfigError(f"ckpt_path: {path} is not from a run of this command. Start from it with float.checkpoint=.")

    # A float model is shared by runs of all precisions.
    if start.phase != "float":
        _adopt_precision(job, path, stored)
    for phase in PHASES[: PHASES.index(start.phase)]:
        if is_finished_phase(sibling := path.with_name(f"{phase}.ckpt"), phase, start.lineage):
            link(sibling, job.checkpoint(phase))
        else:
            log.info(f"The run's {phase}.ckpt is not beside {path}, so the table will lack that row.")
    if start.finished:
        link(path, job.checkpoint(start.phase))
    link(path, job.checkpoint("last"))
    log.info(f"Picking up {'after' if start.finished else 'in'} the {start.phase} phase, from {path}")
    return replace(start, path=job.checkpoint("last"))


def last_or_beside(path: Path) -> Path:
    """For a `last.ckpt` that is damaged or gone, the latest whole checkpoint beside it."""
    if path.name != "last.ckpt" or not (damage := damage_in(path)):
        return path
    for phase in reversed(PHASES):
        if not damage_in(sibling := path.with_name(f"{phase}.ckpt")):
            warnings.warn(f"Going on from {sibling}, since {path.name} cannot be read: {damage}", QatWarning, 2)
            return sibling
    return path


def damage_in(path: Path) -> str | None:
    try:
        read(path, lazy=True)
    except QatError as error:
        return str(error).removesuffix(" Use an earlier checkpoint, or copy this one again.")
    return None


def set_aside_leftovers(job: Job, start: Start | None) -> None:
    """In a folder that is used again, only the checkpoints that this run has taken over keep their names."""
    own = []
    if start:
        earlier = PHASES[: PHASES.index(start.phase)]
        own = [phase for phase in earlier if is_finished_phase(job.checkpoint(phase), phase, start.lineage)]
        own += ["last", start.phase] if start.finished else ["last"]
    source = Path(job.settings["float"]["checkpoint"] or "").expanduser().resolve()
    for name in (*PHASES, "last"):
        if name not in own and (path := job.checkpoint(name)).is_file() and path.resolve() != source:
            # Kept, since a forgotten ckpt_path should not cost a week of training.
            link(path, job.checkpoint(f"{name}-of-earlier-run"))
            path.unlink()


def _adopt_precision(job: Job, path: Path, stored: QuantConfig) -> None:
    if job.settings["search"]["max_loss"] is not None and stored.name == job.precision.name + widening.SUFFIX:
        found = stored.rules[len(job.precision.rules) :]
        job.precision = replace(job.precision, name=stored.name, rules=(*job.precision.rules, *found))
    if "precision.schedule.compensate" not in map(key_of, job.arguments):
        job.precision = as_begun(job.precision, stored)
    job.precision = job.precision.as_begun(stored)
    if not mentions(job.arguments, "precision", "target", "experiment"):
        job.precision = stored
    elif replace(stored, mode=job.precision.mode) != job.precision:
        trained, asked = (f"{config.name} for {config.target.name}" for config in (stored, job.precision))
        raise ConfigError(
            f"ckpt_path: {path} was trained as {trained}, but this run asks for {asked}"
            f"{' with other settings' * (trained == asked)}. Leave precision and target out to go on as it was, "
            "or start a new run from its weights with float.checkpoint= in place of ckpt_path=."
        )


def is_finished_phase(path: Path, phase: str, lineage: str) -> bool:
    try:
        entry = read(path, lazy=True).get(_ENTRY, {})
    except QatError:
        return False
    return (entry.get("phase"), entry.get("lineage"), entry.get("finished")) == (phase, lineage, True)


def is_reusable(path: Path, lineage: str) -> bool:
    """Earlier releases put float models that had turned NaN into the cache."""
    if not is_finished_phase(path, "float", lineage):
        return False
    return not any(
        torch.is_tensor(value) and value.isnan().any() for value in read(path, lazy=True)["state_dict"].values()
    )


def _training_settings(job: Job, phase: str) -> dict[str, str]:
    """As text, to be compared and shown. Nothing in a checkpoint is ever imported."""
    sections = ("model", "data", "float", "qat", "teacher") if phase == "qat" else ("model", "data", "float")
    flat = {f"{section}.{key}": str(value) for section in sections for key, value in job.settings[section].items()}
    if phase == "qat" and job.settings["distill_only"]:
        flat["distill_only"] = "true"
    return {**flat, "seed": str(job.settings["seed"])}


def _compare_settings(path: Path, stored: dict[str, str], current: dict[str, str], job: Job) -> None:
    changed = sorted(key for key in stored.keys() | current.keys() if stored.get(key) != current.get(key))
    fatal = [key for key in changed if key in _IDENTITY]
    listed = ", ".join(f"{key}={stored.get(key)} (now {current.get(key)})" for key in fatal or changed)
    message = f"{path} comes from a run with {listed}. Repeat that run's arguments, or give from_run=ITS_FOLDER."
    if fatal:
        raise ConfigError(f"ckpt_path: {message}")
    if changed and not job.settings["from_run"]:
        warnings.warn(message, QatWarning, stacklevel=2)


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return _is_data(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return type(value) in (bool, int, float, str, type(None), Tensor)
