"""Reads the codes, scales and biases of eval mode from a real pass, so that files hold those very numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.backends import quantize
from qat.errors import QatError
from qat.intercept import ops
from qat.intercept.scopes import Scope
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer, bias_codes
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.sites import Site

INT32 = (-(2**31), 2**31 - 1)


class Grid(NamedTuple):
    """An activation's stored range."""

    scale: float
    zero_point: int
    qmin: int
    qmax: int
    shift: float = 0.0

    def codes(self, x: Tensor) -> Tensor:
        steps = x / torch.tensor(self.scale) - self.shift
        return quantize(steps, torch.tensor(1.0), torch.tensor(-float(self.zero_point)), self.qmin, self.qmax)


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

    @property
    def is_int32(self) -> bool:
        return self.codes is not None and (self.qmin, self.qmax) == INT32

    def unshifted(self) -> Stored:
        """The same values without the half-step shift, which no runtime has: odd codes on a grid twice as fine."""
        if not self.shift or self.codes is None:
            return self
        if 2 * (self.qmax - self.qmin) >= 2**16:
            raise QatError(f"{self.name} has a zero_point_shift at 16 bits, which no file can hold. Use fewer bits.")
        finer = {"codes": 2 * self.codes + 1, "scale": self.scale / 2, "zero_point": 2 * self.zero_point}
        return replace(self, **finer, qmin=2 * self.qmin + 1, qmax=2 * self.qmax + 1, shift=0.0)  # type: ignore[arg-type]

    def transposed(self) -> Stored:
        """Of a matrix."""
        assert self.codes is not None
        swapped = {name: getattr(self, name).t().contiguous() for name in ("value", "codes", "scale", "zero_point")}
        return replace(self, **swapped, axis=None if self.axis is None else 1 - self.axis)


