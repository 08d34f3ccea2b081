"""A plain loop's place in the schedule. It has no trainer to store that, so the model's `state_dict` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError
from qat.simulation.core import Simulation
from qat.torch_private import BatchNorm

_COUNTS = 5  # the entries before the flags of the norms


class Position:
    """What the next pass depends on. `qat.training.plain` moves it."""

    def __init__(self) -> None:
        self.total_steps = self.steps_per_epoch = 0  # 0 where the user has not told
        self.batches: list[Callable[[], Any]] = []  # from `qat.calibrate`; each runs the model on one
        self._held: list[_HeldInEval] = []
        self._rewind()

    def _rewind(self) -> None:
        self.is_stored = False  # the schedule has something to do
        self.steps, self.started, self.trains_in_float = 0, True, False
        self._loaded_flags: list[int] = []
        self.loop: Any = None  # the next `qat.step` makes one from the rest

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "batches": [], "loop": None}

    def to_tensor(self, model: nn.Module) -> Tensor:
        """Of one size throughout a run, since sharded checkpoints load in place."""
        held = {each.norm for each in self._held}
        counts = [self.steps, self.total_steps, self.steps_per_epoch, self.started, self.trains_in_float]
        return torch.tensor([*counts, *(norm in held for norm in _norms(model))], dtype=torch.int64)

    def load(self, simulation: Simulation, stored: Tensor | None) -> None:
        """Without one, as from a trainer or from format 1, counting starts here and the warm-up is over."""
        self.forget(simulation)
        if stored is None:
            return
        if stored.dtype != torch.int64 or stored.ndim != 1 or len(stored) < _COUNTS or (stored < 0).any():
            raise QatError("The stored place in the schedule is damaged. Was the state_dict cast or averaged?")
        steps, total_steps, steps_per_epoch, started, in_float, *self._loaded_flags = stored.tolist()
        self.is_stored, self.steps, self.started, self.trains_in_float = True, steps, bool(started), bool(in_float)
        # What `qat.prepare` was told comes first, so that a run can be made longer.
        self.total_steps = self.total_steps or total_steps
        self.steps_per_epoch = self.steps_per_epoch or steps_per_epoch
        simulation.trains_in_float = self.trains_in_float

    def apply(self, simulation: Simulation) -> None:
        """Freeze the norms that were stored frozen. `load` leaves the model alone, since loading may still fail."""
        flags, self._loaded_flags = self._loaded_flags, []
        if flags and len(flags) == len(norms := _norms(simulation.model)):
            self.hold(norm for norm, flag in zip(norms, flags, strict=True) if flag)

    def forget(self, simulation: Simulation) -> None:
        if self.is_stored:
            simulation.trains_in_float = False
        self.remove()
        self._rewind()

    def hold(self, norms: Iterable[nn.Module]) -> None:
        """Keep these in eval mode, also through the `model.train()` that begins each epoch."""
        self._held += map(_HeldInEval, norms)

    def remove(self) -> None:
        """Give the norms the modes that were asked for. Named as for a hook, since it is among the simulation's."""
        while self._held:
            held = self._held.pop()
            del held.norm.train
            held.norm.training = held.asked_for


class _HeldInEval:
    """Stands in for one module's `train`."""

    def __init__(self, norm: nn.Module) -> None:
        self.norm, self.asked_for = norm, norm.training
        vars(norm).update(train=self, training=False)

    def __call__(self, mode: bool = True) -> nn.Module:
        self.asked_for = mode
        return self.norm


def _norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def position_of(simulation: Simulation) -> Position:
    if "position" not in vars(simulation):
        vars(simulation)["position"] = Position()  # an attribute, as each key of the `state_dict` must be
    return vars(simulation)["position"]
