"""The layers whose weights can be rounded in place."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.intercept.dataflow import PARAMETER
from qat.intercept.scopes import module_path
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer
from qat.simulation.sites import Site


@dataclass(eq=False)
class Layer:
    quantizer: WeightQuantizer
    parameter: Tensor  # that the weight lies in
    sites: list[Site]
    bias: Tensor | None  # that this layer alone adds, or the mean that its folded BatchNorm takes off
    place: tuple[tuple[int, ...], int] | None = None  # the weight's strides and offset, once a pass has read it
    groups: int = 1
    remainders: Tensor | None = None  # how far each weight would move if it alone could leave the grid

    @property
    def weight(self) -> Tensor:
        assert self.place is not None
        return self.parameter.as_strided(self.quantizer.shape, *self.place)

    @property
    def width(self) -> int:
        """How many inputs each output has."""
        return math.prod(self.quantizer.shape) // self.quantizer.channel_count

    def shift(self, amounts: Tensor) -> None:
        """Add to each channel of the outputs."""
        assert self.bias is not None
        self.bias.add_(amounts.flatten().to(self.bias.dtype), alpha=1 if self.quantizer.norm is None else -1)

    def spread(self, ranges: Tensor) -> Tensor:
        """From one value for each range to one for each weight."""
        shape = self.quantizer.shape
        for axis, size in enumerate(self.quantizer.block or ()):
            ranges = ranges.repeat_interleave(size, axis) if 1 < ranges.shape[axis] < shape[axis] else ranges
        return ranges.expand(shape)

    def set_scales(self, spread: Tensor) -> None:
        """Undo `spread`."""
        scale, block = self.quantizer.parameters().scale, self.quantizer.block or self.quantizer.shape
        scale.copy_(spread[tuple(slice(None, None, size) for size in block)].reshape(scale.shape))

    def by_input(self, x: Tensor) -> Tensor:
        """From the weight's shape to [group, input, output]."""
        return x.movedim(self._axis, 0).reshape(self.groups, -1, self.width).mT

    def as_weight(self, by_input: Tensor) -> Tensor:
        shape = torch.empty(self.quantizer.shape, device="meta").movedim(self._axis, 0).shape
        return by_input.mT.reshape(shape).movedim(0, self._axis)

    def values(self) -> Tensor:
        """The weight on its grid, in the tensor that the ranges cover. Stored in 16 bits, it only lies near that."""
        quantizer = self.quantizer
        return quantizer.format.reference(
            quantizer.scaled(self.weight.float()), *quantizer.parameters(), quantizer.block
        )

    def rounded(self, weight: Tensor) -> Tensor:
        """`weight`, as a pass reads it, on its grid."""
        return DeployedLayer.of(self.sites[0], self.quantizer).values(weight)

    def next_values(self, sides: Tensor) -> Tensor:
        """The neighbours of `values` on these sides."""
        scale, offset = map(self.spread, self.quantizer.parameters())
        nudged = self.values() + (scale / 1024).copysign(sides)
        return torch.where(sides.signbit(), *self.quantizer.format.neighbours(nudged, scale, offset))

    def write(self, scaled: Tensor) -> None:
        """Store values of the tensor that the ranges cover."""
        self.weight.copy_(self.quantizer.unscaled(scaled, self.weight.float()))

    @property
    def _axis(self) -> int:
        return self.quantizer.weight_plan.layout.output_axes[0]


def layers_of(simulation: Simulation) -> dict[WeightQuantizer, Layer]:
    """The weights that can be rewritten with no effect on any other op."""
    sites = {site.plan.node: site for site in simulation.sites.all}
    flow, found = simulation.flow, dict[WeightQuantizer, Layer]()
    users = {source: [key for key in keys if flow.nodes[key].in_eval] for source, keys in flow.users().items()}
    for name, parameter in simulation.model.named_parameters():
        source = PARAMETER + module_path(name)
        readers = [sites[key] for key in users.get(source, ())]
        if all(_is_supported(site, simulation) for site in readers):
            own: dict[WeightQuantizer, list[Site]] = {}
            for site in readers:
                slot, quantizer = site.weights[0]
                if flow.nodes[site.plan.node].operands[slot].sources == (source,):
                    own.setdefault(quantizer, []).append(site)
            # Attention's projections are slices of one parameter. A matrix that serves transposed too has two grids.
            if sum(math.prod(quantizer.shape) for quantizer in own) <= parameter.numel():
                usable = [quantizer for quantizer in own if quantizer.table is not None and quantizer.ready]
                found.update({q: Layer(q, parameter, own[q], _own_bias(q, own[q], users)) for q in usable})
    return {quantizer: found[quantizer] for quantizer in simulation.quantizers.weights if quantizer in found}


def left_out(simulation: Simulation, taken: Container[WeightQuantizer] | None = None) -> list[WeightQuantizer]:
    """The weights that rounding could serve and that are not among `taken`; by default, those that it can take."""
    taken = layers_of(simulation) if taken is None else taken
    # An embedding reads one row at a time, so its nearest codes are its best. Above 4 bits they suit a tied head too.
    looked_up = {q for site in simulation.sites.all if site.plan.kind == "embedding" for _, q in site.weights}
    applied = {q: None for site in simulation.sites.all if site.plan.kind != "embedding" for _, q in site.weights}
    return [q for q in applied if q not in taken and not (q in looked_up and q.spec.bits > 4)]


def _is_supported(site: Site, simulation: Simulation) -> bool:
    if len(site.weights) != 1:
        return False
    (slot, quantizer), operands = site.weights[0], simulation.flow.nodes[site.plan.node].operands
    layout = quantizer.weight_plan.layout
    if site.plan.kind == "conv" or (site.plan.kind == "linear" and operands[slot].role == "weight"):
        return len(layout.shape) >= 2
    is_product = site.plan.kind in ("linear", "matmul") and slot == len(operands) - 1
    return is_product and len(layout.shape) == 2 and layout.output_axes == (1,)


def _own_bias(quantizer: WeightQuantizer, sites: list[Site], users: dict[str, list[str]]) -> Tensor | None:
    if quantizer.norm is not None:
        return quantizer.norm.mean.plain()
    first = sites[0]
    readers = set(users.get(f"{PARAMETER}{first.plan.bias}", ()))
    bias = first.bias.plain() if first.bias and readers == {site.plan.node for site in sites} else None
    return bias if bias is not None and bias.shape == (quantizer.channel_count,) else None
