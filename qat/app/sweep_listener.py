"""Where a sweep's jobs write, for the summary at its end."""

from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig


class SweepListener(Callback):
    """Hydra's own end-of-sweep hook is skipped when a job dies, so this only notes the folder for `qat.cli`."""

    folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.folders.append(Path(config.hydra.sweep.dir).absolute())
