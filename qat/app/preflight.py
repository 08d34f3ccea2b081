"""Trying the model, the data and the precision on a few batches, so that mistakes show before any training."""

import logging
import warnings
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

import qat
from qat.app.arguments import mentions
from qat.app.calls import Call, CallRecorder, replay
from qat.app.job import Job, datamodule, is_untrained, load_float_weights, mistakes_in, splits_of
from qat.app.scores import Headline, evaluate
from qat.errors import ConfigError, QatError, QatWarning
from qat.simulation.core import simulation_of
from qat.tasks.image_folder import UnlabelledImages

log = logging.getLogger(__name__)


def try_model(job: Job) -> tuple[LightningDataModule, LightningModule, Headline, list[list[Call]]]:
    """Build everything and evaluate a few batches, so that mistakes show now. The batches become example inputs."""
    strategy = job.trainer().strategy
    if job.settings["capture"] not in (False, "auto") and (
        strategy.root_device.type != "cuda" or isinstance(strategy, ModelParallelStrategy)
    ):
        raise ConfigError("capture=true replays CUDA graphs: it needs a GPU, and does not work with trainer=fsdp.")
    data = job.data()
    _check_distillation(job, data)
    module = job.module(data)
    if source := job.settings["float"]["checkpoint"]:
        load_float_weights(module, source)
    name = type(module).__name__
    if not is_overridden("training_step", module):
        raise ConfigError(f"{name} has no training_step.")
    if is_overridden("train_dataloader", module) and datamodule(data) and not _chose_data(job):
        raise ConfigError(f"{name} has loaders of its own. Add data=none to use them, or data=digits for the digits.")
    if not is_overridden("train_dataloader", datamodule(data) or module):
        raise ConfigError(
            f"{type(datamodule(data) or module).__name__} has no train_dataloader. Add one, or set data=."
        )
    if not (splits := splits_of(module, data)):
        raise ConfigError(f"{name} cannot be measured. It needs a validation_step, and its data a val_dataloader.")

    count = job.settings["report_batches"]
    recorder = CallRecorder(count)
    trainer = job.evaluator(callbacks=[recorder], limit_val_batches=count, limit_test_batches=count)
    origin = type(datamodule(data) or module).__name__ + (
        "" if _chose_data(job) else " (the default: data= is not set)"
    )
    with mistakes_in(f"Trying the model on a batch of {origin}"):
        logged = evaluate(job, trainer, module, data, splits[0])
    if not any(recorder.steps):
        raise ConfigError(f"The evaluation step of {name} calls no module with weights, so nothing can be quantized.")
    if (teacher := job.teacher(data)) is not None:
        with mistakes_in("Trying the teacher"):
            evaluate(job, job.evaluator(limit_val_batches=1, limit_test_batches=1), teacher, data, splits[0])
    return data, module, Headline.choose(job.settings["metric"], logged), [calls for calls in recorder.steps if calls]


def _check_distillation(job: Job, data: LightningDataModule) -> None:
    if isinstance(data, UnlabelledImages) and (job.trains("float") or not job.settings["distill_only"]):
        raise ConfigError("Images without labels serve only distillation. Keep float.epochs=0 and distill_only=true.")
    has_weights = job.trains("float") or job.settings["float"]["checkpoint"] or not is_untrained(job.settings["model"])
    if job.settings["distill_only"] and not has_weights:
        raise ConfigError("distill_only needs a trained model. Give model.pretrained=true or float.checkpoint=.")


def _chose_data(job: Job) -> bool:
    return mentions(job.arguments, "data") or job.settings["data"]["_target_"] != "qat.tasks.data.Digits"


def try_precision(job: Job, module: LightningModule, calls: list[Call]) -> None:
    """Plan the quantizers now: what does not fit the model would otherwise show only after float training."""
    if not job.precision.enabled or simulation_of(module):
        return
    if unmatched := job.precision.unmatched(name for name, _ in module.named_modules()):
        raise ConfigError(f"precision: {' '.join(_nearest_modules(pattern, module) for pattern in unmatched)}")
    try:
        with warnings.catch_warnings(action="ignore", category=QatWarning):  # the real plan gives them again
            qat.prepare(module, job.precision, calls, forward=partial(replay, module))
    except QatError:
        raise
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        # Planning also runs in training mode, where a validation batch need not be valid input.
        log.debug(f"The precision could not be tried on a validation batch: {error}")


def _nearest_modules(pattern: str, module: LightningModule) -> str:
    """A network lies below its LightningModule, so `stem` is most often meant as `network.stem`."""
    paths = [path for path, part in module.named_modules() if path and next(part.parameters(), None) is not None]
    meant = [path for path in paths if fnmatchcase(path, f"*.{pattern}")] or get_close_matches(pattern, paths, n=1)
    outermost = sorted(paths, key=lambda path: path.count("."))[:8]
    hint = f"Did you mean {meant[0]!r}?" if meant else f"Paths include {', '.join(outermost)}."
    return f"No module matches {pattern!r}. {hint}"
