"""A deployed layer's weight and bias, in the layouts that files have."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qat.errors import QatError
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.deployed import DeployedLayer

INT32 = (-(2**31), 2**31 - 1)


@dataclass(frozen=True, eq=False)
class Stored:
    """A weight or a bias as a file holds it: (codes - zero_point + shift) × scale, or `value` if it has no codes."""

    name: str
    value: Tensor  # in float, with BatchNorm folded in
    codes: Tensor | None = None
    scale: Tensor = field(default_factory=lambda: torch.ones(()))
    zero_point: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.int32))
    qmin: int = INT32[0]
    qmax: int = INT32[1]
    axis: int | None = None  # along which the scale varies; with `group`, along which the groups lie
    group: int | None = None
    shift: float = 0.0
    format: str = "int"  # under any other, `codes` holds the elements themselves, as float32
    scale_dtype: str = "float32"

    @property
    def is_int32(self) -> bool:
        return self.codes is not None and (self.qmin, self.qmax) == INT32

    def dequantized(self) -> Tensor:
        if self.codes is None:
            return self.value
        scale, zero_point = self.scale, self.zero_point
        if self.axis is not None and self.group is not None:
            scale, zero_point = (part.repeat_interleave(self.group, self.axis) for part in (scale, zero_point))
        elif self.axis is not None:
            spread = [-1 if axis == self.axis else 1 for axis in range(self.codes.ndim)]
            scale, zero_point = scale.view(spread), zero_point.view(spread)
        return ((self.codes.double() - zero_point + self.shift) * scale).float()

    def unshifted(self) -> Stored:
        """The same values without the half-step shift, which no runtime has: odd codes on a grid twice as fine."""
        if not self.shift or self.codes is None:
            return self
        if 2 * (self.qmax - self.qmin) >= 2**16:
            raise QatError(f"{self.name} has a zero_point_shift at 16 bits, which no file can hold. Use fewer bits.")
        finer = {"codes": 2 * self.codes + 1, "scale": self.scale / 2, "zero_point": 2 * self.zero_point}
        return replace(self, **finer, qmin=2 * self.qmin + 1, qmax=2 * self.qmax + 1, shift=0.0)  # type: ignore[arg-type]

    def rescaled(self, factor: Tensor | None) -> Stored:
        """The same codes at smaller scales.

        Where one unit of a layer's integer sum spans its output's whole grid, as before a ReLU that never fired, the
        result is zero or saturated. It stays so at any scale at which that still holds.
        """
        return self if factor is None else replace(self, scale=self.scale * factor)

    def transposed(self) -> Stored:
        """Of a matrix."""
        assert self.codes is not None
        swapped = {name: getattr(self, name).t().contiguous() for name in ("value", "codes", "scale", "zero_point")}
        return replace(self, **swapped, axis=None if self.axis is None else 1 - self.axis)


def channels_first(quantizer: WeightQuantizer) -> list[int] | None:
    """Where a scale varies along several axes, which no format has: the order that puts those axes first."""
    varying = [axis for axis, size in enumerate(quantizer.weight_plan.scale_shape) if size > 1]
    if len(varying) < 2 or _group_axis(quantizer) is not None:
        return None
    return varying + [axis for axis in range(len(quantizer.view)) if axis not in varying]


def _group_axis(quantizer: WeightQuantizer) -> int | None:
    """The axis along which groups lie, if the weight has more ranges than output channels."""
    plan = quantizer.weight_plan
    return None if plan.scale_shape in ((), quantizer.channels) else plan.layout.input_axis


def stored_weight(layer: DeployedLayer, weight: Tensor) -> Stored:
    quantizer, spec, block = layer.quantizer, layer.quantizer.spec, layer.quantizer.block
    value, codes, (scale, offset) = layer.codes(weight) if spec.format == "int" else layer.elements(weight)
    zero_point = (-offset).round().to(torch.int32)
    axis, group = _group_axis(quantizer), None
    if axis is not None:
        assert block is not None
        group = block[axis]
    elif (order := channels_first(quantizer)) is not None:
        value, codes = (tensor.permute(order).reshape(scale.numel(), -1) for tensor in (value, codes))
        scale, zero_point, axis = scale.flatten(), zero_point.flatten(), 0
    elif block is not None:
        axis = max(quantizer.weight_plan.layout.output_axes, key=lambda each: quantizer.view[each])
        scale, zero_point = scale.flatten(), zero_point.flatten()
    grid = (spec.qmin, spec.qmax, axis, group, spec.zero_point_shift, spec.format, spec.scale_dtype)
    return Stored(quantizer.name, value, codes.contiguous(), scale.clone(), zero_point, *grid)


def stored_bias(layer: DeployedLayer) -> Stored | None:
    site, quantizer, value = layer.site, layer.quantizer, layer.float_bias()
    if value is None:
        return None
    stem = quantizer.name.removesuffix("weight")
    stored = Stored(site.plan.bias or (f"{stem}bias" if stem != quantizer.name else f"{stem}.bias"), value.detach())
    if site.input_grid is None:
        return stored
    codes, scale = layer.bias_codes(), layer.bias_scale()
    # Integer kernels add the bias at input scale × stored weight scale, which a shift halves.
    if quantizer.format.shift or site.input_grid.format.shift or codes.shape != value.shape:
        return replace(stored, value=(codes * scale.double()).float())
    scale, axis = (scale.reshape(()), None) if quantizer.block is None else (scale, value.ndim - 1)
    zero_point = torch.zeros_like(scale, dtype=torch.int32)
    return replace(stored, codes=codes.to(torch.int32), scale=scale, zero_point=zero_point, axis=axis)