@dataclass
class Captured:
    """What one pass used. For each site, its calls' weights, biases and clips stand in the order of use."""

    grids: dict[Quantizer, Grid]  # of all activations with a known range
    weights: dict[Site, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    biases: dict[Site, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    clips: dict[Site, list[Grid | None]] = field(default_factory=lambda: defaultdict(list))  # see `Capture.compute`
    awaiting_norm: set[Site] = field(default_factory=set)  # folded layers whose BatchNorm has not run since
    _distinct: dict[str, list[Stored]] = field(default_factory=dict)

    def intern(self, stored: Stored) -> Stored:
        """One object, with a name of its own, for all calls that use the same numbers."""
        known = self._distinct.setdefault(stored.name, [])
        for other in known:
            if torch.equal(other.value, stored.value) and torch.equal(other.scale, stored.scale):
                return other
        known.append(replace(stored, name=f"{stored.name}#{len(known) + 1}") if known else stored)
        return known[-1]

    def distinct(self) -> list[Stored]:
        return [stored for known in self._distinct.values() for stored in known]


def grid_of(quantizer: Quantizer) -> Grid:
    scale, offset = quantizer.parameters()
    spec = quantizer.spec
    return Grid(float(scale), round(-float(offset)), spec.qmin, spec.qmax, spec.zero_point_shift)


def is_folded(site: Site) -> bool:
    return bool(site.weights) and site.weights[0][1].norm is not None


def parted_from_norm(layer: Site) -> QatError:
    return QatError(f"{layer.name} and its BatchNorm deploy as one layer. Export a module that runs both.")


def is_fused_clip(simulation: Simulation, site: Site, operands: list[Tensor]) -> bool:
    """Whether this op clamps the unquantized result of the op before it."""
    if site.plan.kind not in ("relu", "relu6", "hardtanh", "clamp") or site.output is None or len(operands) != 1:
        return False
    follows = (
        simulation.sites.all[other.fused_with] for other in simulation.plan.sites if other.fused_with is not None
    )
    return site.output.table is not None and any(follower is site for follower in follows)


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


def _stored_weight(quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Stored:
    spec, block = quantizer.spec, quantizer.block
    value, scale, offset = (tensor.detach() for tensor in quantizer.deployed(weight, bias))
    if not (weight.isfinite().all() and value.isfinite().all()):
        raise QatError(f"{quantizer.name} holds NaN or infinity, which integers cannot. Export an earlier checkpoint.")
    codes = _codes(value, scale, offset, quantizer)
    codes, zero_point = codes.to(torch.int32), (-offset).round().to(torch.int32)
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
    grid = (spec.qmin, spec.qmax, axis, group, spec.zero_point_shift)
    return Stored(quantizer.name, value, codes.contiguous(), scale.clone(), zero_point, *grid)


def _codes(value: Tensor, scale: Tensor, offset: Tensor, quantizer: WeightQuantizer) -> Tensor:
    spec, block = quantizer.spec, quantizer.block
    if not spec.zero_point_shift:
        return quantize(value, scale, offset, spec.qmin, spec.qmax, block)
    # `quantize` takes no shift, so it is given x / s - h and a scale of one.
    spread = scale
    for axis, size in enumerate(block or ()):
        spread = spread.repeat_interleave(size, axis)
    return quantize(value / spread - spec.zero_point_shift, torch.ones_like(scale), offset, spec.qmin, spec.qmax, block)


class Capture(Evaluation):
    """Eval mode, taking notes."""

    def __init__(self, simulation: Simulation, captured: Captured, scope: Scope) -> None:
        super().__init__(simulation, scope)
        self.captured = captured

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = super().weight(site, quantizer, weight, bias)
        self.captured.weights[site].append(self.captured.intern(_stored_weight(quantizer, weight, bias)))
        if site.rounds_own_bias or is_folded(site):
            self._note_bias(site, quantizer, bias)
        return result

    def _note_bias(self, site: Site, quantizer: WeightQuantizer, own: Tensor | None) -> None:
        value = quantizer.deployed_bias(own)
        if value is None:
            return
        stem = quantizer.name.removesuffix("weight")
        stored = Stored(site.plan.bias or (f"{stem}bias" if stem != quantizer.name else f"{stem}.bias"), value.detach())
        if site.input_grid is not None:
            scale = site.deployed_bias_scale(own)
            codes = bias_codes(value, scale)
            # Integer kernels add the bias at input scale × stored weight scale, which a shift halves.
            if quantizer.spec.zero_point_shift or site.input_grid.spec.zero_point_shift or codes.shape != value.shape:
                stored = replace(stored, value=(codes * scale.double()).float())
            else:
                per_channel = quantizer.block is not None
                scale = scale if per_channel else scale.reshape(())
                axis = value.ndim - 1 if per_channel else None
                zero_point = torch.zeros_like(scale, dtype=torch.int32)
                stored = replace(stored, codes=codes.to(torch.int32), scale=scale, zero_point=zero_point, axis=axis)
        self.captured.biases[site].append(self.captured.intern(stored))

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        if is_folded(site):
            self.captured.awaiting_norm.add(site)
        elif site.folded_into is not None:
            if site.folded_into not in self.captured.awaiting_norm:
                raise parted_from_norm(site.folded_into)
            self.captured.awaiting_norm.remove(site.folded_into)
        elif is_fused_clip(self.simulation, site, op.operands(args, kwargs)):
            # Integer kernels absorb a clip only if their grid ends where it does. Note the grids that go on beyond.
            assert site.output is not None
            self.require(site.output)
            grid = grid_of(site.output)
            probe_args, probe_kwargs = op.with_operands(args, kwargs, [torch.tensor([-math.inf, math.inf])])
            absorbed = grid.codes(function(*probe_args, **probe_kwargs)).tolist() == [grid.qmin, grid.qmax]
            self.captured.clips[site].append(None if absorbed else grid)
        return super().compute(site, op, function, args, kwargs)
