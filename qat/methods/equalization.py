"""Cross-layer equalization (Nagel et al., 2019), for weights that have one range per tensor.

Where only ops with f(s·x) = s·f(x) lie between the layers that write some channels and the layers that read them, a
channel can be divided by s in the former and multiplied by s in the latter. That evens out each layer's channels.
ReLU6 is such an op for the channels that stay below 6, which only data can tell.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.errors import QatWarning
from qat.intercept import adapters
from qat.intercept.dataflow import Node
from qat.methods.transforms.parts import Layer, Parts
from qat.methods.transforms.places import Junction, homogeneous, junctions
from qat.methods.transforms.trial import Trial, float_outputs
from qat.quantizers import distributed
from qat.simulation.core import Method, Simulation
from qat.simulation.injection import Run

logger = logging.getLogger("qat")

_SWEEPS = 20
# Of a layer's largest weight: a channel below it is as good as dead, and is not blown up further.
_LEAST_SHARE = 2.0**-6
# Other inputs take a channel further than a few batches do: up to its peak there, and this share of its rise to that.
_MARGIN = 0.5


@dataclass(frozen=True, kw_only=True)
class _Capped(Junction):
    """One that passes a ReLU6."""

    reach: Tensor  # of each channel on its way into that, as a share of 6

    def rescale(self, factors: Tensor) -> None:
        factors = torch.maximum(factors, self.reach).where(self.reach <= 1, 1.0)
        self.reach.div_(factors)
        super().rescale(factors)

    def disturb(self, powers_of_two: Tensor) -> None:
        super().rescale(powers_of_two.to(self.reach.device).clamp(min=1).where(self.reach <= 1, 1.0))


def _shares(magnitudes: Tensor, kept: tuple[int, ...]) -> Tensor:
    """Each channel's largest weight, as a share of the layer's."""
    axes = [axis for axis, size in enumerate(kept) if size == 1]
    largest = magnitudes.amax(axes).flatten()
    return (largest / largest.max()).nan_to_num(1.0).clamp(min=_LEAST_SHARE)


def _layers(junction: Junction) -> list[Layer]:
    return [part for part in junction.writers if isinstance(part, Layer)]


def _balancing_factors(junction: Junction) -> Tensor:
    outputs = [
        _shares(each.folded().abs().reshape(each.layout.view), each.layout.channels) for each in _layers(junction)
    ]
    written = torch.stack(outputs).amax(0)
    inputs = [layer.by_input(layer.folded().abs(), written) for layer in junction.readers]
    read = torch.stack([_shares(weight, factors.shape) for weight, factors in inputs]).amax(0)
    logarithm = (written / read).log() / 2
    return (logarithm - logarithm.mean()).exp()  # the layers keep their size, which the learning rate suits


def _with_relu6(node: Node) -> Iterable[int]:
    return (0,) if node.kind == "relu6" else homogeneous(node)


def _capped(parts: Parts, found: list[Junction], runs: Sequence[Run]) -> list[Junction]:
    caps = [[key for key in junction.nodes if parts.flow.is_kind(key, "relu6")] for junction in found]
    reaches = [junction.readers[0].weight.new_zeros(junction.channels, dtype=torch.float32) for junction in found]
    numbers = {key: number for number, keys in enumerate(caps) for key in keys}

    def watch(key: str, operands: list[Tensor]) -> None:
        if key in numbers and (x := operands[0]).numel():
            reach, axis = reaches[numbers[key]], 1 - _layers(found[numbers[key]])[0].weight.ndim
            if x.ndim < -axis or x.shape[axis] != len(reach):
                reach.fill_(torch.inf)
                return
            values = x.movedim(axis, 0).reshape(len(reach), -1).float()
            furthest = values.mean(1).lerp(values.amax(1), 1 + _MARGIN)
            torch.maximum(reach, furthest.nan_to_num(torch.inf) / 6, out=reach)

    for run in runs if numbers else ():
        float_outputs(parts.trial.simulation, run, watch)
    distributed.reduce([(reach, "max") for reach in reaches if numbers])
    return [
        _Capped(junction.writers, junction.readers, junction.nodes, reach=reach) if keys else junction
        for junction, keys, reach in zip(found, caps, reaches, strict=True)
        if parts.trial.shapes.keys() >= set(keys)
    ]


def needs_data(simulation: Simulation) -> bool:
    """Whether real inputs would let equalization reach further."""
    is_capped = any(node.kind == "relu6" for node in simulation.flow.nodes.values())
    return simulation.config.methods.equalize and is_capped and _has_work(simulation)


def _has_work(simulation: Simulation) -> bool:
    return any(weight.block is None for weight in simulation.quantizers.weights)


def find(parts: Parts, runs: Sequence[Run] = ()) -> list[Junction]:
    """Without `runs` on real inputs, a ReLU6 stops it."""
    found = [
        junction
        for junction in junctions(parts, _with_relu6 if runs else homogeneous)
        if _layers(junction) == junction.writers
        and any(part.is_per_tensor for part in (*junction.writers, *junction.readers))
    ]
    return parts.trial.passing(_capped(parts, found, runs))


def balance(found: list[Junction]) -> None:
    for _ in range(_SWEEPS):
        for junction in found:
            junction.rescale(_balancing_factors(junction))
    changed = {layer for junction in found for layer in (*junction.writers, *junction.readers)}
    logger.info("Equalization rescaled %d weights.", len(changed))


class Equalization(Method):
    @torch.no_grad()
    def before_ranges(self, simulation: Simulation, run: Run) -> None:
        if not _has_work(simulation):
            return
        if any(map(adapters.is_adapter, simulation.model.modules())):
            message = "Equalization leaves out a model with PEFT's adapters, whose checkpoints hold no other weights."
            return warnings.warn(message, QatWarning, stacklevel=2)
        derived = [
            quantizer.name
            for site in simulation.sites.all
            for _, quantizer in site.weights
            if site.plan.kind in ("conv", "conv_transpose", "linear") and quantizer.block is None
            if quantizer.source is None or quantizer.source.plain() is None
        ]
        if derived:
            message = f"Equalization leaves out {len(derived)} sharded or computed weights, such as {derived[0]}."
            warnings.warn(message, QatWarning, stacklevel=2)
        balance(find(Parts(Trial(simulation, run))))
