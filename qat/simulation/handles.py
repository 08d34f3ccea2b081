"""Handles through which a user reads and steers single quantizers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from weakref import WeakSet

import torch
from torch import Tensor, nn

from qat import observers, tables
from qat.config import Spec
from qat.errors import QatError, QatWarning
from qat.fake_quantize import FakeQuantize
from qat.intercept import scopes
from qat.observers.base import Observer
from qat.quantizers.ranges import Quantizer, RangeTable
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.injection import executing
from qat.simulation.inputs import require_simulation

Values = Tensor | float

ROUNDED = (
    "Calibration has rounded this model's weights in place, so without its quantizers it is near to the original "
    "float model, but not the same. To compare with that, or to start again from it, load the original weights."
)
_told: WeakSet[Simulation] = WeakSet()


class QuantizerHandle:
    """One quantizer of a prepared model. Its tensors are copies, and those of a weight have its BatchNorm folded in."""

    __slots__ = ("_simulation", "name")  # so that a misspelt switch is an error

    def __init__(self, simulation: Simulation, name: str) -> None:
        self._simulation, self.name = simulation, name

    @property
    def _quantizer(self) -> Quantizer:
        """Found anew each time, since calibration and loading may replace the plan."""
        found = self._simulation.quantizers.by_name.get(self.name)
        if found is None:
            raise QatError(f"{self.name} is no longer in this model's plan. Call qat.quantizers again.")
        return found

    @property
    def spec(self) -> Spec:
        return self._quantizer.spec

    @property
    def scale(self) -> Tensor:
        """A scalar, one value per channel, or one per group. Empty where there is no range yet, or it is dynamic."""
        return self.calculate_qparams()[0] if self._has_range else torch.empty(0)

    @property
    def zero_point(self) -> Tensor:
        return self.calculate_qparams()[1] if self._has_range else torch.empty(0, dtype=torch.int32)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point that eval mode and exported files use."""
        quantizer = self._quantizer
        self._table()
        if not quantizer.ready:
            raise QatError(f"{self.name} has no range yet. Call qat.calibrate on the model, or set one.")
        scale, offset = quantizer.parameters()
        if isinstance(quantizer, WeightQuantizer):
            sites = (site for site in self._simulation.sites.all if any(q is quantizer for _, q in site.weights))
            bias = next((site.bias.whole() for site in sites if site.bias is not None), None)
            scale, offset = quantizer.deployed_grid(bias)
        return scale.detach().clone().reshape(self._shape), (-offset).to(torch.int32).reshape(self._shape)

    @property
    def observer(self) -> Observer:
        """A copy of its observer, with `min_val`, `max_val` and whatever else that keeps."""
        table, copy = self._table(), observers.from_spec(self.spec)
        copy.allocate(self._quantizer.size, table.scale.device)
        copy.shape = self._shape
        for (own, _), (shared, _) in zip(copy.saved(), table.observer.saved(), strict=True):
            own.copy_(shared[self._span])
        copy.min_val *= self._gain()
        copy.max_val *= self._gain()
        return copy

    @property
    def frozen(self) -> bool:
        """Whether its range stays as it is through steps and calibrations. It still gets a first one."""
        return self.name in self._simulation.frozen_names

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._simulation.frozen_names = self._with(self._simulation.frozen_names, value)

    @property
    def enabled(self) -> bool:
        """If False, its tensor passes in float, and only calibration observes it."""
        return self.name not in self._simulation.disabled_names

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._simulation.disabled_names = self._with(self._simulation.disabled_names, not value)

    @torch.no_grad()
    def set(
        self,
        low: Values | None = None,
        high: Values | None = None,
        *,
        scale: Values | None = None,
        zero_point: Values | None = None,
    ) -> None:
        """Give it the grid that covers `low` to `high`, or that of `scale` and `zero_point`, and freeze it there."""
        table = self._table()
        if table.is_fixed:
            raise QatError(f"The config or its target fixes the grid of {self.name}. Change it there.")
        if low is not None and high is not None and scale is None and zero_point is None:
            low, high = self._read("low", low) / self._gain(), self._read("high", high) / self._gain()
            if (low > high).any():
                raise QatError(f"{self.name}: low must not exceed high.")
            scale, zero_point = table.format.qparams(low, high)
        elif scale is not None and low is None and high is None:
            scale = self._read("scale", scale) / self._gain()
            if not table.format.is_usable(scale).all():
                raise QatError(f"{self.name}: a scale must be positive.")
            scale = scale if table.format.has_plain_scales else table.format.storable(scale)
            zero_point = self._read_zero_point(zero_point)
            low, high = table.format.limits(scale, -zero_point)
        else:
            raise QatError(f"Set {self.name} either to low and high, or to a scale and its zero_point.")
        chosen = torch.zeros_like(table.known)
        chosen[self._span] = True
        table.observer.forget(chosen)
        table.observer.min_val[chosen], table.observer.max_val[chosen] = low, high
        table.scale[chosen], table.offset[chosen] = scale, -zero_point
        table.known |= chosen
        if table.learner is not None:
            table.learner.restart(chosen, table.offset)
        self._simulation.quantizers.read_known()
        self.frozen = True

    def __repr__(self) -> str:
        return f"QuantizerHandle({', '.join(filter(None, self._cells()))})"

    def _cells(self) -> list[str]:
        quantizer, spec = self._quantizer, self.spec
        states = {
            "dynamic": spec.dynamic,
            "no range yet": not quantizer.ready,
            "frozen": self.frozen,
            "disabled": not self.enabled,
        }
        numbers = f"{spec.bits} bits {spec.mapping}" if spec.format == "int" else spec.format
        grid = f"{numbers} per {spec.granularity if quantizer.size != 1 or spec.dynamic else 'tensor'}"
        state = " ".join(name for name, holds in states.items() if holds)
        return [self.name, grid, _extent(self.scale), _extent(self.zero_point), state]

    @property
    def _has_range(self) -> bool:
        return self._quantizer.table is not None and self._quantizer.ready

    @property
    def _span(self) -> slice:
        return slice(self._quantizer.start, self._quantizer.start + self._quantizer.size)

    @property
    def _shape(self) -> tuple[int, ...]:
        weight = self._quantizer.plan.weight
        if weight is None or weight.block is None:
            return ()
        return (self._quantizer.size,) if weight.scale_shape == weight.layout.channels else weight.scale_shape

    def _table(self) -> RangeTable:
        if (table := self._quantizer.table) is None:
            raise QatError(f"{self.name} is dynamic: it takes its range from each input, and stores none.")
        return table

    def _gain(self) -> Values:
        """What folding multiplies each stored range by."""
        quantizer = self._quantizer
        if not isinstance(quantizer, WeightQuantizer) or quantizer.norm is None or quantizer.block is None:
            return 1.0
        gain = quantizer.norm.gain().abs().float().view(quantizer.channels)
        return gain.masked_fill(gain == 0, 1).expand(quantizer.weight_plan.scale_shape).flatten()

    def _read(self, what: str, given: Values) -> Tensor:
        values = torch.as_tensor(given, dtype=torch.float32, device=self._table().scale.device).detach().flatten()
        if len(values) not in (1, self._quantizer.size):
            raise QatError(f"{self.name} has {self._quantizer.size} range(s), but {what} has {len(values)} values.")
        if not values.isfinite().all():
            raise QatError(f"{self.name}: {what} must be finite.")
        return values.expand(self._quantizer.size)

    def _read_zero_point(self, given: Values | None) -> Tensor:
        spec, own = self.spec, self._quantizer.format
        middle = own.qparams(self._read("low", -1.0), self._read("high", 1.0))[1]
        if given is None and spec.mapping == "affine":
            raise QatError(f"{self.name} is affine, so its scale needs a zero_point.")
        values = middle if given is None else self._read("zero_point", given)
        if spec.mapping != "affine" and (values != middle).any():
            raise QatError(f"{self.name} is symmetric, so its zero_point is {int(middle[0])}.")
        if (values != own.nearest(values)).any():
            raise QatError(f"{self.name}: a zero_point must be an integer from {own.lowest} to {own.highest}.")
        return values

    def _with(self, names: frozenset[str], is_among: bool) -> frozenset[str]:
        own = {self._quantizer.name}
        return names | own if is_among else names - own


