"""What is done to a model, whatever the phase: preparing it, calibrating it, and moving its ranges."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat.checkpoint import state
from qat.config import QuantConfig
from qat.errors import QatError
from qat.fake_quantize import FakeQuantize
from qat.intercept.recording import tensors_in, untouched
from qat.methods.mixed_precision import spend_budget
from qat.methods.rounding import rounding_of
from qat.methods.selection import chosen_methods
from qat.methods.transforms.calibration import calibrate_first
from qat.report.guard import Guard
from qat.simulation import injection
from qat.simulation.attachment import detach
from qat.simulation.core import FIRST_BATCHES, Simulation, simulation_of
from qat.simulation.injection import Run
from qat.simulation.inputs import require_simulation
from qat.torch_private import BatchNorm

logger = logging.getLogger("qat")

_FOR_ROUNDING = 512, 2**30  # batches and bytes, since a user may calibrate on a whole data set

Postpones = Callable[[Simulation], bool]


@contextmanager
def preparing(model: nn.Module, config: QuantConfig, run: Run) -> Iterator[Simulation]:
    """Gives the new simulation before any method has changed a weight. If anything fails, the model stays float."""
    simulation = injection.inject(model, config, run, chosen_methods)
    try:
        state.add_hooks(simulation)
        yield simulation
        if simulation.enabled or not config.enabled:  # After a warm-up, the model is prepared again.
            simulation.before_ranges(run)
    except BaseException:
        detach(simulation)
        raise


def calibrate(root: nn.Module, runs: Iterator[Run], postpones: Postpones | None = None) -> None:
    """`postpones` says, once the ranges are set, whether `methods.rounding` is to leave the weights as they are."""
    own = [module for module in root.modules() if isinstance(module, FakeQuantize)]
    simulation = simulation_of(root) if own else require_simulation(root)
    kept: list[Run] = []
    if simulation is not None and simulation.config.methods.keeps_batches:
        runs = keeping(runs, kept, math.inf)
    elif simulation is not None:
        runs = keeping(runs, kept, *(_FOR_ROUNDING if rounding_of(simulation) else (FIRST_BATCHES,)))
    with ExitStack() as stack:
        for quantizer in own:
            stack.enter_context(quantizer.calibrating())
        runs = _keeping_buffers(own, runs) if own else runs
        if simulation is None or not simulation.config.enabled:
            for run in runs if own else ():
                with untouched(root, training=False):
                    run()
        else:
            _note_untrained_norms(simulation)
            (injection.calibrate if simulation.quantizers.calibrated else calibrate_first)(simulation, runs)
            guard = Guard(simulation, kept[0] if kept else None)
            if simulation.config.methods.average_bits is not None:
                spend_budget(simulation, kept)
            if (rounding := rounding_of(simulation)) is not None:
                rounding.is_postponed = postpones is not None and postpones(simulation)
            for method in simulation.methods:
                method.after_calibration(simulation, kept)
            simulation.watch.settle(simulation.quantizers.tables)
            guard.check()


def _note_untrained_norms(simulation: Simulation) -> None:
    variances = [weight.norm.variance for weight in simulation.quantizers.folded if weight.norm]
    variances = [each for each in variances if isinstance(each.module, BatchNorm) and each.module.training]
    if variances and all(bool((variance.whole() == 1).all()) for variance in variances):
        logger.warning(
            "This model's BatchNorm layers have never been trained, so eval mode shows calibration other values than "
            "training will see. To train from scratch, leave out qat.calibrate: the first step then sets the ranges."
        )


def keeping(runs: Iterator[Run], kept: list[Run], count: float, room: float = math.inf) -> Iterator[Run]:
    """Keeps up to `count`, but beyond the first few no more than fill `room` bytes."""
    for run in runs:
        if len(kept) < count and (room > 0 or len(kept) < FIRST_BATCHES):
            kept.append(run)
            room -= sum(x.numel() * x.element_size() for x in tensors_in(getattr(run, "args", ())[-1:]))
        yield run


def _keeping_buffers(modules: list[FakeQuantize], runs: Iterator[Run]) -> Iterator[Run]:
    """Calibration puts a model's buffers back after each batch, but what these have observed is to stay."""
    kept: list[tuple[Tensor, Tensor]] = []

    def run_and_keep(run: Run) -> Any:
        result = run()
        kept[:] = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
        return result

    for run in runs:
        yield partial(run_and_keep, run)
        with torch.no_grad():
            for buffer, value in kept:
                buffer.copy_(value)


def step(model: nn.Module, grad_scale: Tensor | float | None) -> None:
    simulation = simulation_of(model)
    own = simulation.fake_quantizers if simulation else [m for m in model.modules() if isinstance(m, FakeQuantize)]
    if simulation is not None and simulation.enabled and simulation.config.methods.average_bits is not None:
        raise QatError("methods.average_bits chooses the widths in qat.calibrate. Call that before training.")
    if simulation is not None or not own:
        require_simulation(model).step(grad_scale)
    for quantizer in own:
        quantizer.commit()
