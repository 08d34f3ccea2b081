"""Tells whether training has left a model worse than rounding had made it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qat.errors import QatWarning
from qat.intercept.recording import untouched
from qat.quantizers import distributed
from qat.simulation.injection import Run
from qat.training.loop import Loop

_BATCHES = 4
_MARGIN = 0.05  # of the loss


class Outcome:
    """The deployed model's loss on a few training batches. All ranks must make it, and `check` it."""

    def __init__(self, loop: Loop) -> None:
        with loop.batches(_BATCHES) as (batches, forward):
            steps: list[Run] = [partial(forward, batch) for batch in batches]
            self.start = _losses(loop, steps)
        self.steps = steps if self.start else []

    def check(self, loop: Loop) -> None:
        if not self.steps:
            return
        with loop.randomness().isolated():
            start, end = self.start, _losses(loop, self.steps)
        self.steps = []
        if (
            end
            and all(b > a for a, b in zip(start, end, strict=True))
            and sum(end) - sum(start) > _MARGIN * abs(sum(start))
        ):
            message = (
                f"Training has left the quantized model worse than calibration did: its loss on {len(end)} training "
                f"batches went from {sum(start) / len(start):.4g} to {sum(end) / len(end):.4g}. Train with a lower "
                "learning rate or for longer, or keep the calibrated model (mode=calibrate)."
            )
            warnings.warn(message, QatWarning, stacklevel=2)


def _losses(loop: Loop, steps: list[Run]) -> list[float]:
    """Averaged over the ranks. There are none if a step gives no loss, as a detector's does not in eval mode."""
    found = []
    for step in steps:
        with untouched(loop.model, training=False):
            torch.default_generator.manual_seed(0)  # a step may draw noise, or augment its batch
            for index in {parameter.device.index for parameter in loop.model.parameters() if parameter.is_cuda}:
                torch.cuda.default_generators[index].manual_seed(0)
            losses = distributed.from_all_ranks(_loss_in(step()))
        if None in losses:
            return []
        found.append(sum(filter(None, losses)) / len(losses))
    return found


def _loss_in(result: Any) -> float | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return float(loss.detach()) if isinstance(loss, Tensor) and loss.ndim == 0 else None
