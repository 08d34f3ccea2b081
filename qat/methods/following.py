"""Keeps a learned weight range in proportion to its weight.

Gradients move a scale by a fraction of a percent per step. Weight decay, a warm-up or new weights can be much faster.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qat import torch_private
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Method, Simulation
from qat.simulation.injection import Run

_DEVIATIONS = 6  # that a range spans when its weight first leaves zero


def _learned(simulation: Simulation) -> list[WeightQuantizer]:
    return [
        weight
        for weight in simulation.quantizers.weights
        if weight.table is not None and weight.table.learner is not None
    ]


class WeightFollowing(Method):
    norms: Tensor  # of each weight, as of the last step; -1 until its range is known
    roots: Tensor  # of each weight's number of elements

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        weights, device = _learned(simulation), simulation.quantizers.device
        self.places = {weight.name: place for place, weight in enumerate(weights)}
        self.register_buffer("norms", torch.full((len(weights),), -1.0, dtype=torch.float32, device=device))
        roots = torch.tensor([torch.Size(weight.shape).numel() ** 0.5 for weight in weights], device=device)
        self.register_buffer("roots", roots.float(), persistent=False)
        for number, table in enumerate(simulation.quantizers.tables):
            owners = [torch.full((weight.size,), i) for i, weight in enumerate(weights) if weight.table is table]
            if owners:
                self.register_buffer(f"owners_{number}", torch.cat(owners).to(device), persistent=False)

    def _measure(self, simulation: Simulation) -> Tensor:
        tensors = []
        for weight in _learned(simulation):
            tensor = None if weight.source is None else weight.source.plain()
            if tensor is None:  # only a forward pass sees it, so gradients alone move its range
                tensor = self.roots[:1]  # this norm marks it, also in checkpoints of format 1
            elif weight.block is None:  # elsewhere the multiplier is a sign
                tensor = weight.scaled(tensor)
            tensors.append(tensor.detach())
        return torch.stack(torch_private.norms(tensors, 2, dtype=_wide(tensors))).float()

    @torch.no_grad()
    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        self.norms.copy_(self._measure(simulation))

    def pause(self, weight: WeightQuantizer, condition: Tensor) -> None:
        """If `condition`, leave this weight's ranges alone in the coming step."""
        self.norms[self.places[weight.name]].masked_fill_(condition, -1)

    def after_step(self, simulation: Simulation) -> None:
        before, now = self.norms, self._measure(simulation)
        now = now.where(now.isfinite(), before)
        # Sharding or pruning may hide a weight, or show it again, between two steps.
        is_seen = (before != self.roots[0]) & (now != self.roots[0])
        growth = torch.where(is_seen & (before > 0) & (now > 0), now / before, 1.0)
        # A range that was taken from zeros clips every later value, and a clipped weight gets no gradient.
        first_width = torch.where(is_seen & (before == 0), now / self.roots * _DEVIATIONS, 0.0)
        for number, table in enumerate(simulation.quantizers.tables):
            if table.holds_weights and table.learner is not None and not (simulation.frozen or table.is_held):
                owners = self.get_buffer(f"owners_{number}")
                first_scale = first_width.take(owners) / table.format.span
                table.scale.copy_(table.format.widened(table.scale * growth.take(owners), first_scale))
                table.format.make_storable(table.scale)
                table.learner.centre(first_scale > 0, table.offset)
        self.norms.copy_(now)


def _wide(tensors: list[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
