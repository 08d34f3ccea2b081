"""The phases that make weights and ranges, in one process or several. Each ends in a checkpoint."""

import logging
import multiprocessing
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch.distributed
from filelock import FileLock
from lightning import Callback, Fabric, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.multiprocessing.spawn import ProcessException

import qat
from qat.app import cache, console
from qat.app.checkpoints import PhaseCheckpoint, Start, is_reusable
from qat.app.exits import Terminated, sigterm
from qat.app.job import PHASES, Job, datamodule, learning_rate_name, load_float_weights
from qat.config import Point, QuantConfig
from qat.errors import QatError
from qat.files import naming_a_full_disk
from qat.integrations.lightning import private

log = logging.getLogger(__name__)

_TITLES = {"float": "Float training", "calibrated": "Calibration", "qat": "Quantization-aware training"}


@dataclass
class Training:
    job: Job
    lineage: str  # the key of the float model
    start: Start | None
    loggers: dict[str, Logger]  # by phase
    # Called between the float phase and calibration, in a run of one process.
    choose_precision: Callable[[], QuantConfig] | None = None

    def run(self, data: LightningDataModule) -> bool:
        """Run the phases that are left. False in processes that have no part in what follows."""
        if not self._remaining():
            return True
        trainer = self.job.trainer()
        strategy = trainer.strategy
        if not isinstance(strategy, ParallelStrategy):
            self._run_phases(data)
            return True
        # Lightning would start the other ranks by repeating the command line, and with it a whole sweep.
        launched = strategy.cluster_environment and strategy.cluster_environment.creates_processes_externally
        fabric = Fabric(
            accelerator=strategy.root_device.type,
            devices=trainer.device_ids if strategy.root_device.type == "cuda" else trainer.num_devices,
            num_nodes=trainer.num_nodes,
            strategy="ddp" if launched else "ddp_spawn",
        )
        if launched:
            return bool(fabric.launch(self._run_rank))
        reasons: SimpleQueue[BaseException] = multiprocessing.get_context("spawn").SimpleQueue()
        try:
            return bool(fabric.launch(partial(self._run_spawned_rank, reasons=reasons)))
        except ProcessException:
            if reasons.empty():
                raise
        raise reasons.get()

    def _remaining(self) -> list[str]:
        done = PHASES.index(self.start.phase) + self.start.finished if self.start else 0
        return list(self.job.phases[done:])

    def _run_spawned_rank(self, fabric: Fabric, reasons: "SimpleQueue[BaseException]") -> bool:
        """PyTorch passes on only a stack trace, and that of whichever rank ends first."""
        sigterm.listen()
        try:
            with sigterm.stops(at_once=True), naming_a_full_disk(self.job.folder):
                return self._run_rank(fabric)
        except (QatError, Terminated) as error:
            reasons.put(error)
            sys.exit(1)

    def _run_rank(self, fabric: Fabric) -> bool:
        console.configure(speaking=fabric.is_global_zero)
        # Under torchrun or Slurm, each rank starts in a folder of its own.
        self.job.folder, self.start, self.lineage = fabric.broadcast((self.job.folder, self.start, self.lineage))
        self._run_phases(self.job.data(), fabric)
        fabric.barrier()
        torch.distributed.destroy_process_group()
        return fabric.is_global_zero

    def _run_phases(self, data: LightningDataModule, fabric: Fabric | None = None) -> None:
        first_rank = fabric is None or fabric.is_global_zero
        for phase in self._remaining():
            if phase == "calibrated" and self.choose_precision is not None:
                self.job.precision = self.choose_precision()
            if phase != "float":
                self.fit(phase, data)
            elif self.job.trains("float"):
                self._fit_or_reuse_float(data, fabric)
            elif first_rank:
                self._keep_float_weights(data)
            if first_rank:
                cache.link(self.job.checkpoint(phase), self.job.checkpoint("last"))
            if fabric:
                fabric.barrier()

    def _keep_float_weights(self, data: LightningDataModule) -> None:
        module = self.job.module(data)
        if source := self.job.settings["float"]["checkpoint"]:
            load_float_weights(module, source)
        log.info(f"No float training: starting from {source or 'the weights that the model was built with'}.")
        PhaseCheckpoint(self.job, "float", self.lineage).save_untrained(module)

    def _fit_or_reuse_float(self, data: LightningDataModule, fabric: Fabric | None) -> None:
        cached = cache.cache_path(self.job, f"float-{self.lineage}.ckpt")
        # A resumed phase may have begun under other settings, so that its result fits no key.
        if self.start or (fabric and not fabric.is_global_zero):
            cached = None
        if cached:
            cached.parent.mkdir(parents=True, exist_ok=True)
        # Parallel jobs wait here while the first one trains. The system frees the lock of a job that is killed.
        with FileLock(cached.with_suffix(".lock")) if cached else nullcontext():
            found = bool(cached and is_reusable(cached, self.lineage))
            if not (fabric.broadcast(found) if fabric else found):
                self.fit("float", data)
                if cached:
                    cache.link(self.job.checkpoint("float"), cached)
            elif cached:
                log.info(f"Reusing the float model {console.short_path(cached)}")
                cache.link(cached, self.job.checkpoint("float"))

    def fit(self, phase: str, data: LightningDataModule) -> None:
        job = self.job
        log.info(_TITLES[phase] + ("" if phase == "float" else f" at {job.precision.name}"))
        resumed = self.start.path if self.start and self.start.phase == phase else None
        module = job.module(data, phase)
        if phase != "float" and not resumed:
            source = job.checkpoint("float")
            load_float_weights(module, source if source.exists() else job.checkpoint("last"))
        if phase == "qat" and not learning_rate_name(module):
            log.info(f"{type(module).__name__} has no `lr` attribute to lower, so QAT uses its float learning rate.")

        config = {"float": "float", "calibrated": _calibration_only(job.precision), "qat": job.precision}[phase]
        capture = phase == "qat" and job.settings["capture"]
        if capture == "auto" and not str(job.settings["model"]["_target_"]).startswith("qat.tasks."):
            capture = False  # the forward of a user's own model may have side effects, which a graph would leave out
        checkpoints = PhaseCheckpoint(job, phase, self.lineage)
        teacher = job.teacher(data) if phase == "qat" else None
        callbacks: list[Callback] = [qat.QuantizationAwareTraining(config, capture=capture, teacher=teacher)]
        callbacks += [checkpoints.divergence, checkpoints]
        shown = phase != "calibrated" and job.settings["trainer"].get("enable_progress_bar", True)
        bar = shown and sys.stdout.isatty() and not job.sweep  # parallel jobs would draw over each other
        if shown:
            callbacks.append(TQDMProgressBar() if bar else console.EpochLines())
        trainer = job.trainer(
            callbacks=callbacks,
            logger=self.loggers.get(phase, False),
            enable_progress_bar=bar,
            **({"max_epochs": 1, "max_steps": -1} if phase == "calibrated" else job.duration(phase)),
        )
        _offer_sharding(trainer, module)
        # Each phase starts from the seed, so a reused float model gives the same result as a fresh one.
        job.seed()
        private.leave_sigterm_to_caller(trainer)
        with sigterm.stops(at_once=phase == "calibrated"):  # which has nothing to save before its end
            trainer.fit(module, datamodule=datamodule(data), ckpt_path=resumed, weights_only=True)
            checkpoints.finish(trainer)


