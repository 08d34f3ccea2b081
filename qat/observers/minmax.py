"""Observers that look at extremes only, and the one that looks at nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from qat.config.schema import Spec
from qat.errors import ConfigError
from qat.observers.base import Observer


class MinMaxObserver(Observer):
    """The range covers every finite value seen."""

    def fold(self) -> None:
        self.min_val.clamp_(max=self.pending_min)
        self.max_val.clamp_(min=self.pending_max)


class PerChannelMinMaxObserver(MinMaxObserver):
    """Min-max with one range per index of `axis`."""

    def __init__(self, *, axis: int | None = 0, **kwargs: Any) -> None:
        super().__init__(axis=axis, **kwargs)


class MovingAverageMinMaxObserver(Observer):
    """The range is a moving average of each step's extremes, in which the newest has the weight `momentum`."""

    def __init__(self, *, momentum: float = 0.05, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < momentum <= 1:
            raise ConfigError(f"momentum is {momentum!r}; it must be above 0 and at most 1.")
        self.momentum = momentum

    @classmethod
    def from_spec(cls, spec: Spec, **kwargs: Any) -> Self:
        return super().from_spec(spec, momentum=spec.momentum, **kwargs)

    def fold(self) -> None:
        known, seen = self.known(), self.pending_min <= self.pending_max
        for state, newest in ((self.min_val, self.pending_min), (self.max_val, self.pending_max)):
            moved = torch.where(known, state.lerp(newest, self.momentum), newest)
            state.copy_(torch.where(seen, moved, state))


class FixedObserver(Observer):
    """Always gives the same scale and zero point, as for a sigmoid whose output grid the hardware dictates."""

    def __init__(self, *, scale: float, zero_point: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < scale < math.inf:
            raise ConfigError(f"scale is {scale!r}; it must be finite and above 0.")
        if not self.qmin <= zero_point <= self.qmax:
            raise ConfigError(f"zero_point is {zero_point!r}; it must lie in [{self.qmin}, {self.qmax}].")
        self.scale, self.zero_point = scale, zero_point
        self.allocate(1)
        self.shape = ()

    @classmethod
    def from_spec(cls, spec: Spec, **kwargs: Any) -> Self:
        return super().from_spec(spec, scale=spec.scale, zero_point=spec.zero_point, **kwargs)

    def blocks_for(self, shape: Sequence[int]) -> None:
        return None

    def observe(self, x: Tensor) -> None:
        pass

    def fold(self) -> None:
        pass

    def known(self) -> Tensor:
        return torch.ones_like(self.min_val, dtype=torch.bool)

    def qparams(self) -> tuple[Tensor, Tensor]:
        return torch.full_like(self.min_val, self.scale), torch.full_like(self.min_val, self.zero_point)
