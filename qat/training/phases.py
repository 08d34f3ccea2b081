"""The phases of a run: float warm-up, calibration, late rounding, and the freezing of ranges and BatchNorm."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from qat.checkpoint import state
from qat.checkpoint.position import position_of
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.methods.mixed_precision import with_widths_of
from qat.methods.rounding import rounding_of
from qat.simulation.attachment import attach, detach
from qat.simulation.core import Simulation, simulation_of
from qat.simulation.injection import calibrate_eval_only
from qat.simulation.inputs import require_simulation, runs_on
from qat.training import late_rounding, operations
from qat.training.clock import Clock
from qat.training.loop import Loop
from qat.training.norms import Norms
from qat.training.outcome import Outcome

log = logging.getLogger(__name__)

# Keys of a config that say how a model is trained, and have no bearing on its grids.
_TRAINING_KEYS = ("name", "mode", "schedule", "methods", "strict")

# Models between `begin` and `release`. `qat.step` leaves their schedule to the trainer.
under_trainer: WeakSet[nn.Module] = WeakSet()


class Phases:
    """One run. A trainer calls `begin`, then `before_batch` and `after_batch` around each batch, then `end`.

    Args:
        requantize: Take only the weights of a checkpoint or model that has other grids, and do not refuse it.
    """

    def __init__(self, config: QuantConfig, requantize: bool = False) -> None:
        self.config, self.requantize = config, requantize
        self.clock: Clock | None = None
        self.started = False  # the warm-up is over
        self.rounds_late: bool | None = None  # `schedule.compensate` is still to come; None until that is known
        self.norms = Norms(config)
        self._outcome: Outcome | None = None
        self._mid_step = False  # gradients are being accumulated

    def begin(self, loop: Loop) -> None:
        """Take the model as it comes: float, calibrated, or from a checkpoint."""
        under_trainer.add(loop.model)
        simulation = self.own_simulation(loop.model)
        if simulation is not None:
            position_of(simulation).forget(simulation)
            config = with_widths_of(self.config, simulation.config).as_begun(simulation.config)
            state.reconfigure(simulation, late_rounding.going_on(config, simulation.config, self.started))
        self.started &= simulation is not None
        if self.started or not self.config.enabled or loop.progress().length_is_known:
            return
        schedule = self.config.schedule
        advice = "Set the trainer's max_steps, or give the schedule in steps."
        if schedule.start.unit == "fraction" and schedule.start.value > 0:
            raise QatError(f"schedule.start is a share of the run, but the run's length is unknown. {advice}")
        if any(point and point.unit == "fraction" for point in (schedule.freeze_ranges, schedule.freeze_batchnorm)):
            log.info("The run's length is unknown, so nothing freezes at a share of it. %s", advice)

    def before_batch(self, loop: Loop) -> None:
        """Enter the phase of the next batch. Phases change only between optimizer steps."""
        if not self.config.enabled:
            return
        now, schedule = loop.progress(), self.config.schedule
        clock = self.clock = self.clock or Clock.starting_at(now)
        if not self.started:
            if not clock.is_due(schedule.start, now) or self._mid_step:
                loop.warm_up()
                return
            loop.start(self.config, self.norms.untrained(loop.model))
            self.started = True
            log.info("Quantizing as %s from step %d.", self.config.name, now.step)

        freeze_norms, simulation = None, require_simulation(loop.model)
        if not self._mid_step:
            is_due = clock.is_due(schedule.compensate, now)
            if self.rounds_late is None and simulation.quantizers.calibrated:
                self.rounds_late = late_rounding.is_ahead(loop, simulation, self.config, is_due)
            rounding = rounding_of(simulation)
            if (
                rounding
                and rounding.has_rounded
                and not (rounding.has_trained or self._outcome or self.only_calibrates)
            ):
                self._outcome = Outcome(loop)
            if self.rounds_late and is_due:
                late_rounding.round_now(loop, simulation)
                self.rounds_late = False
            simulation.frozen = self.only_calibrates or clock.reached(schedule.freeze_ranges, now)
            freeze_norms = self.only_calibrates or clock.reached(schedule.freeze_batchnorm, now)
        self.norms.before_batch(loop, freeze_norms)
        simulation.trains_in_float = bool(self.rounds_late)

    @property
    def only_calibrates(self) -> bool:
        """Whether the trainer is to stop now, and to change no weight."""
        return self.started and self.config.mode == "calibrate"

    def after_batch(self, loop: Loop, stepped: bool = True, grad_scale: Tensor | float | None = None) -> None:
        """Move the ranges, if an optimizer has `stepped`."""
        if self.clock is None:
            return
        if self.started:
            require_simulation(loop.model).trains_in_float = False
        self._mid_step = not stepped
        if stepped:
            self.norms.agree(loop.model)
        if stepped and self.started:
            if not self.only_calibrates:
                operations.step(loop.model, grad_scale)
            if self.clock.is_over(loop.progress()):
                self._finish(loop)

    def _finish(self, loop: Loop) -> None:
        self.measure(loop)
        if self._outcome is not None:
            self._outcome.check(loop)

    def measure(self, loop: Loop) -> None:
        """Bring up to date what only eval mode uses, before an evaluation or a checkpoint that counts."""
        self.norms.measure(loop)
        simulation = simulation_of(loop.model)
        if simulation is not None and simulation.eval_only_lag and not self._mid_step:
            with loop.batches(self.config.schedule.calibration_batches) as (batches, forward):
                if batches:
                    calibrate_eval_only(simulation, runs_on(loop.model, batches, forward, "The schedule"))

    def end(self, loop: Loop) -> None:
        self._finish(loop)
        self.release(loop.model)
        if (simulation := simulation_of(loop.model)) is not None:
            simulation.quantizers.log_nonfinite()
        self.warn_if_unfinished(is_quantized=simulation is not None)

    def warn_if_unfinished(self, is_quantized: bool) -> None:
        if is_quantized and self.rounds_late:
            message = (
                "The run ended before schedule.compensate, so the weights were trained in float, and have only "
                "their nearest codes. Resume it, or set schedule.compensate=null to train quantized throughout."
            )
            warnings.warn(message, QatWarning, stacklevel=2)
        elif not is_quantized and self.config.enabled:
            message = "The run ended before schedule.start, so the model and its checkpoints are still float."
            warnings.warn(message, QatWarning, stacklevel=2)

    def release(self, model: nn.Module) -> None:
        """Hand back everything that a run holds. Also for a run that has failed."""
        under_trainer.discard(model)
        self._outcome = None
        self.norms.thaw()
        if self.started and (simulation := simulation_of(model)) is not None:
            simulation.frozen = simulation.trains_in_float = False

    def require_ranges(self, loop: Loop) -> None:
        """For an evaluation outside training."""
        simulation = self.own_simulation(loop.model)
        if self.config.enabled and (simulation is None or not simulation.quantizers.calibrated):
            loop.calibrate(self.config, loop.calibration_data)

    # Going on from earlier runs

    def state_dict(self) -> dict[str, Any]:
        run = json.dumps([self.config.mode, _grids(self.config)], sort_keys=True)
        clock = None if self.clock is None else asdict(self.clock)
        return {"run": run, "clock": clock, "started": self.started, "norms": self.norms.state_dict()}

    def load_state_dict(self, stored: dict[str, Any]) -> bool:
        """Says whether it resumes. One of another precision or mode starts a new run, with the whole schedule."""
        mode, grids = json.loads(stored["run"])
        begun = QuantConfig.from_dict(grids)  # with the keys that later releases have added
        own = self.config.as_begun(begun)
        resumes = mode == own.mode and _grids(begun) == _grids(own)
        self.clock = Clock(**stored["clock"]) if resumes and stored["clock"] else None
        self.started = resumes and stored["started"]
        if self.started:
            self.norms.load_state_dict(stored["norms"])
        return resumes

    def keeps(self, found: QuantConfig, where: str = "checkpoint") -> bool:
        """Whether quantizers made with another config serve this run."""
        wanted = with_widths_of(self.config, found).as_begun(found)
        differences = [
            *_differences(found.methods.average_bits, wanted.methods.average_bits, "methods.average_bits"),
            *_differences(_grids(found), _grids(wanted)),
        ]
        if differences and not self.requantize:
            raise QatError(
                f"The {where} is quantized as {found.name}, but this run is {self.config.name} "
                f"({'; '.join(differences[:3])}). Use its config to go on with it, or start this run from its weights "
                "with QuantizationAwareTraining(..., requantize=True)."
            )
        return not differences

    def own_simulation(self, model: nn.Module) -> Simulation | None:
        """The model's simulation, if it has one that this run can go on with. Any other is removed."""
        simulation = simulation_of(model)
        if simulation is None:
            return None
        in_warm_up = not (position_of(simulation).started or simulation.enabled)  # that of a plain loop
        if in_warm_up or not (simulation.config.enabled and self.keeps(simulation.config, "model")):
            detach(simulation)
            return None
        attach(simulation)  # The trainer may have swapped SyncBatchNorm in.
        return simulation


def _grids(config: QuantConfig) -> dict[str, Any]:
    if not config.enabled:
        return {"enabled": False}
    return {key: value for key, value in config.to_dict().items() if key not in _TRAINING_KEYS}


def _differences(found: Any, wanted: Any, key: str = "") -> Iterator[str]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for name in (name for name in found if name in wanted):
            yield from _differences(found[name], wanted[name], f"{key}.{name}" if key else name)
    elif found != wanted:
        yield f"{key} is {str(found)[:60]} there and {str(wanted)[:60]} here"
