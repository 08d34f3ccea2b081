"""Each quantizer's range over training, kept in a fixed space and saved with the model."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qat import torch_private
from qat.simulation.core import Method, Simulation

_SLOTS = 64


class Course(NamedTuple):
    """One quantizer's range over training."""

    steps: list[int]
    low: list[float]
    high: list[float]


class RangeHistory(Method):
    """Snapshots at evenly spaced steps. When the slots are full, every other one goes and the spacing doubles.

    The steps are counted on the host, so none waits for the device, and most launch nothing.
    """

    snapshots: Tensor  # [slot, low or high, quantizer]; both are 0 while a range is unknown

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        count = sum(len(table.sizes) for table in simulation.quantizers.tables)
        self.steps = 0
        device = simulation.quantizers.device
        self.register_buffer("snapshots", torch.zeros(_SLOTS, 2, count, dtype=torch.float32, device=device))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps = int(state)

    def after_step(self, simulation: Simulation) -> None:
        if simulation.quantizers.is_capturing():
            return  # each replay would write to the slot of the step that was captured
        spacing = _spacing(self.steps)
        slot, remainder = divmod(self.steps, spacing)
        if remainder == 0:
            if self.steps and spacing != _spacing(self.steps - 1):
                self.snapshots[:slot] = self.snapshots[::2].clone()
            self.snapshots[slot] = self._now(simulation)
        self.steps += 1

    def _now(self, simulation: Simulation) -> Tensor:
        """The lowest and highest value that each quantizer's ranges reach."""
        tables = simulation.quantizers.tables
        lows, highs = [], []
        for table in tables:
            low, high = table.format.limits(table.scale, table.offset)
            lows += (low * table.known).neg_().split(table.sizes)
            highs += (high * table.known).split(table.sizes)
        ends = torch.stack(torch_private.maxima(lows + highs)).view(2, -1)
        ends[0].neg_()
        return ends

    def courses(self, simulation: Simulation) -> dict[str, Course]:
        steps = [*range(1, self.steps, _spacing(self.steps - 1)), self.steps]
        values = torch.cat([self.snapshots[: len(steps) - 1], self._now(simulation)[None]]).permute(2, 0, 1).tolist()
        names = [q.name for table in simulation.quantizers.tables for q in simulation.quantizers if q.table is table]
        courses = {}
        for name, pairs in zip(names, values, strict=True):
            known = [(step, low, high) for step, (low, high) in zip(steps, pairs, strict=True) if low < high]
            if len(known) > 1:
                courses[name] = Course(*map(list, zip(*known, strict=True)))
        return courses


def _spacing(step: int) -> int:
    """The least power of two at which the steps from 0 to this one fit the slots."""
    return 1 << (step // _SLOTS).bit_length()


def courses(simulation: Simulation) -> dict[str, Course]:
    """By quantizer; empty for a model that has not trained."""
    history = next((method for method in simulation.methods if isinstance(method, RangeHistory)), None)
    return history.courses(simulation) if history is not None and history.steps else {}
