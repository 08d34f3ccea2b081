"""One run's settings, and the Lightning objects that they describe."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from torch import nn

from qat.app.arguments import key_of
from qat.app.own_code import check_arguments, check_target, failing_line, refuse_other_lightning
from qat.checkpoint import load
from qat.checkpoint.files import read
from qat.config import QuantConfig
from qat.errors import ConfigError, QatError
from qat.tasks.classification import Classifier, UnlabelledClassifier
from qat.tasks.image_folder import UnlabelledImages

PHASES = ("float", "calibrated", "qat")

# What a model's constructor is told about the data, if it has an argument of that name.
_DATA_FACTS = ("num_classes", "in_channels", "image_size")
_QAT_LR_SHARE = 0.1
_BLOCKS_WEIGHT = 10.0


@dataclass
class Job:
    settings: dict[str, Any]  # Hydra's config, resolved
    precision: QuantConfig
    folder: Path
    arguments: list[str]
    sweep: Path | None = None  # the folder of the sweep that this run is part of

    def __post_init__(self) -> None:
        """Asking for a teacher, or for its loss alone, turns distillation on."""
        methods = self.precision.methods
        if (self.settings["distill_only"] or self.settings["teacher"]) and not methods.distill:
            is_chosen = methods.distill_blocks or "precision.methods.distill_blocks" in map(key_of, self.arguments)
            blocks = methods.distill_blocks if is_chosen else _BLOCKS_WEIGHT
            self.precision = replace(self.precision, methods=replace(methods, distill=1.0, distill_blocks=blocks))

    @property
    def phases(self) -> tuple[str, ...]:
        if not self.precision.enabled:
            return PHASES[:1]
        return PHASES if self.precision.mode == "qat" and self.trains("qat") else PHASES[:2]

    def trains(self, phase: str) -> bool:
        settings = self.settings[phase]
        return not settings.get("checkpoint") and 0 not in self.duration(phase).values()

    def duration(self, phase: str) -> dict[str, int]:
        """The Trainer's limits for a phase. Those given under `trainer` hold for every phase that trains at all."""
        epochs, steps = self.settings[phase]["epochs"], self.settings[phase]["steps"]
        own = {"max_epochs": epochs} if steps is None else {"max_steps": steps}
        given = {key: self.settings["trainer"].get(key) for key in ("max_epochs", "max_steps")}
        given = {key: value for key, value in given.items() if value is not None}
        return {"max_epochs": -1, **(given if given and 0 not in own.values() else own)}

    def checkpoint(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.ckpt"

    def seed(self) -> None:
        seed_everything(self.settings["seed"], workers=True, verbose=False)

    def data(self) -> LightningDataModule:
        self.seed()
        data = build(self.settings["data"], "data")
        if not isinstance(data, LightningDataModule):
            raise ConfigError(f"data._target_ must give a LightningDataModule, not a {type(data).__name__}.")
        return data

    def module(self, data: LightningDataModule, phase: str = "float") -> LightningModule:
        """A fresh float module, with the same initial weights at every call, and the learning rate of `phase`."""
        module = self._task(data, self.settings["model"], "model", self.settings["float"]["checkpoint"])
        self._set_learning_rate(module, phase)
        if self.settings["distill_only"] and not hasattr(module, "distil_only"):
            raise ConfigError(
                f"distill_only cannot replace the loss of {type(module).__name__}. Return "
                "qat.methods.distillation_loss from its training_step, and set precision.methods.distill=1."
            )
        if self.settings["distill_only"] and phase != "float":
            module.distil_only()  # type: ignore[operator]
        return module

    def teacher(self, data: LightningDataModule) -> LightningModule | None:
        """The one that `teacher` describes, with its weights. Another class takes none of the model's keys."""
        if not (node := dict(self.settings["teacher"])):
            return None
        source = node.pop("checkpoint", None)
        node = node if "_target_" in node else {**self.settings["model"], **node}
        if not source and is_untrained(node):
            raise ConfigError(
                "The teacher has no trained weights. Give teacher.checkpoint= or teacher.pretrained=true."
            )
        teacher = self._task(data, node, "teacher", source)
        if source:
            load_float_weights(teacher, source)
        return teacher.eval().requires_grad_(False)

    def _task(self, data: LightningDataModule, node: dict[str, Any], group: str, source: str | None) -> LightningModule:
        self.seed()
        wanted = parameters_of(node, group)
        facts = {name: getattr(data, name, None) for name in _DATA_FACTS if name in wanted}
        module = build({**{name: fact for name, fact in facts.items() if fact is not None}, **node}, group)
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"{group}._target_ must give a LightningModule or nn.Module, not {type(module).__name__}."
            )
        if not isinstance(module, LightningModule) and isinstance(data, UnlabelledImages):
            if group == "model":
                data.suit(module)
            if source:  # before it is copied, to be scored against
                load_float_weights(nn.ModuleDict({"network": module}), source)
            module = UnlabelledClassifier(module)
        elif not isinstance(module, LightningModule):
            if not hasattr(data, "num_classes"):
                raise ConfigError(
                    f"{type(module).__name__} is a plain nn.Module, which trains as a classifier, but "
                    f"{type(data).__name__} has no `num_classes`. Add that attribute, or give a LightningModule."
                )
            module = Classifier(module, data.num_classes)
        if next(module.parameters(), None) is None:
            # Weights are loaded before a Trainer sees the module. Lightning requires that a second call does nothing.
            with mistakes_in(group):
                module.configure_model()
        return module

    def _set_learning_rate(self, module: LightningModule, phase: str) -> None:
        name = learning_rate_name(module)
        float_lr, qat_lr = self.settings["float"]["lr"], self.settings["qat"]["lr"]
        if name is None:
            if float_lr or qat_lr:
                raise ConfigError(
                    f"float.lr and qat.lr set the module's `lr` or `learning_rate` attribute or hyperparameter, "
                    f"and {type(module).__name__} has neither. Add one and use it in configure_optimizers."
                )
            return
        lr: Any = float_lr or lightning_getattr(module, name)
        lightning_setattr(module, name, (qat_lr or lr * _QAT_LR_SHARE) if phase == "qat" else lr)

    def trainer(self, **changes: Any) -> Trainer:
        """The configured Trainer. Callbacks in `changes` come before those under `trainer.callbacks`."""
        options = {**self.settings["trainer"], **changes}
        callbacks = [*changes.get("callbacks", ())]
        with mistakes_in("trainer"):
            options.update(instantiate({key: options[key] for key in options.keys() - changes}, _convert_="all"))
            if "callbacks" in changes:
                own = instantiate({"own": self.settings["trainer"].get("callbacks") or []}, _convert_="all")["own"]
                callbacks += own.values() if isinstance(own, dict) else own
            strategy = options.get("strategy", "auto")
            on_cpu = options.get("accelerator") == "cpu" or not torch.cuda.is_available()
            if strategy in ("ddp", "fsdp2") and options.get("devices") == "auto" and on_cpu:
                options.update(accelerator="cpu", devices=2)
            make = partial(Trainer, default_root_dir=self.folder, enable_model_summary=False, logger=False)
            options.update(callbacks=callbacks, enable_checkpointing=bool(callbacks))
            if strategy == "fsdp2":
                layout = make(**{**options, "strategy": "ddp", "callbacks": []})
                options["strategy"] = ModelParallelStrategy(
                    layout.num_devices * layout.num_nodes, tensor_parallel_size=1, save_distributed_checkpoint=False
                )
            elif strategy == "ddp_spawn":
                options["strategy"] = "ddp"  # the processes are spawned once, for all phases
            return make(**options)

    def evaluator(self, **changes: Any) -> Trainer:
        """One process in float32, so that no image is counted twice and the result is the deployed model's."""
        devices = self.settings["trainer"].get("devices")
        alone = {"devices": devices[:1] if isinstance(devices, list) else 1, "num_nodes": 1, "strategy": "auto"}
        plain = {"precision": "32-true", "sync_batchnorm": False, "enable_progress_bar": False}
        return self.trainer(**{**alone, **plain, **changes})


