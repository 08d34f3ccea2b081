"""Rounds a calibrated model's weights in place, block by block, for `methods.rounding` and `methods.compensate`."""

from __future__ import annotations

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor
from tqdm.auto import tqdm

from qat import torch_private
from qat.errors import QatError, QatWarning
from qat.methods.blocks import blocks_of, layer_depths, lineage
from qat.methods.compensation import compensate
from qat.methods.layers import Layer, layers_of, left_out
from qat.methods.learned_rounding import learn_rounding
from qat.methods.originals import Originals
from qat.methods.probing import outputs_of, relative_error
from qat.methods.streams import Streams
from qat.quantizers import distributed
from qat.simulation.core import Method, Simulation
from qat.simulation.injection import Run

logger = logging.getLogger("qat")

FEW_BITS = 4
_WORSE = 1.5  # than the noise of the nearest codes, beyond which a rounding is undone


class Rounding(Method):
    """Leaves the weights on their grids, which `methods.compensate` then holds for good.

    A weight so keeps its code until training has moved it by half a step. Left near the next code, where its float
    value may lie, it would flip with the gradients' noise, and the errors of its layer would no longer cancel.
    """

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.tables = simulation.quantizers.tables
        earlier = rounding_of(simulation)  # before the plan or the config changed
        self.has_rounded: bool = earlier is not None and earlier.has_rounded
        self.has_trained: bool = earlier is not None and earlier.has_trained  # so its weights are no float model's
        self.names = [weight.name for weight in simulation.quantizers.weights]
        self.rounded: set[str] = set() if earlier is None else earlier.rounded  # of those names
        self.has_spoken = False
        self.is_postponed = False  # the coming calibration only sets ranges

    def get_extra_state(self) -> Tensor:
        held, rounded = (table.is_held for table in self.tables), (name in self.rounded for name in self.names)
        return torch.tensor([*held, self.has_rounded, self.has_trained, *rounded])

    def set_extra_state(self, state: Tensor) -> None:
        held, rest = state.bool().tolist()[: len(self.tables)], state.bool().tolist()[len(self.tables) :]
        self.has_rounded, self.has_trained, *rounded = rest or (any(held), False)  # format 1 has only the first part
        self._note_rounded(compress(self.names, rounded))
        for table, is_held in zip(self.tables, held, strict=True):
            table.is_held = is_held

    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        insists = simulation.config.methods.compensate
        self.has_spoken = True
        is_unwanted = self.has_rounded or self.has_trained or self.is_postponed
        if any(table.is_held for table in self.tables) or (is_unwanted and not insists):
            return
        if any(map(torch_private.is_sharded, simulation.model.parameters())):
            if insists:
                raise QatError("Compensation rewrites whole weights, which FSDP lacks. Set methods.compensate=false.")
            return logger.warning("FSDP has no whole weights to round, so they get their nearest codes.")
        layers = layers_of(simulation)
        if not insists and any(parameter.requires_grad for parameter in simulation.model.parameters()):
            # What the user has frozen stays as it is: an adapter's checkpoint would not hold it.
            layers = {quantizer: layer for quantizer, layer in layers.items() if layer.parameter.requires_grad}
        done = {layer.quantizer for layer in _round_or_restore(simulation, list(layers.values()), runs)}
        for table in self.tables:
            table.is_held = any(quantizer.table is table for quantizer in done)
        self.has_rounded |= bool(done)
        self._note_rounded([*self.rounded, *(quantizer.name for quantizer in done)])
        logger.info("Compensation rounded %d of %d weights.", len(done), len(simulation.quantizers.weights))
        if left := [quantizer.name for quantizer in left_out(simulation, done)]:
            message = (
                f"methods.{'compensate' if insists else 'rounding'} leaves out {len(left)} weights, such as {left[0]}. "
                "It takes only parameters that linear layers and convolutions alone read, and that have a stored range."
            )
            warnings.warn(message, QatWarning, stacklevel=2) if insists else logger.info(message)

    def before_step(self, simulation: Simulation) -> None:
        if not simulation.config.methods.compensate:
            for table in self.tables:
                table.is_held = False
                # Block scales cannot be learned, and those of the extremes would round the weights a second time.
                table.is_settled = self.has_rounded and table.holds_weights and table.format.scale_step > 0
            if self.has_rounded:
                self._drop_gradients(simulation)
        elif not (self.has_spoken or any(table.is_held for table in self.tables)):
            message = "methods.compensate has rounded no weight: it acts in qat.calibrate. Call that before training."
            warnings.warn(message, QatWarning, stacklevel=2)
        self.has_trained = self.has_spoken = True

    def _note_rounded(self, names: Iterable[str]) -> None:
        self.rounded = set(names)
        for name in dict(self.named_buffers()):
            delattr(self, name)

    def _drop_gradients(self, simulation: Simulation) -> None:
        """On the grid, a scale's straight-through gradient says nothing, and a few percent undo the rounding."""
        for number, table in enumerate(self.tables):
            if table.holds_weights and table.learner is not None:
                if not hasattr(self, name := f"rounded_{number}"):
                    self.register_buffer(name, torch.zeros_like(table.known), persistent=False)
                    for weight in simulation.quantizers.weights:
                        if weight.table is table and weight.name in self.rounded:
                            self.get_buffer(name)[weight.start : weight.start + weight.size].fill_(True)
                table.learner.gradient.masked_fill_(self.get_buffer(name), 0)


