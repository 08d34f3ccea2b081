"""Ranges that follow their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qat.backends.formats import NumberFormat
from qat.observers.base import RangeModule

_BETAS = (0.9, 0.999)
_LEAST_DECAY = 0.02
_OF_OFFSETS = ("exact_offset", "offset_rate")


class Learner(RangeModule):
    """Adam on the logarithm of each scale, and on each offset as a share of the grid.

    Its tensors have a row for the scales and, where the grid is affine, one for the offsets.
    """

    gradient: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor
    exact_offset: Tensor
    offset_rate: Tensor  # relative to the scale's

    def __init__(self, format: NumberFormat, size: int, device: torch.device) -> None:
        super().__init__()
        self.format = format
        self.decay_steps = 0  # methods.range_lr_decay
        self.register_buffer("gradient", torch.zeros(2, size, dtype=torch.float32, device=device), persistent=False)
        self.is_affine = format.mapping == "affine"
        for name in ("mean", "square"):
            self.register_buffer(name, torch.zeros(1 + self.is_affine, size, dtype=torch.float32, device=device))
        for name in ("steps", *(_OF_OFFSETS if self.is_affine else ())):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float32, device=device))
        self.register_load_state_dict_pre_hook(_drop_unused)

    def restart(self, fresh: Tensor, offset: Tensor) -> None:
        """Forget the history of the ranges that an observer has just set."""
        for state in (self.gradient, self.mean, self.square, self.steps):
            state.masked_fill_(fresh, 0)
        if not self.is_affine:
            return
        self.exact_offset.copy_(torch.where(fresh, offset, self.exact_offset))
        # Data of one sign, as after a ReLU, has nothing to gain from another offset, and a level to lose.
        two_sided = (offset > -self.format.highest) & (offset < -self.format.lowest)
        self.offset_rate.copy_(torch.where(fresh, two_sided * self.format.span, self.offset_rate))

    def centre(self, chosen: Tensor, offset: Tensor) -> None:
        """Put zero in the middle of the chosen ranges."""
        if self.is_affine:
            for state in (offset, self.exact_offset):
                state.masked_fill_(chosen, -math.floor(self.format.middle))
            self.offset_rate.masked_fill_(chosen, self.format.span)

    def update(self, scale: Tensor, offset: Tensor, rate: float) -> None:
        format, gradient = self.format, self.gradient[: len(self.mean)]
        gradient[0] *= scale
        # A site that did not run has no gradient, and an overflow under fp16 gives no usable one.
        active = gradient.isfinite().all(0) & (gradient[0] != 0)
        gradient.masked_fill_(~active, 0)
        self.steps += active
        self.mean.lerp_(gradient, active * (1 - _BETAS[0]))
        self.square.lerp_(gradient.square(), active * (1 - _BETAS[1]))
        steps = self.steps.clamp(min=1)
        spread = (self.square / (1 - _BETAS[1] ** steps)).sqrt() + 1e-20
        move = self.mean / spread * (active * -rate / (1 - _BETAS[0] ** steps))
        if self.decay_steps:
            # The run's length is unknown here. Large first steps suit a short one, and their decay a long one.
            move *= (1 + steps / self.decay_steps).rsqrt().clamp(min=_LEAST_DECAY)
        format.make_storable(scale.mul_(move[0].exp()))
        if self.is_affine:
            self.exact_offset.addcmul_(move[1], self.offset_rate).clamp_(-format.highest, -format.lowest)
            offset.copy_(self.exact_offset.round())
        self.gradient.zero_()


def _drop_unused(learner: Learner, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Format 1 stored the offsets' state for symmetric grids too."""
    if not learner.is_affine:
        for name in _OF_OFFSETS:
            state.pop(prefix + name, None)
        state.update({prefix + name: state[prefix + name][:1] for name in ("mean", "square") if prefix + name in state})
