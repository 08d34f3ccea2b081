"""Smoothing (Xiao et al., 2023; Lin et al., 2024): large channels shrink, and the weights that read them grow.

Each junction gets the factors, of a few candidates, with which rounding does its readers the least harm.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from qat.intercept.dataflow import Node
from qat.methods.transforms.parts import Layer, Norm, Parts
from qat.methods.transforms.places import Junction, attentions, homogeneous, junctions, value_heads
from qat.methods.transforms.trial import float_outputs
from qat.quantizers import distributed
from qat.quantizers.ranges import Quantizer
from qat.simulation.executor import apply_own_grid
from qat.simulation.injection import Run

logger = logging.getLogger("qat")

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_ROWS = 64  # kept of each batch
_OUTPUTS = 64  # that stand for all of a matrix, where each has ranges of its own
_LEAST_SHARE = 0.25  # of the median channel: one that these few batches left quiet is not blown up further
_WORTH = 0.9  # of the error as it is, which a candidate must get below


class _Inputs:
    """What one layer has read."""

    def __init__(self) -> None:
        self.samples: list[Tensor] = []
        self.extremes: list[Tensor] = []
        self.powers: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        rows = rows.float().nan_to_num(0.0, 0.0, 0.0)
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(len(self.samples)))[:_ROWS]
        self.samples.append(rows[chosen.to(rows.device)])
        self.extremes += rows.aminmax(dim=0)
        self.powers.append(rows.square().mean(0))


class _Reader:
    def __init__(self, parts: Parts, layer: Layer, inputs: _Inputs) -> None:
        self.layer, self.grid = layer, _grid_of(parts, layer)
        self.sample, self.extremes = torch.cat(inputs.samples), torch.stack(inputs.extremes)
        self.power = torch.stack(inputs.powers).mean(0)
        self.weight = layer.folded()
        self.largest_weights = self._by_channel(self.weight.abs()).amax(1)
        if self.weight.ndim == 2 and not layer.is_per_tensor:
            step = max(layer.channels // _OUTPUTS, 1)
            self.weight = (self.weight[::step] if layer.input_axis else self.weight[:, ::step]).contiguous()
        self.view = self.weight.shape if self.weight.ndim == 2 else layer.layout.view
        self.gains = self._by_channel(self.weight.square()).sum(1)

    def _by_channel(self, weight: Tensor) -> Tensor:
        """With one row for each input channel."""
        weight, factors = self.layer.by_input(weight, self.power)
        axes = [axis for axis, size in enumerate(factors.shape) if size > 1]
        return weight.movedim(axes, list(range(len(axes)))).reshape(len(self.power), -1)

    def error(self, factors: Tensor) -> Tensor:
        """Noise over signal in the layer's output, taking the channels as independent."""
        noise = torch.zeros_like(self.power)
        if self.grid is not None:
            x = torch.cat([self.sample, self.extremes]) / factors
            lost = (apply_own_grid(self.grid, x) - x)[: len(self.sample)] * factors
            noise += lost.square().mean(0) * self.gains
        if (quantizer := self.layer.quantizer) is not None:
            weight = torch.mul(*self.layer.by_input(self.weight, factors)).reshape(self.view)
            lost = (apply_own_grid(quantizer, weight) - weight).reshape(self.weight.shape)
            noise += self._by_channel(lost.square()).sum(1) * self.power / factors.square()
        return noise.sum() / (self.gains * self.power).sum()


def _grid_of(parts: Parts, layer: Layer) -> Quantizer | None:
    """The quantizer of a layer's input, which may be that of the op before it."""
    sources = parts.flow.nodes[layer.site.plan.node].operands[layer.slot].sources
    before = [parts.sites[source].plan for source in sources if source in parts.sites]
    indices = [layer.site.plan.inputs.get(layer.slot), *(index for s in before for index in (s.output, s.keeps))]
    return next((parts.trial.simulation.quantizers[index] for index in indices if index is not None), None)


def _passing(parts: Parts, node: Node) -> Iterable[int]:
    """A gate, as in SwiGLU, passes on the channels of the layer that it multiplies."""
    if node.kind != "mul":
        return homogeneous(node)
    return [slot for slot, operand in enumerate(node.operands) if parts.layers.keys() >= set(operand.sources)][-1:]


def find(parts: Parts) -> list[Junction]:
    values = [value_heads(parts, *attention) for attention in attentions(parts).items()]
    return parts.trial.passing(
        [
            junction
            for junction in (*junctions(parts, partial(_passing, parts)), *filter(None, values))
            # A writer with one range would pay for it. Equalization sees to those.
            if not any(part.is_per_tensor for part in junction.writers)
            and (isinstance(junction.writers[0], Norm) or not any(layer.is_per_tensor for layer in junction.readers))
            and all(layer.site.plan.node in parts.trial.shapes for layer in junction.readers)
            and any(layer.quantizer or _grid_of(parts, layer) for layer in junction.readers)
        ]
    )


def _best_factors(junction: Junction, readers: list[_Reader]) -> Tensor:
    def sizes(values: Iterable[Tensor]) -> Tensor:
        largest = junction.largest(torch.stack(list(values)).amax(0))
        return largest.clamp(min=torch.maximum(largest.median() * _LEAST_SHARE, largest.max() * 2.0**-12)).log()

    peaks = sizes(reader.extremes.abs().amax(0) for reader in readers)
    typical = sizes(reader.power.sqrt() for reader in readers)
    weights = sizes(reader.largest_weights for reader in readers)
    logarithms = [torch.zeros_like(peaks)]
    logarithms += [strength * typical for strength in _STRENGTHS[:2]]
    logarithms += [strength * peaks - (1 - strength) * weights for strength in _STRENGTHS[1:]]
    # The layers keep their size, which the learning rate suits.
    candidates = torch.stack([(each - each.mean()).nan_to_num(0.0).exp() for each in logarithms])
    errors = torch.stack([reader.error(junction.spread(each)) for each in candidates for reader in readers])
    errors = errors.view(len(candidates), -1).sum(1)
    errors[0] *= _WORTH
    return candidates[errors.nan_to_num(torch.inf).argmin()]


def smooth(parts: Parts, found: list[Junction], runs: Sequence[Run]) -> None:
    layers = {layer.site.plan.node: layer for junction in found for layer in junction.readers}
    inputs = {key: _Inputs() for key in layers}

    def watch(key: str, operands: list[Tensor]) -> None:
        if key in layers and (x := operands[layers[key].slot]).numel():
            inputs[key].add(layers[key].rows_of(x))

    for run in runs if found else ():
        float_outputs(parts.trial.simulation, run, watch)
    chosen = [
        _best_factors(junction, [_Reader(parts, layer, inputs[layer.site.plan.node]) for layer in junction.readers])
        for junction in found
    ]
    distributed.take_from_first_rank(chosen)
    for junction, factors in zip(found, chosen, strict=True):
        junction.rescale(factors)
    logger.info("Smoothing rescaled the channels in %d places.", sum(bool((each != 1).any()) for each in chosen))