def is_untrained(node: dict[str, Any]) -> bool:
    """Whether it is a built-in network with random weights. Of any other, that cannot be told."""
    return str(node.get("_target_")).startswith("qat.tasks.models.") and not node.get("pretrained")


def load_float_weights(module: nn.Module, path: str | Path) -> None:
    """Weights saved from the LightningModule, or from the one network in it, quantized or not."""
    state = read(Path(path).expanduser())["state_dict"]
    owners = [part for part in module.children() if next(part.parameters(), None) is not None]
    inner = len(owners) == 1 and not state.keys() & module.state_dict().keys()
    load(owners[0] if inner else module, state, quantized=False)


def is_first_process() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def learning_rate_name(module: LightningModule) -> str | None:
    """Where the module keeps its learning rate, by the convention of Lightning's learning-rate finder."""
    names = (name for name in ("lr", "learning_rate") if lightning_hasattr(module, name))
    return next((name for name in names if isinstance(lightning_getattr(module, name), float | int)), None)


def datamodule(data: LightningDataModule) -> LightningDataModule | None:
    """What a Trainer is given. None under `data=none`, where even an empty one would hide the module's own loaders."""
    return None if type(data) is LightningDataModule else data


def splits_of(module: LightningModule, data: LightningDataModule) -> list[str]:
    """Those of "val" and "test" that have both a step and a loader."""
    return [
        split
        for split, step in (("val", "validation_step"), ("test", "test_step"))
        if is_overridden(step, module) and is_overridden(f"{split}_dataloader", datamodule(data) or module)
    ]


def parameters_of(node: dict[str, Any], group: str) -> Mapping[str, inspect.Parameter]:
    with mistakes_in(f"{group}._target_"):
        check_target(node.get("_target_"), f"{group}._target_")
        return inspect.signature(get_object(node["_target_"])).parameters


def build(node: dict[str, Any], group: str) -> Any:
    check_arguments(node, group, parameters_of(node, group))
    with mistakes_in(group):
        built = instantiate(node, _convert_="all")
    refuse_other_lightning(built)
    return built


@contextmanager
def mistakes_in(what: str) -> Iterator[None]:
    """Shorten whatever is raised while the user's settings are tried out, before any training."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException | ImportError) and cause.__cause__:
            cause = cause.__cause__
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        if isinstance(cause, QatError):
            raise cause from None
        message = f"{what}: {type(cause).__name__}: {str(cause)[:600]}{failing_line(cause)}"
        raise ConfigError(f"{message}\nHYDRA_FULL_ERROR=1 shows the stack trace.") from error
