"""Weights and biases as they train and as they deploy, with BatchNorm folded in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept.adapters import merged_path
from qat.intercept.dataflow import Statistics
from qat.planning.plan import QuantizerPlan
from qat.quantizers.ranges import Parameters, Quantizer, RangeTable

# Half of int32's range, which leaves the other half for the sum of products.
BIAS_LIMIT = 2.0**30


class TensorRef:
    """A parameter or buffer by its place, since loading, sharding and pruning swap the tensor itself."""

    def __init__(self, modules: dict[str, nn.Module], name: str) -> None:
        path, _, self.attribute = name.rpartition(".")
        path = path if path in modules else merged_path(path)
        if path not in modules or not hasattr(modules[path], self.attribute):
            raise QatError(f"The plan names {name!r}, which this model lacks. It was made for another model.")
        self.module = modules[path]

    def plain(self) -> Tensor | None:
        """The tensor, if it is stored whole. Otherwise only a forward pass sees it."""
        tensor = torch_private.own_tensor(self.module, self.attribute)
        is_whole = tensor is None or type(tensor) in (Tensor, nn.Parameter) or not torch_private.is_sharded(tensor)
        return tensor if is_whole else None

    def local(self) -> Tensor:
        """The tensor, or this rank's shard of it."""
        return getattr(self.module, self.attribute)

    def whole(self) -> Tensor:
        tensor: Any = self.local()
        return tensor if torch.compiler.is_compiling() or not torch_private.is_sharded(tensor) else tensor.full_tensor()


