"""The range statistics that a trainer logs."""

from __future__ import annotations

import torch

from qat import methods
from qat.simulation.core import Simulation


def range_statistics(simulation: Simulation) -> dict[str, float]:
    """A fixed set of figures, whatever the model's size. This waits for the device."""
    figures = {
        "qat/ranges_frozen": float(simulation.frozen),
        "qat/nonfinite_events": float(sum(simulation.quantizers.nonfinite_steps().values())),
    }
    for part, holds_weights in (("activation", False), ("weight", True)):
        tables = [table for table in simulation.quantizers.tables if table.holds_weights == holds_weights]
        scales = torch.cat([table.scale[table.known].abs() for table in tables]) if tables else torch.empty(0)
        if scales.numel():
            values = torch.stack([scales.min(), scales.median(), scales.max()]).tolist()
            names = [f"qat/{part}_scale_{name}" for name in ("min", "median", "max")]
            figures.update(zip(names, values, strict=True))
    measured = methods.statistics(simulation.model)
    return figures | {f"qat/{name}": value for name, value in measured.items()}
