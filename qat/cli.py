"""`qat-train`: the Hydra app that trains, quantizes, measures and exports a model."""

import logging
import math
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from qat.app import arguments
from qat.app.settings import read_settings
from qat.app.sweep_listener import SweepListener
from qat.config import get_config
from qat.config.files import CONF
from qat.errors import QatError

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's own. A mistake or a failed job raises SystemExit."""
    typed = sys.argv
    try:
        # Hydra reads nothing but sys.argv.
        sys.argv = [typed[0], *arguments.rewrite(typed[1:] if argv is None else argv)]
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    except QatError as error:
        _exit_with(error)
    finally:
        sys.argv = typed
        failed = _summarize(SweepListener.folders.pop()) if SweepListener.folders else 0
    if failed:
        sys.exit(1)


def _job(cfg: DictConfig) -> float | None:
    context = HydraConfig.get()
    folder = Path(context.runtime.output_dir)
    if context.mode != RunMode.MULTIRUN:
        try:
            return _run(cfg, folder, sweep=None)
        except QatError as error:
            _exit_with(error)

    from qat.app.sweep_summary import ERROR

    (folder / ERROR).unlink(missing_ok=True)
    try:
        value = _run(cfg, folder, Path(context.runtime.cwd, context.sweep.dir))
    except Exception as error:
        # Hydra would end the sweep here. The summary names the job, and the exit status tells of it.
        mendable = isinstance(error, QatError)
        reason = str(error) if mendable else f"{type(error).__name__}: {error}"
        (folder / ERROR).write_text(f"{reason}\n\n{traceback.format_exc()}", encoding="utf-8")
        log.error(f"error: {reason}", exc_info=not mendable)
        value = None
    # To Optuna, NaN is a failed trial.
    return math.nan if value is None else value


def _run(cfg: DictConfig, folder: Path, sweep: Path | None) -> float | None:
    context = HydraConfig.get()
    overrides = [str(override) for override in OmegaConf.to_container(context.overrides.task) or ()]
    settings = read_settings(cfg)
    # A precision file may name its own target, which only a deliberate choice replaces.
    deliberate = arguments.mentions(overrides, "target") or context.runtime.choices.get("target") != "onnx"
    precision = get_config(settings["precision"], target=settings.get("target") if deliberate else None)

    # Only now, so that --help and typos do not wait for Lightning to load.
    from qat.app.job import Job
    from qat.app.run import run

    return run(Job(settings, precision, folder, overrides, sweep))


def _summarize(folder: Path) -> int:
    from qat.app.sweep_summary import summarize

    text, failed = summarize(folder)
    print(text)
    return failed


def _exit_with(error: QatError) -> NoReturn:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        raise error
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)
