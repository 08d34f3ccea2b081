"""Resuming as if the run had never stopped.

Lightning restores weights, optimizers and counters, but neither the random state nor the loader's position. It also
counts an epoch that `max_steps` cut short as finished. This file adds what is missing.
"""

from __future__ import annotations

import logging
from typing import Any

from lightning.pytorch import Trainer

from qat.integrations.lightning import private
from qat.integrations.lightning.loaders import randomness, replayable, train_loaders
from qat.quantizers.distributed import from_all_ranks

log = logging.getLogger(__name__)


class Bookmark:
    """This rank's place in the data and in its random streams."""

    def __init__(self) -> None:
        self._epoch: dict[str, Any] | None = None  # the index of the epoch under way, and the state it began with
        self._loaded: list[dict[str, Any]] = []

    def begin_epoch(self, trainer: Trainer) -> None:
        self._epoch = {"index": trainer.current_epoch, "random": randomness(trainer).state()}
        loaders = train_loaders(trainer)
        has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
        if trainer.current_epoch == 0 and has_workers and all(map(replayable, loaders)):
            # Workers drew the first epoch's order before any hook ran. Draw it again, from a state that is on record.
            with randomness(trainer).isolated():
                _rewind(trainer, self._epoch)

    def save(self, trainer: Trainer) -> list[dict[str, Any]]:
        """One entry per rank. Every rank must call this."""
        if self._epoch is None:
            return self._loaded
        own = {"epoch": self._epoch, "random": randomness(trainer).state(), **private.place(trainer)._asdict()}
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
        randomness(trainer).restore(saved["random"])
        if saved["validation_due"]:
            _draw_as_validation_does(trainer)
        loaders = train_loaders(trainer)
        if any(hasattr(loader, "state_dict") for loader in loaders):
            return  # Lightning has restored their position.
        if saved["exhausted"]:
            private.start_next_epoch(trainer, saved["epoch"]["index"], saved["inside_batch"])
        elif all(map(replayable, loaders)):
            private.reopen_epoch(trainer, saved["epoch"]["index"])
            private.fetcher(trainer).iterator = _SkipAhead(trainer, saved["epoch"], randomness(trainer).state())


def _draw_as_validation_does(trainer: Trainer) -> None:
    """Lightning skips a validation that was due when the checkpoint was written. Its loaders would have drawn seeds."""
    combined = private.combined_val_loader(trainer)
    for loader in combined.flattened if combined is not None else ():
        if replayable(loader):
            iter(loader)


def _rewind(trainer: Trainer, epoch: dict[str, Any]) -> None:
    """Start the loaders as they started in `epoch`."""
    randomness(trainer).restore(epoch["random"])
    iter(private.combined_train_loader(trainer))
    if epoch["index"] == 0:
        # Lightning makes the first epoch's iterator before the epoch starts, and all later ones after.
        randomness(trainer).restore(epoch["random"])


class _SkipAhead:
    """Stands in for the trainer's iterator until the first fetch, by when the samplers know their epoch."""

    def __init__(self, trainer: Trainer, epoch: dict[str, Any], random: dict[str, Any]) -> None:
        self.trainer, self.epoch, self.random = trainer, epoch, random

    def __next__(self) -> Any:
        seen = private.batches_begun(self.trainer)
        log.info("Reading past the %d batches of this epoch that were trained on before the stop.", seen)
        _rewind(self.trainer, self.epoch)
        loaders = private.fetcher(self.trainer).iterator = private.combined_train_loader(self.trainer)
        for _ in range(seen):
            next(loaders)
        if seen:
            randomness(self.trainer).restore(self.random)
        return next(loaders)
