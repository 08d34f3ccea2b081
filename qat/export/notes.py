"""A real pass in eval mode, ahead of tracing, which sees no values. Files hold the very numbers that it used."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qat.errors import QatError, QatWarning
from qat.export import by_hand
from qat.export.signature import FlatModel
from qat.export.stored import Stored, stored_bias, stored_weight
from qat.fake_quantize import FakeQuantize
from qat.intercept import ops
from qat.intercept.scopes import Scope
from qat.planning.plan import SitePlan
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import ActivationGrid, DeployedLayer, has_folded_norm, is_fused_clip, require_range
from qat.simulation.following import Following
from qat.simulation.sites import Site


@dataclass
class Notes:
    """What one pass used. For each site, its calls' weights, biases and clips stand in the order of use."""

    grids: dict[Quantizer, ActivationGrid]  # of all integer activations with a known range
    largest_rescale: float | None
    float_scales: dict[Quantizer, float] = field(default_factory=dict)  # stored, of floating-point activations
    weights: dict[Site, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    biases: dict[Site, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    # Integer kernels absorb a clip only if their grid ends where it does. These are the grids that go on beyond.
    clips: dict[Site, list[ActivationGrid | None]] = field(default_factory=lambda: defaultdict(list))
    # The grids of the operands that were padded or otherwise moved since their quantizer, by slot.
    moved: dict[Site, list[dict[int, ActivationGrid]]] = field(default_factory=lambda: defaultdict(list))
    awaiting_norm: set[Site] = field(default_factory=set)  # folded layers whose BatchNorm has not run since
    by_hand: list[ActivationGrid | Stored | None] = field(default_factory=list)  # for each call of a FakeQuantize
    # For each tensor, the name of the input whose values it has, or the grid that they lie on.
    origins: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    input_grids: dict[str, set[ActivationGrid]] = field(default_factory=lambda: defaultdict(set))
    _distinct: dict[str, list[Stored]] = field(default_factory=dict)

    def intern(self, stored: Stored) -> Stored:
        """One object, with a name of its own, for all calls that use the same numbers."""
        known = self._distinct.setdefault(stored.name, [])
        for other in known:
            if torch.equal(other.value, stored.value) and torch.equal(other.scale, stored.scale):
                return other
        known.append(replace(stored, name=f"{stored.name}#{len(known) + 1}") if known else stored)
        return known[-1]

    def rounded(self, x: Tensor, result: Tensor, grid: ActivationGrid) -> None:
        if isinstance(origin := self.origins.get(x), str):
            self.input_grids[origin].add(grid)
        self.origins[result] = grid

    def hand_placed(self, name: str, module: FakeQuantize, x: Tensor) -> Tensor:
        result, found = module.on_grid(x), by_hand.deployed(name, module, x, isinstance(x, nn.Parameter))
        if found is None:
            message = f"No file has a node for the grid of {name}, so it is written as float arithmetic."
            warnings.warn(f"{message} Only a parameter can have several ranges.", QatWarning, stacklevel=2)
        elif isinstance(found, ActivationGrid):
            self.rounded(x, result, found)
        self.by_hand.append(self.intern(found) if isinstance(found, Stored) else found)
        return result

    def distinct(self) -> list[Stored]:
        return [stored for known in self._distinct.values() for stored in known]


def result_grid(simulation: Simulation, notes: Notes, site: Site) -> ActivationGrid | None:
    return _grid(simulation, notes, site.plan)


def _grid(simulation: Simulation, notes: Notes, site: SitePlan) -> ActivationGrid | None:
    index = site.keeps if site.output is None else site.output
    return None if index is None else notes.grids.get(simulation.quantizers[index])


def _lies_on(x: Tensor, grid: ActivationGrid) -> bool:
    steps = (x / grid.scale).round().clamp(grid.qmin - grid.zero_point, grid.qmax - grid.zero_point)
    return x.is_floating_point() and torch.equal(steps * grid.scale, x)


def parted_from_norm(layer: Site) -> QatError:
    return QatError(f"{layer.name} and its BatchNorm deploy as one layer. Export a module that runs both.")


class Noting(Following):
    """Eval mode, taking notes."""

    def __init__(self, simulation: Simulation, flat: FlatModel, notes: Notes, scope: Scope) -> None:
        super().__init__(simulation, flat.passed, scope)
        self.notes = notes
        self.plans = {site.node: site for site in simulation.plan.sites}

    def _operand_grid(self, site: Site, slot: int) -> ActivationGrid | None:
        if slot in site.plan.inputs:
            return self.notes.grids.get(self.simulation.quantizers[site.plan.inputs[slot]])
        sources = self.simulation.flow.nodes[site.plan.node].operands[slot].sources
        grids = {_grid(self.simulation, self.notes, self.plans[key]) if key in self.plans else None for key in sources}
        return grids.pop() if len(grids) == 1 else None

    def _moved(self, site: Site, operands: list[Tensor]) -> dict[int, ActivationGrid]:
        found = {}
        planned = self.simulation.flow.nodes[site.plan.node].operands
        for slot, (operand, x) in enumerate(zip(planned, operands, strict=False)):
            if operand.direct or operand.role not in ("data", "factor") or slot in site.plan.inputs or not x.numel():
                continue
            grid = self._operand_grid(site, slot)
            if grid is not None and not grid.shift and _lies_on(x, grid):
                found[slot] = grid
        return found

    def _shrinkage(self, site: Site, weight: Stored) -> Tensor | None:
        """For each channel, the factor that takes input scale × weight scale / output scale down to the limit."""
        last, limit = site.plan, self.notes.largest_rescale
        if limit is None or weight.group is not None or site.plan.kind not in ("conv", "conv_transpose", "linear"):
            return None
        while last.fused_with is not None:
            last = self.simulation.plan.sites[last.fused_with]
        before, after = self._operand_grid(site, 0), _grid(self.simulation, self.notes, last)
        if before is None or after is None or after.qmax - after.qmin > limit:
            return None
        factor = (limit * after.scale / (before.scale * weight.scale.double())).clamp(max=1).float()
        return factor if (factor < 1).any() else None

    def viewed(self, source: Tensor, view: Tensor) -> None:
        if source in self.notes.origins:
            self.notes.origins[view] = self.notes.origins[source]

    def ran(self, site: Site | None, result: Tensor) -> None:
        # Also where it has no grid, since it may be an operand that was written in place.
        self.notes.origins[result] = None if site is None else result_grid(self.simulation, self.notes, site)

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        result = super().activation(quantizer, x)
        if quantizer in self.notes.grids:
            self.notes.rounded(x, result, self.notes.grids[quantizer])
        return result

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        result, layer = super().weight(site, quantizer, weight, bias), DeployedLayer(site, bias, quantizer)
        codes = stored_weight(layer, weight)
        factor = self._shrinkage(site, codes)
        self.notes.weights[site].append(self.notes.intern(codes.rescaled(factor)))
        if (site.rounds_own_bias or has_folded_norm(site)) and (stored := stored_bias(layer)) is not None:
            self.notes.biases[site].append(self.notes.intern(stored.rescaled(factor)))
        return result

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        if site.folded_into is None:
            self.notes.moved[site].append(self._moved(site, op.operands(args, kwargs)))
        if has_folded_norm(site):
            self.notes.awaiting_norm.add(site)
        elif site.folded_into is not None:
            if site.folded_into not in self.notes.awaiting_norm:
                raise parted_from_norm(site.folded_into)
            self.notes.awaiting_norm.remove(site.folded_into)
        elif is_fused_clip(self.simulation.plan, site, op.operands(args, kwargs)):
            assert site.output is not None
            require_range(self.simulation, site.output)
            grid = self.notes.grids.get(site.output)
            probe_args, probe_kwargs = op.with_operands(args, kwargs, [torch.tensor([-math.inf, math.inf])])
            is_absorbed = grid is None or grid.absorbs(function(*probe_args, **probe_kwargs))
            self.notes.clips[site].append(None if is_absorbed else grid)
        return super().compute(site, op, function, args, kwargs)
