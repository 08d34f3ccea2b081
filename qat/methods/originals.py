"""The values that tensors had before a method rewrote them, so that the float model can still run, or come back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Originals:
    """Those of the block at hand stay on their device. The others wait in the host's memory."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Tensor] = {}
        self._recent: list[Tensor] = []

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Call it before changing them."""
        for tensor in tensors:
            if tensor not in self._values:
                self._values[tensor] = tensor.detach().clone()
                self._recent.append(tensor)

    def put_away(self) -> None:
        for tensor in self._recent:
            self._values[tensor] = self._values[tensor].cpu()
        self._recent = []

    @contextmanager
    def in_place(self, only_recent: bool = False) -> Iterator[None]:
        """The tensors have their original values inside."""
        tensors = list(self._recent if only_recent else self._values)
        self._exchange(tensors)
        try:
            yield
        finally:
            self._exchange(tensors)

    def restore(self) -> None:
        self._exchange(self._values)
        self._values, self._recent = {}, []

    @torch.no_grad()
    def _exchange(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            other = self._values[tensor]
            self._values[tensor] = tensor.detach().to(other.device, copy=True)
            tensor.copy_(other)
        torch.clear_autocast_cache()
