"""The `logger` group: a log for each phase, or one W&B run for them all."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from qat.app.job import PHASES, Job, build, is_first_process, parameters_of
from qat.app.results import Results
from qat.errors import ConfigError


@dataclass
class Logs:
    by_phase: dict[str, Logger] = field(default_factory=dict)
    wandb_run: Any = None

    def log_results(self, found: Results) -> None:
        if self.wandb_run is None:
            return
        for stage, figures in found["stages"].items():
            flat = {f"{part}/{key}": value for part in ("val", "test") for key, value in figures.get(part, {}).items()}
            flat |= {key: figures[key] for key in ("size_bytes", "sqnr_db") if key in figures}
            for name in [stage, "final"] if stage == found["final"] else [stage]:
                self.wandb_run.log({f"results/{name}/{key}": value for key, value in flat.items()})


@contextmanager
def open_logs(job: Job) -> Iterator[Logs]:
    node = job.settings["logger"]
    if not node or not is_first_process():
        yield Logs()
        return
    accepted = parameters_of(node, "logger")
    node = {"save_dir": str(job.folder), **node} if "save_dir" in accepted else node
    if not node["_target_"].endswith("WandbLogger"):
        versions = {phase: {"version": _unused(job, phase)} if "version" in accepted else {} for phase in PHASES}
        yield Logs({phase: build({**node, **versions[phase]}, "logger") for phase in PHASES})
        return

    run = _start_wandb(job, node)
    try:
        yield Logs({phase: WandbLogger(experiment=run, prefix=phase) for phase in PHASES}, run)
    finally:
        run.finish(exit_code=int(sys.exception() is not None))


def _unused(job: Job, phase: str) -> str:
    """CSVLogger deletes a log of the same name, which a run resumed in its own folder still wants."""
    names = (phase if attempt == 1 else f"{phase}-{attempt}" for attempt in count(1))
    return next(name for name in names if not any(job.folder.glob(f"*/{name}")))


def _start_wandb(job: Job, node: dict[str, Any]) -> Any:
    import wandb

    options = {key: value for key, value in node.items() if key != "offline"}
    if node.get("offline"):
        # WandbLogger's own switch would set an environment variable for every later job of the process.
        options.update(mode="offline", resume=None)
    if job.sweep and not options.get("group"):
        options["group"] = "-".join(job.sweep.parts[-2:])
    options.setdefault("name", " ".join(job.arguments)[:100] if job.sweep else None)
    try:
        run = build(options, "logger").experiment
    except (wandb.errors.Error, TypeError) as error:
        raise ConfigError(f"logger=wandb cannot start: {error}\nlogger.offline=true needs no account.") from error
    run.config.update({**job.settings, "precision": job.precision.to_dict()}, allow_val_change=True)
    return run