def rounding_of(simulation: Simulation) -> Rounding | None:
    return next((method for method in getattr(simulation, "methods", ()) if isinstance(method, Rounding)), None)


def has_rounded(simulation: Simulation) -> bool:
    """Whether calibration has rewritten the model's float weights and biases."""
    return (rounding := rounding_of(simulation)) is not None and rounding.has_rounded


def is_wanted(simulation: Simulation) -> bool:
    methods = simulation.config.methods
    has_few_bits = any(weight.spec.bits <= FEW_BITS for weight in simulation.quantizers.weights)
    return methods.compensate or methods.rounding == "learned" or (methods.rounding == "compensated" and has_few_bits)


class _Judge:
    """The noise that some layers' weights, on their grids, leave in the outputs of one batch."""

    def __init__(self, simulation: Simulation, layers: list[Layer], runs: Sequence[Run]) -> None:
        self.simulation, self.changes = simulation, {layer.quantizer: layer.rounded for layer in layers}
        is_gptq = simulation.config.methods.rounding == "nearest"
        self.batches = [(run, outputs_of(simulation, run)) for run in (runs[:1] if layers and not is_gptq else ())]

    def noise(self) -> float:
        errors = (relative_error(outputs_of(self.simulation, run, self.changes), exact) for run, exact in self.batches)
        return sum(distributed.from_all_ranks(sum(errors)))


@torch.no_grad()
def _round_or_restore(simulation: Simulation, layers: list[Layer], runs: Sequence[Run]) -> list[Layer]:
    originals, tables = Originals(), simulation.quantizers.tables
    ranges = [(part, part.clone()) for table in tables for part in (table.scale, table.offset)]

    def restore() -> None:
        originals.restore()
        for part, before in ranges:
            part.copy_(before)

    try:
        with torch.inference_mode(False), torch.no_grad():
            judge = _Judge(simulation, layers, runs)
            of_nearest = judge.noise()
            done = _round(Streams(simulation, runs, {layer.quantizer for layer in layers}, originals), layers)
            of_ours = judge.noise()
    except BaseException as error:
        restore()
        if not isinstance(error, Exception) or simulation.config.methods.compensate or distributed.is_distributed():
            error.add_note("It happened while rounding the weights, which are as they were.")
            raise
        simulation.warn(
            f"The weights get only their nearest codes, since better rounding has failed with {error!r}. It runs each "
            "batch again, and each block on a copy of its arguments. methods.rounding=nearest does not try."
        )
        return []
    if of_ours <= _WORSE * of_nearest:
        return done
    restore()
    message = (
        "The weights get only their nearest codes, since rounding them block by block left more noise in the outputs: "
        f"{of_ours:.2g} of the signal, against {of_nearest:.2g}. methods.rounding=nearest does not try."
    )
    warnings.warn(message, QatWarning, stacklevel=2)
    return []


def _round(streams: Streams, layers: list[Layer]) -> list[Layer]:
    simulation, done = streams.simulation, list[Layer]()
    switches, depths = simulation.config.methods, layer_depths(simulation)
    blocks = _by_block(streams, layers, depths) if layers else {}
    for path in tqdm(blocks, "Rounding", unit="block", leave=False, disable=None, delay=2):
        streams.move_to(path, is_repeated=all(len(layer.sites) > 1 for layer in blocks[path]))
        stages: dict[int, list[Layer]] = defaultdict(list)
        for layer in blocks[path]:
            stages[depths[layer.sites[0].plan.node]].append(layer)
        rounded = [layer for depth in sorted(stages) for layer in compensate(streams, stages[depth])]
        if rounded and switches.rounding == "learned":
            is_better = learn_rounding(streams, rounded, switches.rounding_steps)
            logger.debug("Learned rounding has %s %s.", "improved" if is_better else "left", path or "the model")
        for layer in rounded:
            layer.remainders = None
        streams.originals.put_away()
        done += rounded
    return done


def _by_block(streams: Streams, layers: list[Layer], depths: dict[str, int]) -> dict[str, list[Layer]]:
    """In running order. A module that is too deep for a block serves for the layers that its own code runs."""
    nodes, blocks = streams.simulation.flow.nodes, set(blocks_of(streams.simulation, streams.called()))
    places = {key: place for place, key in enumerate(depths)}
    found: dict[str, list[Layer]] = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: places[layer.sites[0].plan.node]):
        paths = lineage(nodes[layer.sites[0].plan.node].path)
        found[next(filter(blocks.__contains__, paths), paths[-1])].append(layer)
    return found
