"""The values that tensors had before a method rewrote them, so that the float model can still run, or come back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_BYTES = 2**30


class Originals:
    """The first `_BYTES` of them stay on their device, as do those of the block at hand. The host holds the others."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Tensor] = {}
        self.recent: list[Tensor] = []
        self._bytes = 0

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Call it before changing them."""
        for tensor in tensors:
            if tensor not in self._values:
                self._values[tensor] = tensor.detach().clone()
                self.recent.append(tensor)

    def put_away(self) -> None:
        for tensor in self.recent:
            self._bytes += tensor.nbytes
            if self._bytes > _BYTES:
                self._values[tensor] = self._values[tensor].cpu()
        self.recent = []

    @contextmanager
    def in_place(self, tensors: Iterable[Tensor] | None = None) -> Iterator[None]:
        """Inside, these tensors have their original values; by default, all have."""
        tensors = list(self._values if tensors is None else tensors)
        self._exchange(tensors)
        try:
            yield
        finally:
            self._exchange(tensors)

    def restore(self) -> None:
        self._exchange(self._values)
        self._values, self.recent = {}, []

    @torch.no_grad()
    def _exchange(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            other = self._values[tensor]
            self._values[tensor] = tensor.detach().to(other.device, copy=True)
            tensor.copy_(other)
        torch.clear_autocast_cache()
