"""Reading batches aside, with no effect on the order and the random numbers that training gets."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader


class Randomness(NamedTuple):
    """Every random stream that a step draws from: the global ones, the device's, and the loaders' own."""

    device: torch.device
    generators: Sequence[torch.Generator]

    def state(self) -> dict[str, Any]:
        """In types that load with `weights_only=True`."""
        _, keys, *numpy_rest = np.random.get_state()
        return {
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
            "python": random.getstate(),
            "numpy": [np.asarray(keys).tolist(), *numpy_rest],
            "loaders": [generator.get_state() for generator in self.generators],
        }

    def restore(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        if self.device.type == "cuda" and state["cuda"] is not None:
            torch.cuda.set_rng_state(state["cuda"], self.device)
        random.setstate(state["python"])
        keys, position, has_gauss, cached_gauss = state["numpy"]
        np.random.set_state(("MT19937", keys, position, has_gauss, cached_gauss))
        for generator, saved in zip(self.generators, state["loaders"], strict=False):
            generator.set_state(saved)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        state = self.state()
        try:
            yield
        finally:
            self.restore(state)


def generators_of(owners: Iterable[Any]) -> list[torch.Generator]:
    """Those of loaders and samplers."""
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def first_batches(loader: Iterable[Any], count: int) -> list[Any]:
    return list(itertools.islice(unstarted(loader), count))


def unstarted(loader: Iterable[Any]) -> Iterable[Any]:
    if not isinstance(loader, DataLoader):
        return loader
    # With persistent workers, a second iter() would rewind the iterator that the trainer holds.
    twin = copy.copy(loader)
    twin._iterator = None
    return twin
