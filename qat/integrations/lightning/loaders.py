"""Reading training batches without disturbing the stream that the trainer reads."""

from __future__ import annotations

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from qat.integrations.lightning import private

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


def _generators(trainer: Trainer) -> list[torch.Generator]:
    owners = [owner for loader in train_loaders(trainer) for owner in (loader, _sampler(loader))]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def random_state(trainer: Trainer) -> dict[str, Any]:
    """Every random stream that a step draws from, in types that load with `weights_only=True`."""
    device = trainer.strategy.root_device
    _, keys, *numpy_rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": [np.asarray(keys).tolist(), *numpy_rest],
        "loaders": [generator.get_state() for generator in _generators(trainer)],
    }


def set_random_state(trainer: Trainer, state: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    random.setstate(state["python"])
    keys, position, has_gauss, cached_gauss = state["numpy"]
    np.random.set_state(("MT19937", keys, position, has_gauss, cached_gauss))
    for generator, saved in zip(_generators(trainer), state["loaders"], strict=False):
        generator.set_state(saved)


@contextmanager
def isolated_randomness(trainer: Trainer) -> Iterator[None]:
    state = random_state(trainer)
    try:
        yield
    finally:
        set_random_state(trainer, state)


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


def first_batches(loader: Iterable[Any], count: int) -> list[Any]:
    return list(itertools.islice(_unstarted(loader), count))


def first_combined(loaders: Any, count: int) -> list[Any]:
    """The first `count` batches of one loader, or of several combined as Lightning combines them."""
    if not isinstance(loaders, CombinedLoader):
        loaders = CombinedLoader(loaders, "max_size_cycle")
    twin = copy.copy(loaders)
    twin.flattened = [_unstarted(loader) for loader in loaders.flattened]
    return [batch for batch, _, _ in first_batches(twin, count)]


def _unstarted(loader: Iterable[Any]) -> Iterable[Any]:
    if not isinstance(loader, data.DataLoader):
        return loader
    # With persistent workers, a second iter() would rewind the iterator that the trainer holds.
    twin = copy.copy(loader)
    twin._iterator = None
    return twin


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