def _extent(values: Tensor) -> str:
    ends = dict.fromkeys(f"{float(end):.4g}" for end in (values.aminmax() if values.numel() else ()))
    return " to ".join(ends)


class Quantizers(Mapping[str, QuantizerHandle]):
    def __init__(self, handles: dict[str, QuantizerHandle]) -> None:
        self._handles = handles

    def __getitem__(self, name: str) -> QuantizerHandle:
        if name not in self._handles:
            close = get_close_matches(str(name), self._handles)
            raise KeyError(f"No quantizer is named {name!r}." + (f" Similar: {', '.join(close)}." if close else ""))
        return self._handles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._handles)

    def __len__(self) -> int:
        return len(self._handles)

    def __repr__(self) -> str:
        rows = [handle._cells() for handle in self.values()]
        return tables.table([["quantizer", "grid", "scale", "zero point", "state"], *rows], right=(), drop_empty=True)


def _locate(model: nn.Module) -> tuple[Simulation, list[str]]:
    """The simulation of a prepared model or of a part of one, and the names of that part's quantizers."""
    model = unwrapped(model)
    own = scopes.scopes_in(model)
    simulation = own[0].owner if own and model in own[0].owner.model.modules() else require_simulation(model)
    paths = {scope.path for scope in own}
    used = {
        index
        for site in simulation.plan.sites
        if model is simulation.model or simulation.flow.nodes[site.node].path in paths
        for index in (*site.inputs.values(), *site.weights.values(), site.output)
    }
    return simulation, [planned.name for index, planned in enumerate(simulation.plan.quantizers) if index in used]


def quantizers(model: nn.Module) -> Mapping[str, QuantizerHandle]:
    """A handle for each quantizer of a prepared model or submodule, by the report's names. It prints as a table."""
    simulation, names = _locate(model)
    return Quantizers({name: QuantizerHandle(simulation, name) for name in names})


def tell_if_rounded(simulation: Simulation, stacklevel: int) -> None:
    """Once for each model, when the user asks for its float self."""
    if simulation not in _told and any(getattr(method, "has_rounded", False) for method in simulation.methods):
        warnings.warn(ROUNDED, QatWarning, stacklevel=stacklevel + 1)
        _told.add(simulation)


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside, a prepared model or one of its submodules runs in float."""
    own = [module for module in model.modules() if isinstance(module, FakeQuantize)]
    with ExitStack() as stack:
        if scopes.scopes_in(model) or not own:
            simulation, names = _locate(model)
            tell_if_rounded(simulation, stacklevel=3)
            if unwrapped(model) is simulation.model:
                stack.enter_context(executing(simulation, lambda scope: None))
            else:
                stack.callback(setattr, simulation, "disabled_names", simulation.disabled_names)
                simulation.disabled_names |= set(names)
        for quantizer in own:
            stack.callback(quantizer.enable_fake_quant, quantizer.fake_quant_enabled)
            stack.callback(quantizer.enable_observer, quantizer.observer_enabled)
            quantizer.disable_fake_quant().disable_observer()
        yield
