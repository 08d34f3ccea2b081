"""A model's first calibration, which begins with the transforms, since they need real inputs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from qat import torch_private
from qat.errors import QatWarning
from qat.intercept import adapters
from qat.intercept.dataflow import PARAMETER, Dataflow
from qat.methods import equalization
from qat.methods.transforms import rotation, smoothing
from qat.methods.transforms.parts import Parts
from qat.methods.transforms.places import Junction
from qat.methods.transforms.trial import Backup, Trial
from qat.quantizers import distributed
from qat.simulation import injection
from qat.simulation.core import FIRST_BATCHES, Method, Simulation
from qat.simulation.injection import Run


def _chosen(simulation: Simulation) -> str:
    return " and ".join(f"methods.{key}" for key in ("rotate", "smooth") if getattr(simulation.config.methods, key))


class Reminder(Method):
    """Sees to the runs that have no first calibration."""

    has_spoken = False

    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        # A model whose every grid is dynamic counts as calibrated from the start.
        if not self.has_spoken and all(table.is_fixed for table in simulation.quantizers.tables):
            _transform(simulation, list(runs[:FIRST_BATCHES]), _Changes(simulation.flow))
        self.has_spoken = True

    def before_step(self, simulation: Simulation) -> None:
        if not (self.has_spoken or simulation.quantizers.calibrated):
            message = f"No weight has been changed by {_chosen(simulation)}. Call qat.calibrate before training."
            warnings.warn(message, QatWarning, stacklevel=2)
        self.has_spoken = True


class _Changes:
    """What the transforms have touched, until calibration has shown that no other op depends on it."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes: set[str] = set()
        self.backup = Backup(())

    def note(self, places: Sequence[rotation.Stream | Junction]) -> None:
        self.nodes.update(*(place.nodes for place in places))

    def intruder(self, flow: Dataflow) -> str | None:
        """An op that reads those channels or weights, or feeds those ops, and was not seen to before."""
        weights = {source for key in self.nodes for source in self.flow.sources(key) if source.startswith(PARAMETER)}
        for key in flow.nodes if self.nodes else ():
            added = set(flow.sources(key)) - set(self.flow.sources(key))
            if added and (key in self.nodes or added & (self.nodes | weights)):
                return key
        return None


def _obstacle(simulation: Simulation, first: list[Run]) -> str | None:
    if not all(distributed.from_all_ranks(bool(first))):
        return "a rank has no batch"
    if any(map(torch_private.is_sharded, simulation.model.parameters())):
        return "FSDP has sharded the weights. Calibrate before sharding"
    if any(map(adapters.is_adapter, simulation.model.modules())):
        return "PEFT saves only its adapters, and would drop changes to the weights under them. Merge them first"
    return None


@torch.no_grad()
def _transform(simulation: Simulation, first: list[Run], changes: _Changes) -> None:
    if obstacle := _obstacle(simulation, first):
        if _chosen(simulation):
            simulation.warn(f"This calibration goes without {_chosen(simulation)}, since {obstacle}.")
        return
    changes.backup = Backup(simulation.model.parameters())
    parts, switches = Parts(Trial(simulation, first[0])), simulation.config.methods
    if switches.rotate:
        streams, values = rotation.find(parts)
        changes.note([*streams, *values])
        rotation.rotate(parts, streams, values)
    if equalization.needs_data(simulation):
        parts.trial.renew()
        found = equalization.find(parts, first)
        changes.note(found)
        equalization.balance(found)
    if switches.smooth:
        parts.trial.renew()
        found = smoothing.find(parts)
        changes.note(found)
        smoothing.smooth(parts, found, first)


def calibrate_first(simulation: Simulation, runs: Iterator[Run]) -> None:
    """The weights may have been trained or loaded since `prepare`, so the methods start again at the first batch."""
    transforms = bool(_chosen(simulation)) or equalization.needs_data(simulation)
    first, changes = list[Run](), _Changes(simulation.flow)

    def starting(runs: Iterator[Run], transforms: bool) -> Iterator[Run]:
        first[:] = islice(runs, FIRST_BATCHES if transforms else 1)
        if transforms and any(distributed.from_all_ranks(bool(first))):
            _transform(simulation, first, changes)
        if first:
            simulation.before_ranges(first[0])
        yield from first
        yield from runs

    try:
        injection.calibrate(simulation, starting(runs, transforms))
    except BaseException:
        changes.backup.restore()
        raise
    if key := changes.intruder(simulation.flow):
        changes.backup.restore()
        injection.calibrate(simulation, starting(iter(list(first)), False))
        name = next(site.name for site in simulation.plan.sites if site.node == key)
        simulation.warn(
            f"Calibration has met {name} on a path that the example inputs did not take, and the transforms of the "
            f"weights would have changed its result. They are undone, and the ranges are those of {len(first)} "
            "batches. Give qat.prepare inputs that take every path, with forward= to run several."
        )
