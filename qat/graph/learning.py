"""Ranges that follow their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from qat.config import Spec
from qat.observers.base import RangeModule

_BETAS = (0.9, 0.999)


class Learner(RangeModule):
    """Adam on the logarithm of each scale, and on each offset as a share of the grid. Rows: scale, offset."""

    gradient: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor
    exact_offset: Tensor

    def __init__(self, spec: Spec, size: int, device: torch.device) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("gradient", torch.zeros(2, size, dtype=torch.float32, device=device), persistent=False)
        for name, shape in (("mean", (2, size)), ("square", (2, size)), ("steps", (size,)), ("exact_offset", (size,))):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device=device))

    def restart(self, fresh: Tensor, offset: Tensor) -> None:
        """Forget the history of the ranges that an observer has just set."""
        for state in (self.gradient, self.mean, self.square, self.steps):
            state.masked_fill_(fresh, 0)
        self.exact_offset.copy_(torch.where(fresh, offset, self.exact_offset))

    def update(self, scale: Tensor, offset: Tensor, rate: float) -> None:
        spec, gradient = self.spec, self.gradient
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
        scale.mul_(move[0].exp()).clamp_(min=spec.scale_floor)
        if spec.mapping == "affine":
            self.exact_offset.add_(move[1], alpha=spec.qmax - spec.qmin).clamp_(-spec.qmax, -spec.qmin)
            offset.copy_(self.exact_offset.round())
        gradient.zero_()
