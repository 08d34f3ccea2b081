"""Weights that flip between two codes, step after step (Nagel et al., 2022): tracking, freezing and dampening."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.backends.formats import integers_of
from qat.backends.grid import split_blocks
from qat.errors import QatWarning
from qat.methods.following import WeightFollowing
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Method, Simulation
from qat.simulation.injection import Run


class _Tracked(NamedTuple):
    quantizer: WeightQuantizer
    span: slice  # of the flat state


class Oscillation(Method):
    """A weight oscillates when its level moves against its previous move. Levels count steps from the zero point."""

    level: Tensor  # NaN before the first step
    direction: Tensor
    rate: Tensor
    usual_level: Tensor
    held: Tensor
    anchor: Tensor  # the value that a held weight keeps, where it cannot keep its level

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.switches = simulation.config.methods
        self.tracked: list[_Tracked] = []
        size, weights, device = 0, simulation.quantizers.weights, simulation.quantizers.device
        for quantizer in {weight.weight_plan.tensor: weight for weight in weights if weight.source}.values():
            integers_of(quantizer.spec, "methods.oscillation")  # it takes neighbouring levels to be one step apart
            self.tracked.append(_Tracked(quantizer, slice(size, size := size + math.prod(quantizer.shape))))
        for name, dtype, blank in (
            ("level", torch.float32, math.nan),
            ("direction", torch.int8, 0),
            ("rate", torch.float32, 0),
            ("usual_level", torch.float32, 0),
            ("held", torch.bool, False),
        ):
            self.register_buffer(name, torch.full((size,), blank, dtype=dtype, device=device))
        is_anchored = self.switches.oscillation == "freeze" and any(_is_anchored(q) for q, _ in self.tracked)
        self.register_buffer("anchor", torch.zeros(size * is_anchored, dtype=torch.float32, device=device))
        self._warned = False

    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        self.level.fill_(math.nan)  # the levels of another grid say nothing about this one
        for state in (self.direction, self.rate, self.held):
            state.zero_()

    def before_step(self, simulation: Simulation) -> None:
        """Stop the learned ranges of held weights. These would move with them, and no gradient tells of that."""
        if self.switches.oscillation != "freeze":
            return
        followers = [method for method in simulation.methods if isinstance(method, WeightFollowing)]
        for quantizer, span in self.tracked:
            learner = None if quantizer.table is None else quantizer.table.learner
            if learner is not None and not _is_anchored(quantizer):
                held, scale, _ = split_blocks(
                    self.held[span].view(quantizer.view), *quantizer.parameters(), quantizer.block
                )
                holds = held.sum_to_size(scale.shape).flatten() > 0
                learner.gradient[:, quantizer.start : quantizer.start + quantizer.size].masked_fill_(holds, 0)
                for follower in followers:
                    follower.pause(quantizer, holds.any())

    def after_step(self, simulation: Simulation) -> None:
        stored = [(q, span, q.source.plain()) for q, span in self.tracked if q.source is not None]
        weights = [(q, span, tensor) for q, span, tensor in stored if tensor is not None]
        if not self._warned and any(
            q.source is None or q.source.plain() is None for q in simulation.quantizers.weights
        ):
            self._warned = True
            warnings.warn("methods.oscillation leaves out sharded and computed weights.", QatWarning, stacklevel=2)

        level, grids = self.level.clone(), []
        for quantizer, span, weight in weights:
            if quantizer.ready:
                format = quantizer.format
                x, scale, offset = _on_grid(quantizer, weight)
                steps = (x / scale - format.shift).round()
                level[span].view(x.shape).copy_(steps.clamp(format.lowest + offset, format.highest + offset))
                grids.append((quantizer, span, weight, x, scale))
        was_held = self.held.clone()
        pull = self._track(level)
        if pull is None:
            return
        for quantizer, span, weight, x, scale in grids:
            centre = (self.level[span].view(x.shape) + quantizer.format.shift) * scale
            centre = quantizer.unscaled(centre.reshape(quantizer.view), weight)
            if len(self.anchor) and _is_anchored(quantizer):
                anchor = self.anchor[span].view(centre.shape)
                centre = anchor.copy_(torch.where(was_held[span].view(centre.shape), anchor, centre))
            if weight.requires_grad:
                weight.lerp_(
                    centre.reshape(weight.shape).to(weight.dtype), pull[span].view(weight.shape).to(weight.dtype)
                )

    def _track(self, level: Tensor) -> Tensor | None:
        """Take in this step's levels. Returns the share of the way to its level that each weight is to be moved."""
        switches = self.switches
        level = torch.where(self.held, self.level, level)
        move = (level - self.level).nan_to_num(0).sign()
        self.rate.lerp_((move * self.direction < 0).float(), switches.oscillation_momentum)
        self.direction.copy_(torch.where(move != 0, move, self.direction))
        usual = self.usual_level.lerp(level, switches.oscillation_momentum)
        self.usual_level.copy_(torch.where(self.level.isnan(), level, usual))
        self.level.copy_(level)
        if switches.oscillation == "track":
            return None
        oscillates = self.rate > switches.oscillation_threshold
        if switches.oscillation == "dampen":
            return oscillates * switches.dampening
        # Of the two levels that it flips between, a weight is held at the one where it has spent more time.
        other = level - self.direction
        prefers_other = (other - self.usual_level).abs() < (level - self.usual_level).abs()
        self.level.copy_(torch.where(oscillates & ~self.held & prefers_other, other, level))
        self.held |= oscillates
        return self.held

    def statistics(self) -> dict[str, float]:
        size = max(1, len(self.rate))
        oscillating = (self.rate > self.switches.oscillation_threshold) & ~self.held
        return {"oscillating_share": int(oscillating.sum()) / size, "frozen_share": int(self.held.sum()) / size}


def _is_anchored(quantizer: WeightQuantizer) -> bool:
    """Whether the grid moves with a BatchNorm's variance. Holding a level would feed back into that, and diverge."""
    return quantizer.block is None and quantizer.weight_plan.batch_norm is not None


def _on_grid(quantizer: WeightQuantizer, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor that the range covers, its scale and its offset, in shapes that broadcast."""
    x = quantizer.scaled(weight.detach()).float()
    scale, offset = quantizer.parameters_of(x, quantizer.block) if quantizer.table is None else quantizer.parameters()
    return split_blocks(x, scale, offset, quantizer.block)
