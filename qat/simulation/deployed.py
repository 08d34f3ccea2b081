"""A layer as it is deployed: its codes, scales, integer bias, fused activation and grids.

Eval mode, the exports and the report all read them here, which is why they agree. Nothing is kept here, since weights
and ranges move at each step.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qat import torch_private
from qat.backends.formats import Integers, integers_of
from qat.backends.grid import split_blocks
from qat.errors import QatError
from qat.planning.plan import Plan, SitePlan
from qat.quantizers.ranges import Parameters, Quantizer
from qat.quantizers.weights import Deployed, WeightQuantizer, bias_codes, bias_scale, round_bias, unscale
from qat.simulation.core import Simulation
from qat.simulation.sites import Site


class DeployedLayer:
    """A site with a weight. Its methods take that weight as the model holds it, and need its ranges to be known.

    Args:
        bias: The layer's own, before folding.
        quantizer: Which weight, where an op has several.
    """

    def __init__(self, site: Site, bias: Tensor | None, quantizer: WeightQuantizer | None = None) -> None:
        self.site, self.own_bias = site, bias
        self.quantizer = site.weights[0][1] if quantizer is None else quantizer

    @staticmethod
    def of(site: Site, quantizer: WeightQuantizer | None = None) -> DeployedLayer:
        """Outside the layer's call, where the bias has to be looked up in the model."""
        return DeployedLayer(site, None if site.bias is None else site.bias.whole(), quantizer)

    def grid(self, weight: Tensor | None = None) -> Parameters:
        """Of the weight with BatchNorm folded in. Only a dynamic range needs `weight`."""
        if self.quantizer.table is not None:
            return self.quantizer.deployed_grid(self.own_bias)
        assert weight is not None
        return self.quantizer.parameters_of(self.quantizer.folded(weight), self.quantizer.block)

    def values(self, weight: Tensor) -> Tensor:
        """The weight on its grid, in its own shape, and divided by the gain of a BatchNorm that is yet to run."""
        quantizer = self.quantizer
        quantized = quantizer.format.quantize_dequantize(*quantizer.deployed(weight, self.own_bias), quantizer.block)
        if quantizer.norm is not None:
            gain = quantizer.norm.gain().view(quantizer.channels)
            quantized = unscale(quantized, gain, weight.reshape(quantizer.view)).to(weight.dtype)
        return quantized if quantizer.view == quantizer.shape else quantized.reshape(quantizer.shape)

    def codes(self, weight: Tensor) -> tuple[Tensor, Tensor, Parameters]:
        """The folded weight in the shape `layout.view`, its int32 codes, and their grid."""
        quantizer, (value, scale, offset) = self.quantizer, self._finite(weight)
        codes = _codes(integers_of(quantizer.spec, quantizer.name), value, scale, offset, quantizer.block)
        return value, codes.to(torch.int32), Parameters(scale, offset)

    def elements(self, weight: Tensor) -> tuple[Tensor, Tensor, Parameters]:
        """As `codes`, for a format other than integers: with its elements themselves, as float32."""
        value, scale, offset = self._finite(weight)
        blocks, spread, _ = split_blocks(value.float(), scale, offset, self.quantizer.block)
        return value, self.quantizer.format.nearest(blocks / spread).reshape(value.shape), Parameters(scale, offset)

    def _finite(self, weight: Tensor) -> Deployed:
        found = Deployed(*(tensor.detach() for tensor in self.quantizer.deployed(weight, self.own_bias)))
        if not (weight.isfinite().all() and found.weight.isfinite().all()):
            name = self.quantizer.name
            raise QatError(f"{name} holds NaN or infinity, which integers cannot. Export an earlier checkpoint.")
        return found

    def float_bias(self) -> Tensor | None:
        """With its correction, and with BatchNorm folded in."""
        return self.quantizer.deployed_bias(self.own_bias)

    def bias_scale(self) -> Tensor:
        """Of the int32 bias, which a layer with an input grid has: one value, or one per channel."""
        assert self.site.input_grid is not None
        return bias_scale(self.site.input_grid.parameters().scale, self.grid().scale)

    def bias_codes(self) -> Tensor:
        """As float64."""
        bias = self.float_bias()
        assert bias is not None
        return bias_codes(bias, self.bias_scale())

    def rounded_bias(self) -> Tensor:
        bias = self.float_bias()
        assert bias is not None
        return round_bias(bias, self.bias_scale())


class ActivationGrid(NamedTuple):
    """An activation's stored range in plain numbers, which tracing takes for constants."""

    scale: float
    zero_point: int
    qmin: int
    qmax: int
    shift: float = 0.0

    @staticmethod
    def of(quantizer: Quantizer) -> ActivationGrid:
        (scale, offset), integers = quantizer.parameters(), integers_of(quantizer.spec, quantizer.name)
        return ActivationGrid(float(scale), round(-float(offset)), integers.lowest, integers.highest, integers.shift)

    def absorbs(self, limits: Tensor) -> bool:
        """Whether the grid ends where a clip to these two limits does, or sooner, so that saturating does its work."""
        integers = Integers(self.qmin, self.qmax, shift=self.shift)
        codes = _codes(integers, limits, torch.tensor(self.scale), torch.tensor(-float(self.zero_point)), None)
        return codes.tolist() == [self.qmin, self.qmax]


def _codes(integers: Integers, x: Tensor, scale: Tensor, offset: Tensor, block: tuple[int, ...] | None) -> Tensor:
    if not integers.shift:
        return integers.quantize(x, scale, offset, block)
    # `quantize` takes no shift, so it is given x / s - h and a scale of one.
    spread = scale
    for axis, size in enumerate(block or ()):
        spread = spread.repeat_interleave(size, axis)
    return integers.quantize(x / spread - integers.shift, torch.ones_like(scale), offset, block)


def require_range(simulation: Simulation, quantizer: Quantizer) -> None:
    if not quantizer.ready:
        torch_private.leave_graph("qat has no range for a site; call qat.calibrate first")
        simulation.quantizers.read_known()
        if not quantizer.ready:
            raise QatError(
                f"{quantizer.name} has no range yet, and eval mode never takes one from its input. Call "
                "qat.calibrate(model, batches) with data that reaches it, or train with qat.step(model)."
            )


def has_folded_norm(site: Site) -> bool:
    return bool(site.weights) and site.weights[0][1].norm is not None


def leaders(plan: Plan) -> list[SitePlan]:
    """For each site, the first op of the group that it is fused into: a convolution, for its BatchNorm and ReLU."""
    before = {site.fused_with: index for index, site in enumerate(plan.sites) if site.fused_with is not None}
    found = []
    for index in range(len(plan.sites)):
        while index in before:
            index = before[index]
        found.append(plan.sites[index])
    return found


def is_fused_clip(plan: Plan, site: Site, operands: list[Tensor]) -> bool:
    """Whether this op is a layer's activation function: it clamps the unquantized result of the op before it."""
    if site.plan.kind not in ("relu", "relu6", "hardtanh", "clamp") or site.output is None or len(operands) != 1:
        return False
    followers = (plan.sites[other.fused_with].node for other in plan.sites if other.fused_with is not None)
    return site.output.table is not None and site.plan.node in followers
