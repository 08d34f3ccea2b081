"""What a run prints."""

import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from qat.errors import QatWarning
from qat.files import lack_of_room

log = logging.getLogger(__name__)

# Advice about choices that the run made on purpose, which would be repeated in every phase.
_NOISE = (
    r".*does not have many workers",
    r".*The number of training batches .* is smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r".*but have no logger configured",
    r"Found \d+ module\(s\) in eval mode",
    r"There is a wandb run already in progress",
)
_python_format = warnings.formatwarning


def configure(speaking: bool = True) -> None:
    # Lightning greets at length for each Trainer, and a run makes ten.
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("httpx", "httpx2", "gguf"):  # each request to the Hub, and each scratch file
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    warnings.formatwarning = _format_warning
    # Spawned ranks do not inherit Hydra's handlers.
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("qat").setLevel(logging.INFO if speaking else logging.WARNING)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handleError = partial(_raise_if_full, handler)  # type: ignore[method-assign]


def _raise_if_full(handler: logging.Handler, record: logging.LogRecord) -> None:
    """Logging would print a stack trace for every line that it cannot write, and go on."""
    if error := lack_of_room(sys.exception()):
        raise error
    type(handler).handleError(handler, record)


def _format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
    if issubclass(category, QatWarning):
        return f"warning: {message}\n"
    return _python_format(message, category, *args, **kwargs)


class EpochLines(Callback):
    """Progress for output that goes to a file, where a bar would leave thousands of lines."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics: dict[str, Any] = trainer.progress_bar_metrics or trainer.callback_metrics
        own = [(name, value) for name, value in metrics.items() if not name.startswith("qat/")]
        values = "".join(f"  {name} {float(value):.4g}" for name, value in own[:6])
        total = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        log.info(f"  epoch {trainer.current_epoch + 1}{total}  step {trainer.global_step}{values}")


def size(count: float) -> str:
    unit, name = next((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "B")) if count >= unit)
    return f"{count / unit:.1f} {name}" if unit else f"{count:.0f} B"


def short_path(path: Path) -> str:
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
