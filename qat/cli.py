"""`qat-train`: the Hydra app that trains, quantizes, measures and exports a model."""

import logging
import math
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from qat.app import arguments, folders
from qat.app.exits import Terminated, exit_with, sigterm
from qat.app.settings import read_settings
from qat.app.sweep_listener import SweepListener
from qat.config import get_config
from qat.config.files import CONF
from qat.errors import QatError
from qat.files import DiskFull, atomic_path, naming_a_full_disk

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's own. A mistake, a failed job or SIGTERM raises SystemExit."""
    try:
        with folders.locks, sigterm.listening():
            failed = _command(sys.argv[1:] if argv is None else argv)
    except QatError as error:
        exit_with(error)
    except Terminated as stop:
        print(f"error: {stop}", file=sys.stderr)
        raise
    if failed:
        sys.exit(1)


def _command(argv: Sequence[str]) -> int:
    """Returns the number of a sweep's jobs that failed."""
    typed = sys.argv
    try:
        # Hydra reads nothing but sys.argv.
        sys.argv = [typed[0], *arguments.rewrite(argv)]
        with sigterm.stops(at_once=True):
            hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    finally:
        sys.argv = typed
        failed = _summarize(SweepListener.folders.pop()) if SweepListener.folders else 0
    return failed


def _job(cfg: DictConfig) -> float | None:
    context = HydraConfig.get()
    folder = Path(context.runtime.output_dir)
    try:
        if context.mode != RunMode.MULTIRUN:
            return _run(cfg, folder, sweep=None)
        value = _sweep_job(cfg, folder, Path(context.runtime.cwd, context.sweep.dir))
    except QatError as error:
        exit_with(error)
    # To Optuna, NaN is a failed trial.
    return math.nan if value is None else value


def _sweep_job(cfg: DictConfig, folder: Path, sweep: Path) -> float | None:
    from qat.app.sweep_summary import ERROR

    (folder / ERROR).unlink(missing_ok=True)
    try:
        return _run(cfg, folder, sweep)
    except (Exception, Terminated) as error:
        # Hydra would end the sweep here. The summary names the job, and the exit status tells of it.
        mendable = isinstance(error, QatError | Terminated)
        reason = str(error) if mendable else f"{type(error).__name__}: {error}"
        with atomic_path(folder / ERROR) as scratch:
            scratch.write_text(f"{reason}\n\n{traceback.format_exc()}", encoding="utf-8")
        # A worker goes on after SIGTERM, since at its exit the launcher would kill others that are still saving.
        if isinstance(error, DiskFull) or (isinstance(error, Terminated) and SweepListener.folders):
            raise
        log.error(f"error: {reason}", exc_info=not mendable)
        return None


def _run(cfg: DictConfig, folder: Path, sweep: Path | None) -> float | None:
    context = HydraConfig.get()
    overrides = [str(override) for override in OmegaConf.to_container(context.overrides.task) or ()]
    settings = read_settings(cfg)
    # A precision file may name its own target, which only a deliberate choice replaces.
    deliberate = arguments.mentions(overrides, "target") or context.runtime.choices.get("target") != "onnx"
    precision = get_config(settings["precision"], target=settings.get("target") if deliberate else None)

    sigterm.listen()  # a launcher may run this in another process than `main`
    with sigterm.stops(at_once=True), naming_a_full_disk(folder):
        # Only now, so that --help and typos do not wait for Lightning to load.
        from qat.app.job import Job
        from qat.app.run import run

        return run(Job(settings, precision, folder, overrides, sweep))


def _summarize(folder: Path) -> int:
    from qat.app.sweep_summary import summarize

    text, failed = summarize(folder)
    print(text)
    return failed
