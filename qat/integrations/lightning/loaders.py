"""Reading training batches without disturbing the stream that the trainer reads."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from qat.integrations.lightning import private
from qat.integrations.lightning.packages import is_a
from qat.training.reading import Randomness, first_batches, generators_of, unstarted

# These keep no position of their own: given the random state, a second pass repeats the first.
_STATELESS_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = private.combined_train_loader(trainer)
    return [] if combined is None else combined.flattened


def replayable(loader: Any) -> bool:
    """Whether `loader` can be read again from its start, with no effect on a pass that is under way."""
    if not isinstance(loader, data.DataLoader) or hasattr(loader, "state_dict"):
        return False
    return type(_sampler(loader)) in _STATELESS_SAMPLERS and type(loader.batch_sampler) in (
        data.BatchSampler,
        type(None),
    )


def _sampler(loader: Any) -> Any:
    return private.own_sampler(getattr(loader, "sampler", None))


def randomness(trainer: Trainer) -> Randomness:
    owners = [owner for loader in train_loaders(trainer) for owner in (loader, _sampler(loader))]
    return Randomness(trainer.strategy.root_device, generators_of(owners))


class _ReadAhead:
    """Stands in for the trainer's iterator, and gives it the batches that were read early."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.waiting: deque[Any] = deque()

    def peek(self, count: int) -> list[Any]:
        while len(self.waiting) < count and (item := next(self.source, None)) is not None:
            self.waiting.append(item)
        return list(self.waiting)[:count]

    def __next__(self) -> Any:
        return self.waiting.popleft() if self.waiting else next(self.source)


def first_combined(loaders: Any, count: int) -> list[Any]:
    """The first `count` batches of one loader, or of several combined as Lightning combines them."""
    if not is_a(loaders, CombinedLoader):
        loaders = CombinedLoader(loaders, "max_size_cycle")
    twin = copy.copy(loaders)
    twin.flattened = [unstarted(loader) for loader in loaders.flattened]
    return [batch for batch, _, _ in first_batches(twin, count)]


def training_batches(trainer: Trainer, count: int) -> list[Any]:
    """Up to `count` training batches, as the loader yields them. The trainer still gets every one of its own."""
    if all(map(replayable, train_loaders(trainer))):
        return first_combined(private.combined_train_loader(trainer), int(min(count, trainer.num_training_batches)))
    # A stream may be readable only once, so borrow the batches that come next.
    fetcher, combined = private.fetcher(trainer), private.combined_train_loader(trainer)
    count = int(min(count, trainer.num_training_batches - private.batches_begun(trainer)))
    items = list(getattr(fetcher, "batches", ()))[:count]  # Lightning's own prefetch
    if len(items) < count and all(hasattr(loader, "state_dict") for loader in train_loaders(trainer)):
        # Checkpoints store their position, which must not run ahead of the trainer's.
        positions = copy.deepcopy(private.loader_positions(combined))
        items += _ReadAhead(fetcher.iterator).peek(count - len(items))
        private.set_loader_positions(combined, positions)
        iter(combined)
    elif len(items) < count:
        if not isinstance(fetcher.iterator, _ReadAhead):
            fetcher.iterator = _ReadAhead(fetcher.iterator)
        items += fetcher.iterator.peek(count - len(items))
    return [batch for batch, _, _ in items]
