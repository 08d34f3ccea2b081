"""Notices that training has turned a model's weights NaN, without waiting for the device."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private

_WATCHED = 4
_SMALL = 1 << 16


class NanWatch:
    """A NaN loss reaches every weight that trains, so a few small ones from all over the model tell."""

    def __init__(self) -> None:
        self._watched: list[Tensor] = []
        self._total: Tensor | None = None  # on the host, where the device writes it once it gets there
        self._was_finite = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of pinned memory is not pinned

    def has_just_seen_nan(self, model: nn.Module) -> bool:
        """Call it after each step, without gradients. On a GPU, the answer may be a step or two late."""
        if self._total is None:
            trained: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
            small = [weight for weight in trained if weight.numel() <= _SMALL] or trained[-1:]
            self._watched = small[:: max(1, math.ceil(len(small) / _WATCHED))]
            self._total = torch.zeros((), device="cpu", pin_memory=any(weight.is_cuda for weight in self._watched))
        parts = [weight.to_local() if torch_private.is_sharded(weight) else weight for weight in self._watched]  # type: ignore[attr-defined]
        if parts:
            values = torch.cat([part.flatten() for part in parts if part.device == parts[0].device])
            self._total.copy_(values.real.sum(dtype=torch.float32), non_blocking=True)
        was_finite, self._was_finite = self._was_finite, math.isfinite(self._total.numpy())
        return was_finite and not self._was_finite
