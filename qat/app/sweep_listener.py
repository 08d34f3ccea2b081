"""What happens before Hydra writes anything for a run or a sweep."""

from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from qat.app.folders import claim, launched_rank


class SweepListener(Callback):
    """Claims the folder of a run or a sweep."""

    # For `qat.cli` to summarize: Hydra's own end-of-sweep hook is skipped when a job dies.
    folders: ClassVar[list[Path]] = []

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        claim(config, "run")

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = claim(config, "sweep")
        if launched_rank() == 0:
            self.folders.append(folder)
