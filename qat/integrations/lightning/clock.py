"""How far a run has come, in the units of a schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from qat.config import Point

_ROUNDING = 1e-9  # 27 of 30 steps must count as 0.9


@dataclass
class Clock:
    """Counts from the first batch that the callback saw, so a run that starts from a float checkpoint starts at 0."""

    first_step: int
    first_epoch: float
    epoch_length: int | None = None  # in batches; measured, where the loader does not tell

    @classmethod
    def starting_now(cls, trainer: Trainer, batch_idx: int) -> Clock:
        return cls(trainer.global_step, trainer.current_epoch + batch_idx / trainer.num_training_batches)

    def reached(self, point: Point | None, trainer: Trainer, batch_idx: int) -> bool:
        """Whether the batch about to run lies at or after `point`."""
        if point is None:
            return False
        if point.unit == "step":
            now: float = trainer.global_step - self.first_step
        elif point.unit == "epoch":
            now = self._epochs(trainer, batch_idx)
        else:
            now = self._fraction(trainer, trainer.global_step, batch_idx)
        return now + _ROUNDING >= point.value

    def is_due(self, point: Point | None, trainer: Trainer, batch_idx: int) -> bool:
        """As `reached`, but a share of the run always arrives: 1.0 means the last step."""
        is_share = point is not None and point.unit == "fraction"
        return self.reached(point, trainer, batch_idx) or (is_share and self._is_last_step(trainer, batch_idx))

    def _is_last_step(self, trainer: Trainer, batch_idx: int) -> bool:
        after = batch_idx + trainer.accumulate_grad_batches
        return self._fraction(trainer, trainer.global_step + 1, after) + _ROUNDING >= 1

    def is_over(self, trainer: Trainer, batch_idx: int) -> bool:
        """Whether the batch that has just run was the last of the run."""
        return self._fraction(trainer, trainer.global_step, batch_idx + 1) + _ROUNDING >= 1

    def _epochs(self, trainer: Trainer, batch_idx: int) -> float:
        length = trainer.num_training_batches
        if math.isinf(length):
            length = self.epoch_length or length
        return trainer.current_epoch + min(batch_idx / length, 1) - self.first_epoch

    def _fraction(self, trainer: Trainer, step: int, batch_idx: int) -> float:
        """The run ends at whichever limit comes first. With no limit, it never gets anywhere."""
        by_steps = by_epochs = 0.0
        if trainer.max_steps > self.first_step:
            by_steps = (step - self.first_step) / (trainer.max_steps - self.first_step)
        if trainer.max_epochs is not None and trainer.max_epochs > self.first_epoch:
            by_epochs = self._epochs(trainer, batch_idx) / (trainer.max_epochs - self.first_epoch)
        return max(by_steps, by_epochs)


def length_is_known(trainer: Trainer) -> bool:
    epochs = trainer.max_epochs or -1
    return trainer.max_steps > 0 or epochs > 1 or (epochs == 1 and math.isfinite(trainer.num_training_batches))
