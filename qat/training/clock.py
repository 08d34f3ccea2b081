"""How far a run has come, in the units of a schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from qat.config import Point

_ROUNDING = 1e-9  # 27 of 30 steps must count as 0.9


class Progress(NamedTuple):
    """A trainer's counters, each of what is finished, and its limits."""

    step: int  # of the optimizer
    max_steps: int = 0  # 0 or less for no limit, here and in `max_epochs`
    epoch: int = 0
    max_epochs: float = 0
    batch: int = 0  # in this epoch
    epoch_length: float = math.inf  # in batches
    accumulation: int = 1  # batches per step

    @property
    def length_is_known(self) -> bool:
        """A first epoch measures a loader that has no length."""
        return self.max_steps > 0 or self.max_epochs > 1 or (self.max_epochs > 0 and math.isfinite(self.epoch_length))


@dataclass
class Clock:
    """Counts from the first batch that it saw, so a run that starts from a float checkpoint starts at 0."""

    first_step: int = 0
    first_epoch: float = 0
    epoch_length: int | None = None  # in batches; measured, where the loader does not tell

    @classmethod
    def starting_at(cls, now: Progress) -> Clock:
        return cls(now.step, now.epoch + now.batch / now.epoch_length)

    def reached(self, point: Point | None, now: Progress) -> bool:
        """Whether the batch about to run lies at or after `point`."""
        if point is None:
            return False
        passed = {"step": now.step - self.first_step, "epoch": self._epochs(now), "fraction": self._fraction(now)}
        return passed[point.unit] + _ROUNDING >= point.value

    def is_due(self, point: Point | None, now: Progress) -> bool:
        """As `reached`, but a share of the run always arrives: 1.0 means the last step."""
        is_share = point is not None and point.unit == "fraction"
        after = now._replace(step=now.step + 1, batch=now.batch + now.accumulation)
        return self.reached(point, now) or (is_share and self.is_over(after))

    def is_over(self, now: Progress) -> bool:
        return self._fraction(now) + _ROUNDING >= 1

    def _epochs(self, now: Progress) -> float:
        length = self.epoch_length if math.isinf(now.epoch_length) and self.epoch_length else now.epoch_length
        return now.epoch + min(now.batch / length, 1) - self.first_epoch

    def _fraction(self, now: Progress) -> float:
        """The run ends at whichever limit comes first. With no limit, it never gets anywhere."""
        by_steps = by_epochs = 0.0
        if now.max_steps > self.first_step:
            by_steps = (now.step - self.first_step) / (now.max_steps - self.first_step)
        if now.max_epochs > self.first_epoch:
            by_epochs = self._epochs(now) / (now.max_epochs - self.first_epoch)
        return max(by_steps, by_epochs)
