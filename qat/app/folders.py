"""Giving each run and each sweep a folder that no other one writes to."""

import os
import warnings
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, read_write

from qat.app.exits import exit_with
from qat.errors import ConfigError, QatWarning
from qat.files import require_room

# Lightning reads the same, but takes seconds to import.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")

locks = ExitStack()  # closed when the command ends; the system frees those of a process that is killed


def launched_rank() -> int:
    """This process's place among those that torchrun or Slurm started with one command line."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def claim(config: DictConfig, kind: str) -> Path:
    """Make `hydra.KIND.dir` this command's own. One that is named after the time is always new."""
    node: Any = OmegaConf.to_container(config.hydra[kind])
    pattern, folder = str(node["dir"]).rstrip("/"), Path(str(config.hydra[kind].dir)).absolute()
    # These exit, because Hydra makes a mere warning of a callback's exception.
    try:
        if "${now:" in pattern:
            folder, suffix = _make_new(folder)
            _redirect(config, kind, pattern + suffix)
        if launched_rank() == 0:
            _lock(folder)
    except Timeout:
        exit_with(ConfigError(f"Another run is writing to {folder}. Wait for it, or give another hydra.{kind}.dir."))
    except OSError as error:
        exit_with(
            ConfigError(f"Cannot write to {folder}: {error.strerror}. Mend that, or give another hydra.{kind}.dir.")
        )
    return folder


def _make_new(folder: Path) -> tuple[Path, str]:
    """Of all the processes that make one folder at once, on any machine, only one succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    own = f"-rank{rank}" if (rank := launched_rank()) else ""
    for attempt in count(1):
        suffix = own if attempt == 1 else f"{own}-{attempt}"
        with suppress(FileExistsError):
            (made := folder.with_name(folder.name + suffix)).mkdir()
            break
    return made, suffix


def _redirect(config: DictConfig, kind: str, pattern: str) -> None:
    with read_write(config.hydra):
        config.hydra[kind].dir = pattern
        # Each job of a sweep composes its config anew, from these.
        config.hydra.overrides.hydra.append(f"hydra.{kind}.dir={QuotedString(pattern, Quote.single).with_quotes()}")


def _lock(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    require_room(folder)  # for Hydra's own files, whose failure is a stack trace
    try:
        locks.enter_context(FileLock(folder / ".lock", timeout=0))
    except NotImplementedError:
        warnings.warn(f"{folder} cannot be locked, so other runs are not kept out of it.", QatWarning, stacklevel=2)
