"""Resuming as if the run had never stopped.

Lightning restores weights, optimizers and counters, but neither the random state nor the loader's position. It also
counts an epoch that `max_steps` cut short as finished. This file adds what is missing.
"""

from __future__ import annotations

import logging
from typing import Any

from lightning.pytorch import Trainer

from qat.integrations.lightning.loaders import (
    isolated_randomness,
    random_state,
    replayable,
    set_random_state,
    train_loaders,
)
from qat.quantizers.distributed import from_all_ranks

log = logging.getLogger(__name__)


class Bookmark:
    """This rank's place in the data and in its random streams."""

    def __init__(self) -> None:
        self._epoch: dict[str, Any] | None = None  # the index of the epoch under way, and the state it began with
        self._loaded: list[dict[str, Any]] = []

    def begin_epoch(self, trainer: Trainer) -> None:
        self._epoch = {"index": trainer.current_epoch, "random": random_state(trainer)}
        loaders = train_loaders(trainer)
        has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
        if trainer.current_epoch == 0 and has_workers and all(map(replayable, loaders)):
            # Workers drew the first epoch's order before any hook ran. Draw it again, from a state that is on record.
            with isolated_randomness(trainer):
                _rewind(trainer, self._epoch)

    def save(self, trainer: Trainer) -> list[dict[str, Any]]:
        """One entry per rank. Every rank must call this."""
        if self._epoch is None:
            return self._loaded
        loop = trainer.fit_loop.epoch_loop
        batches: Any = loop.batch_progress  # its trackers count more than their declared type says
        inside_batch = batches.total.completed < batches.total.processed
        fetcher = trainer.fit_loop._data_fetcher
        own = {
            "epoch": self._epoch,
            "random": random_state(trainer),
            "inside_batch": inside_batch,
            "validation_due": inside_batch and fetcher is not None and loop._should_check_val_fx(fetcher),
            "exhausted": batches.is_last_batch or batches.current.processed >= trainer.num_training_batches,
        }
        return [own] if trainer.world_size == 1 else from_all_ranks(own)

    def load(self, saved: list[dict[str, Any]]) -> None:
        self._epoch, self._loaded = None, saved

    def resume(self, trainer: Trainer) -> None:
        """Go to the place that was loaded, if there is one. For `on_train_start`."""
        loaded, self._loaded = self._loaded, []
        if len(loaded) != trainer.world_size:
            return  # With another number of ranks, the data is dealt differently anyway.
        saved = loaded[trainer.global_rank]
        self._epoch = saved["epoch"]
        set_random_state(trainer, saved["random"])
        if saved["validation_due"]:
            _draw_as_validation_does(trainer)
        loaders = train_loaders(trainer)
        if any(hasattr(loader, "state_dict") for loader in loaders):
            return  # Lightning has restored their position.
        if saved["exhausted"]:
            _start_next_epoch(trainer, saved)
        elif all(map(replayable, loaders)):
            _reopen_epoch(trainer, saved)


def _draw_as_validation_does(trainer: Trainer) -> None:
    """Lightning skips a validation that was due when the checkpoint was written. Its loaders would have drawn seeds."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    for loader in loop._combined_loader.flattened if loop._combined_loader is not None else ():
        if replayable(loader):
            iter(loader)


def _count_epochs(trainer: Trainer, started: int, finished: int) -> None:
    progress: Any = trainer.fit_loop.epoch_progress
    for tracker in (progress.total, progress.current):
        tracker.ready = tracker.started = started
        tracker.processed = tracker.completed = finished


def _start_next_epoch(trainer: Trainer, saved: dict[str, Any]) -> None:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if saved["inside_batch"]:
        epoch_loop.batch_progress.increment_completed()
        epoch_loop._batches_that_stepped += 1
    elif fit_loop.restarted_mid_epoch:
        return  # Saved after the epoch's last validation: Lightning ends the epoch itself.
    _count_epochs(trainer, started=saved["epoch"]["index"] + 1, finished=saved["epoch"]["index"] + 1)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()  # No longer "restarting", so the epoch begins like any other.


def _reopen_epoch(trainer: Trainer, saved: dict[str, Any]) -> None:
    _count_epochs(trainer, started=saved["epoch"]["index"] + 1, finished=saved["epoch"]["index"])
    trainer.fit_loop.restarting = True
    trainer.fit_loop.update_restart_stage()
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.iterator = _SkipAhead(trainer, saved["epoch"], random_state(trainer))


def _rewind(trainer: Trainer, epoch: dict[str, Any]) -> None:
    """Start the loaders as they started in `epoch`."""
    set_random_state(trainer, epoch["random"])
    loaders: Any = trainer.fit_loop._combined_loader
    iter(loaders)
    if epoch["index"] == 0:
        # Lightning makes the first epoch's iterator before the epoch starts, and all later ones after.
        set_random_state(trainer, epoch["random"])


class _SkipAhead:
    """Stands in for the trainer's iterator until the first fetch, by when the samplers know their epoch."""

    def __init__(self, trainer: Trainer, epoch: dict[str, Any], random: dict[str, Any]) -> None:
        self.trainer, self.epoch, self.random = trainer, epoch, random

    def __next__(self) -> Any:
        loop: Any = self.trainer.fit_loop
        seen = loop.epoch_loop.batch_progress.current.ready
        log.info("Reading past the %d batches of this epoch that were trained on before the stop.", seen)
        _rewind(self.trainer, self.epoch)
        loaders = loop._data_fetcher.iterator = loop._combined_loader
        for _ in range(seen):
            next(loaders)
        if seen:
            set_random_state(self.trainer, self.random)
        return next(loaders)