def _precise(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


class FoldedNorm:
    """A BatchNorm in eval mode: y = gain · x + shift."""

    def __init__(self, modules: dict[str, nn.Module], statistics: Statistics) -> None:
        self.eps = statistics.eps
        self.mean = TensorRef(modules, statistics.mean)
        self.variance = TensorRef(modules, statistics.variance)
        self.weight = None if statistics.weight is None else TensorRef(modules, statistics.weight)
        self.bias = None if statistics.bias is None else TensorRef(modules, statistics.bias)

    def gain(self, weight: Tensor | None = None) -> Tensor:
        """`weight` is the norm's own, for a caller that has gathered it already."""
        if weight is None and self.weight is not None:
            weight = self.weight.whole()
        deviation = (_precise(self.variance.whole()) + self.eps).sqrt()
        return (1.0 if weight is None else _precise(weight.detach())) / deviation

    def fold_bias(self, bias: Tensor | None) -> Tensor:
        mean = _precise(self.mean.whole())
        folded = (-mean if bias is None else bias.detach() - mean) * self.gain()
        return folded if self.bias is None else folded + self.bias.whole().detach()


class Deployed(NamedTuple):
    """A layer's weight with BatchNorm folded in, in the shape `layout.view`, and the grid that gives its codes."""

    weight: Tensor
    scale: Tensor
    offset: Tensor


class WeightQuantizer(Quantizer):
    """Its stored range covers weight × `multiplier`.

    Behind a BatchNorm, one range must cover the folded weight, so the multiplier is the norm's gain. A range per
    channel scales with the gain's size, so there it is only the gain's sign.
    """

    def __init__(self, plan: QuantizerPlan, table: RangeTable | None = None, index: int = 0, start: int = 0) -> None:
        super().__init__(plan, table, index, start)
        assert plan.weight is not None
        self.weight_plan = plan.weight
        self.shape = plan.weight.layout.shape
        self.view = plan.weight.layout.view
        self.channels = plan.weight.layout.channels
        self.channel_count = math.prod(self.channels)
        self.source: TensorRef | None = None
        self.norm: FoldedNorm | None = None
        self.multiplier: Tensor | None = None  # as of the last step, so that a forward pass never changes it
        self.first_multiplier = -1  # its place among those of all weights
        self.read_at_step = False  # otherwise the forward pass observes it
        self.bias_correction: Callable[[], Tensor] | None = None
        self.input_grids: list[Quantizer] = []  # of the sites that give it an int32 bias

    def bind(self, modules: dict[str, nn.Module]) -> None:
        plan = self.weight_plan
        if plan.tensor is not None:
            self.source = TensorRef(modules, plan.tensor)
            tensor = self.source.plain()
            self.read_at_step = tensor is not None
            if tensor is not None and tuple(tensor.shape) != self.shape:
                raise QatError(
                    f"The plan has {plan.tensor} in the shape {self.shape}, but here it is {tuple(tensor.shape)}. "
                    "It was made for another model."
                )
        if plan.batch_norm is not None:
            self.norm = FoldedNorm(modules, plan.batch_norm)

    def scaled(self, weight: Tensor, copy: Tensor | None = None) -> Tensor:
        """The tensor that the stored range covers. `copy` stands in for the multiplier."""
        weight = weight if self.view == self.shape else weight.reshape(self.view)
        return weight if self.multiplier is None else weight * (self.multiplier if copy is None else copy)

    def unscaled(self, quantized: Tensor, weight: Tensor) -> Tensor:
        """Undo `scaled` on `quantized`, which is in the shape `view` and was made from `weight`."""
        return quantized if self.multiplier is None else unscale(quantized, self.multiplier, weight.reshape(self.view))

    def folded(self, weight: Tensor) -> Tensor:
        """The float weight with BatchNorm folded in."""
        weight = weight if self.view == self.shape else weight.reshape(self.view)
        return weight if self.norm is None else weight * self.norm.gain().view(self.channels)

    def deployed(self, weight: Tensor, bias: Tensor | None) -> Deployed:
        """`bias` is the layer's own, before folding."""
        if self.norm is None or self.block is None or self.table is None:
            weight = self.folded(weight)
        else:  # Round before folding, as training does: the folded quotient may fall on the other side of a tie.
            gain = self.norm.gain().view(self.channels)
            signed = _precise(weight).reshape(self.view) * torch.where(gain < 0, -1.0, 1.0)
            weight = self.format.quantize_dequantize(signed, *self.parameters(), self.block) * gain.abs()
        if self.table is None:
            return Deployed(weight, *self.parameters_of(weight, self.block))
        return Deployed(weight, *self.deployed_grid(bias))

    def deployed_bias(self, bias: Tensor | None) -> Tensor | None:
        if self.bias_correction is not None:
            bias = self.bias_correction() if bias is None else (bias + self.bias_correction()).to(bias.dtype)
        return bias if self.norm is None else self.norm.fold_bias(bias)

    def deployed_grid(self, bias: Tensor | None) -> Parameters:
        scale, offset = self.parameters()
        if self.norm is not None and self.block is not None:
            scale = self.format.storable(scale * self.norm.gain().abs().float().view(self.channels))
        bias = self.deployed_bias(bias) if self.input_grids else None
        if bias is not None:
            # Where the bias would overflow int32, a coarser weight grid makes room for it.
            for grid in self.input_grids:
                least = bias.detach().abs().float() / (grid.parameters().scale * BIAS_LIMIT)
                scale = self.format.widened(scale, least.max() if self.block is None else least.view(self.channels))
        return Parameters(self.format.stored_together(scale), offset)


class BiasQuantizer:
    """Puts a layer's bias on its int32 grid, whose scale is the input's times the weight's."""

    def __init__(self, source: TensorRef, weight: WeightQuantizer, input_grid: Quantizer) -> None:
        self.source = source
        self.weight = weight
        self.input_grid = input_grid


def unscale(quantized: Tensor, multiplier: Tensor, weight: Tensor) -> Tensor:
    """Undo `multiplier`. Where it is zero, the BatchNorm discards the channel, and the float weight serves."""
    is_zero = multiplier == 0
    return torch.where(is_zero, weight, quantized / multiplier.masked_fill(is_zero, 1))


def bias_scale(input_scale: Tensor, weight_scale: Tensor) -> Tensor:
    return (input_scale * weight_scale).detach().flatten()


def bias_codes(bias: Tensor, scale: Tensor) -> Tensor:
    """The int32 bias, as float64. Only exports ask for it, and they work on the CPU."""
    return (bias.detach().double() / scale.double()).round()


def round_bias(bias: Tensor, scale: Tensor) -> Tensor:
    """The bias on its int32 grid, with a straight-through gradient.

    float32 cannot hold the code, and some devices have no float64. But it holds the distance to the nearest level
    exactly. That distance is counted from an even level, so that ties go to the even one.
    """
    value, scale = _precise(bias.detach()), _precise(scale).abs()
    rest, half = value.abs().fmod(2 * scale).nan_to_num(0.0), scale / 2
    from_odd = rest - scale
    rest = torch.where(from_odd >= half, from_odd - scale, torch.where(rest > half, from_odd, rest))
    return (bias - rest * value.sign()).to(bias.dtype)
