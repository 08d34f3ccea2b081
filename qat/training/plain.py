"""The schedule in a loop of the user's own, where each `qat.step` ends one step and begins the next."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qat.checkpoint import state
from qat.checkpoint.position import position_of
from qat.config import Point, QuantConfig
from qat.errors import QatWarning
from qat.methods.selection import chosen_methods
from qat.simulation.attachment import detach
from qat.simulation.core import Simulation
from qat.simulation.injection import Run
from qat.simulation.inputs import call_with, require_simulation
from qat.training import operations
from qat.training.clock import Clock, Progress
from qat.training.loop import Forward, Loop
from qat.training.phases import Phases
from qat.training.reading import Randomness, first_batches, generators_of

log = logging.getLogger(__name__)

_MOMENTS = ("start", "compensate", "freeze_ranges", "freeze_batchnorm")
_KEYWORDS = {"fraction": "total_steps", "epoch": "steps_per_epoch"}
_GIVE_BATCHES = "Pass training batches: qat.step(model, batches=loader, forward=...)."


class PlainLoop(Loop):
    def __init__(self, simulation: Simulation) -> None:
        config, self.model, self.position = simulation.config, simulation.model, position_of(simulation)
        self.phases = Phases(config if config.mode == "qat" else replace(config, mode="qat"))
        self.phases.clock, self.phases.started = Clock(), self.position.started
        if self.position.started and self.position.steps:
            self.phases.rounds_late = self.position.trains_in_float
        self.data: Iterable[Any] | None = None
        self.forward: Forward | None = None
        self._has_stepped = self._has_entered = self._has_overrun = False

        moments = {name: getattr(config.schedule, name) for name in _MOMENTS if config.enabled}
        self.moments = {name: at for name, at in moments.items() if at and (at.value or name != "start")}
        self.position.loop = self
        # Otherwise `qat.step` only moves the ranges, and the `state_dict` gets no entry.
        self.position.is_stored = config.enabled and (
            self.position.total_steps > 0 or any(map(self._knows, self.moments.values()))
        )

    @classmethod
    def of(cls, simulation: Simulation) -> PlainLoop:
        return position_of(simulation).loop or cls(simulation)

    def _knows(self, point: Point) -> bool:
        return point.unit == "step" or not point.value or getattr(self.position, _KEYWORDS[point.unit]) > 0

    # What the public functions call

    def begin(self) -> None:
        """Enter the first phase of a model that has just been prepared."""
        start = self.moments.get("start")
        self.phases.started = not (start and self._knows(start)) or Clock().is_due(start, self.progress())
        if self.position.is_stored:
            self._enter()

    def calibrate_on(self, runs: Iterator[Run]) -> None:
        """`qat.calibrate`, keeping as many of its batches as later phases will read."""
        config, position = self.phases.config, self.position
        if not position.started:
            require_simulation(self.model).enabled = True  # Alone, calibrating is post-training quantization.
        calibrates_again = self._may_round() or not position.started or require_simulation(self.model).eval_only
        count = config.schedule.calibration_batches if calibrates_again else 0
        if config.methods.reestimate_batchnorm:
            count = max(count, config.methods.reestimate_batches)
        position.batches = []
        operations.calibrate(self.model, operations.keeping(runs, position.batches, count), self._postpones)
        if position.started and not position.steps:
            self._enter()  # Only now can it tell whether the weights can be rounded late.

    def _postpones(self, simulation: Simulation) -> bool:
        """Steps in float are to come, which had better start from the float weights."""
        rounds_late = self._may_round() and self.will_round_late(self.phases.config, simulation)
        return rounds_late or not self.position.started

    def _may_round(self) -> bool:
        point = self.moments.get("compensate")
        return point is not None and self._knows(point) and self.phases.rounds_late is not False

    def step(self, grad_scale: Tensor | float | None, data: Iterable[Any] | None, forward: Forward | None) -> None:
        position = self.position
        if data is not None:
            self.data, self.forward = data, forward
        is_overrun = 0 < position.total_steps <= position.steps
        if position.is_stored and not (self._has_entered or is_overrun):
            self._enter()  # The position has been loaded.
        if not self._has_stepped:
            self._has_stepped = True
            self._tell_what_is_missing()
        if is_overrun and not self._has_overrun:
            self._has_overrun = True
            _warn(f"The schedule ended at total_steps={position.total_steps}, so these steps stay in its last phase.")
        if is_overrun or not position.is_stored:
            return operations.step(self.model, grad_scale)
        self.position.steps += 1
        self.phases.after_batch(self, grad_scale=grad_scale)
        if self.position.steps == self.position.total_steps:
            self.phases.warn_if_unfinished(is_quantized=self.phases.started)
        else:
            self._enter()

    def _enter(self) -> None:
        """The phase of the next step, and of the passes before it."""
        phases, norms = self.phases, self.phases.norms
        self._has_entered = True
        self.position.remove()
        # As the user has them, since the phases are about to put those that freeze in eval mode.
        modes = {norm: norm.training for norm in norms.modules(self.model).values()}
        phases.before_batch(self)
        self.position.started = phases.started
        self.position.trains_in_float = not phases.started or bool(phases.rounds_late)
        require_simulation(self.model).trains_in_float = self.position.trains_in_float
        if norms.frozen:
            for norm, mode in modes.items():
                norm.training = mode
            self.position.hold(modes)

    def _tell_what_is_missing(self) -> None:
        """At the first step, since a model that is only calibrated needs none of this."""
        config = self.phases.config
        for name, point in self.moments.items():
            if not self._knows(point):
                keyword = _KEYWORDS[point.unit]
                message = f"schedule.{name} has no effect. Pass {keyword}= to qat.prepare, or give it in steps."
                # Presets come with these shares, and a trainer that has no known end only logs them too.
                is_default = point == getattr(type(config.schedule), name)
                (log.info if is_default or (name, point.unit) == ("compensate", "fraction") else _warn)(message)
        if not self.position.is_stored or self._has_batches():
            return
        if not self.phases.started:
            _warn(f"schedule.start has nothing to calibrate on, so the step after it sets the ranges. {_GIVE_BATCHES}")
        if self._may_round():
            self.phases.rounds_late = False
            _warn(f"schedule.compensate has nothing to calibrate on, so nothing is rounded. {_GIVE_BATCHES}")
        if config.methods.reestimate_batchnorm:
            log.info("Without batches, the schedule does not re-estimate BatchNorm. %s", _GIVE_BATCHES)

    def _has_batches(self) -> bool:
        return self.data is not None or bool(self.position.batches)

    # What the phases call

    def progress(self) -> Progress:
        steps, length = self.position.steps, self.position.steps_per_epoch
        epoch, batch = divmod(steps, length) if length else (0, steps)
        return Progress(steps, self.position.total_steps, epoch, batch=batch, epoch_length=length or math.inf)

    def randomness(self) -> Randomness:
        device = next((tensor.device for tensor in self.model.parameters()), torch.device("cpu"))
        return Randomness(device, generators_of([self.data, getattr(self.data, "sampler", None)]))

    def training_batches(self, count: int) -> list[Any]:
        return first_batches(self.position.batches if self.data is None else self.data, count)

    def forward_for(self, batches: list[Any]) -> Forward:
        return (lambda run: run()) if self.data is None else self.forward or partial(call_with, self.model)

    def rereads_data(self) -> bool:
        return self.data is not None

    def rounding_obstacles(self, config: QuantConfig) -> Iterator[str]:
        point = config.schedule.compensate
        if point and not self._knows(point):
            yield "the length of an epoch is unknown"
        elif not self._has_batches() and Clock().is_due(point, self.progress()):
            yield "there are no batches to calibrate on by then"

    def warm_up(self) -> None:
        require_simulation(self.model).enabled = False  # It stays prepared, to carry the position.

    def start(self, config: QuantConfig, untrained_norms: Sequence[Any]) -> None:
        """Prepare anew, as a trainer does only now: the methods must start from the weights as they are."""
        earlier = require_simulation(self.model)
        detach(earlier)
        if self._has_batches():
            super().start(config, untrained_norms)
        else:
            state.install(Simulation(self.model, earlier.config, earlier.flow, earlier.plan, chosen_methods))
            require_simulation(self.model).quantizers.read_gains()
        position = position_of(require_simulation(self.model))
        vars(position).update(vars(self.position))
        self.position = position


def _warn(message: str) -> None:
    warnings.warn(message, QatWarning, stacklevel=2)
