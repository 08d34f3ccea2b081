"""Keeps in training the clipping that calibration chose, which a moving average of the extremes would undo."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qat.observers.base import Observer, RangeModule

_LEAST_SHARE = 0.125  # so that a range which one wild value has clipped can still grow


class Ceilings(RangeModule):
    """A step's extremes count only up to the calibrated range, which grows once they pass all that calibration saw."""

    ends: Tensor  # of each calibrated range: the lower and the upper
    shares: Tensor  # those over the extremes that calibration saw

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("ends", torch.zeros(size, 2, dtype=torch.float32, device=device))
        self.register_buffer("shares", torch.ones(size, 2, dtype=torch.float32, device=device))
        self.register_load_state_dict_pre_hook(_default_to_none)

    def restart(self, calibrator: Observer) -> None:
        """At the extremes that it has pending."""
        seen = (calibrator.pending_min <= calibrator.pending_max)[:, None]
        self.ends.copy_(_ends(calibrator.pending_min, calibrator.pending_max).where(seen, self.ends))
        self.shares.masked_fill_(seen, 1)

    def lower(self, low: Tensor, high: Tensor) -> None:
        """To these ranges, where they are narrower."""
        factors = (_ends(low, high) / self.ends).nan_to_num(1, 1, 1).clamp(max=1).where((low <= high)[:, None], 1)
        self.ends *= factors
        self.shares.mul_(factors).clamp_(min=_LEAST_SHARE)

    def apply_to(self, observer: Observer) -> None:
        low, high = observer.pending_min, observer.pending_max
        low.clamp_(min=(low * self.shares[:, 0]).clamp_(max=self.ends[:, 0]))
        high.clamp_(max=(high * self.shares[:, 1]).clamp_(min=self.ends[:, 1]))


def _ends(low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([low.clamp(max=0), high.clamp(min=0)], 1)


def _default_to_none(ceilings: Ceilings, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint without ceilings goes on as it began."""
    state.setdefault(prefix + "ends", torch.zeros_like(ceilings.ends))
    state.setdefault(prefix + "shares", torch.ones_like(ceilings.shares))
