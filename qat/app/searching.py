"""`search.max_loss`: widening the run's precision until calibration loses no more than that of its metric."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.strategies import ParallelStrategy

from qat.app import cache
from qat.app.calls import Call, replay
from qat.app.job import Job, splits_of
from qat.app.measuring import load_phase
from qat.app.scores import Headline, evaluate
from qat.app.training import Training
from qat.config import QuantConfig
from qat.errors import ConfigError
from qat.training.search import check_search, search

log = logging.getLogger(__name__)


def is_asked(job: Job) -> bool:
    return job.settings["search"]["max_loss"] is not None and job.precision.enabled


def check(job: Job, module: LightningModule, data: LightningDataModule) -> None:
    check_search(job.precision, **job.settings["search"])
    if "val" not in splits_of(module, data):
        raise ConfigError("search.max_loss chooses on validation data. Add a validation_step and a val_dataloader.")
    if isinstance(job.trainer().strategy, ParallelStrategy):
        raise ConfigError(
            "search.max_loss runs on one device. Search there with qat.epochs=0, and then train on several with "
            "precision=THAT_RUN/precision.yaml."
        )


def widened(job: Job, data: LightningDataModule, headline: Headline, calls: list[Call]) -> QuantConfig:
    """Each trial is the run's own calibration phase, so the table's row shows what the search has measured."""
    log.info(
        f"Searching for a precision that loses at most {job.settings['search']['max_loss']:g} of val {headline.name}"
    )
    device = job.evaluator().strategy.root_device

    @contextmanager
    def calibrated(config: QuantConfig) -> Iterator[LightningModule]:
        with TemporaryDirectory(prefix=".search-", dir=job.folder) as folder:
            trial = replace(job, precision=config, folder=Path(folder))
            cache.link(job.checkpoint("float"), trial.checkpoint("float"))
            Training(trial, "", None, {}).fit("calibrated", data)
            yield load_phase(trial, data, "calibrated").to(device)

    def measure(module: Any) -> float:
        value = evaluate(job, job.evaluator(), module, data, "val")[headline.name]
        module.to(device).eval()  # Lightning hands it back on the CPU
        return value if headline.mode == "max" else -value

    model = load_phase(job, data, "float").to(device)
    found = search(model, job.precision, calibrated, measure, partial(replay, calls=calls), **job.settings["search"])
    log.info(f"\n{found}\n")
    return found.config
