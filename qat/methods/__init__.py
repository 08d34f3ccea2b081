"""Methods that win accuracy back. Most need only their switch in `config.methods`; see `docs/accuracy.md`."""

from __future__ import annotations

from torch import nn

from qat.methods.batchnorm import reestimate_batchnorm
from qat.methods.distillation import distillation_loss
from qat.methods.mixed_precision import BitWidths, search_bits
from qat.methods.oscillation import Oscillation
from qat.methods.teacher import set_teacher
from qat.simulation.core import simulation_of

__all__ = ["BitWidths", "distillation_loss", "reestimate_batchnorm", "search_bits", "set_teacher", "statistics"]


def statistics(model: nn.Module) -> dict[str, float]:
    """What the methods have measured, for a log. Reading it waits for the device."""
    simulation = simulation_of(model)
    trackers = [method for method in simulation.methods if isinstance(method, Oscillation)] if simulation else []
    return trackers[0].statistics() if trackers else {}