def _calibration_only(config: QuantConfig) -> QuantConfig:
    """Without the warm-up, which would train the float model on, or outlast this phase's one epoch."""
    return replace(config, mode="calibrate", schedule=replace(config.schedule, start=Point(0, "step")))


def _offer_sharding(trainer: Trainer, module: Any) -> None:
    """Lightning leaves FSDP2 to `configure_model`. A module that has its own decides for itself."""
    if isinstance(trainer.strategy, ModelParallelStrategy) and not is_overridden("configure_model", module):
        module.configure_model = partial(_shard, module)


def _shard(module: LightningModule) -> None:
    from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

    if isinstance(module, FSDPModule):
        return
    mesh = module.device_mesh["data_parallel"]  # type: ignore[index]
    for block in _blocks(module):
        fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)
    for step in ("training_step", "validation_step"):
        register_fsdp_forward_method(module, step)


def _blocks(parent: nn.Module) -> list[nn.Module]:
    """The outermost composite layers in containers. Finer units would part a convolution from its BatchNorm."""
    containers = (nn.Sequential, nn.ModuleList)
    blocks = []
    for child in parent.children():
        composite = next(child.children(), None) is not None and next(child.parameters(), None) is not None
        if composite and isinstance(parent, containers) and not isinstance(child, (*containers, nn.ModuleDict)):
            blocks.append(child)
        else:
            blocks += _blocks(child)
    return blocks
