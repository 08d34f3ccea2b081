"""The layers and norms of a model whose tensors can be changed with no effect on any other op."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from qat.intercept import scopes
from qat.intercept.dataflow import BUFFER, PARAMETER, Layout, Node, reachable
from qat.methods.transforms.trial import Trial
from qat.planning.analysis import Analysis
from qat.quantizers.weights import TensorRef, WeightQuantizer
from qat.simulation.sites import Site

_LAYERS = frozenset({"conv", "conv_transpose", "linear", "matmul"})
_NORMS = frozenset({"layer_norm", "rms_norm", "group_norm"})


@dataclass(frozen=True, eq=False)
class Layer:
    site: Site
    slot: int  # of its input among the op's operands
    layout: Layout
    weight: Tensor
    after: tuple[Tensor, ...]  # these scale with the output: a bias, or a folded BatchNorm's gain and bias

    @property
    def quantizer(self) -> WeightQuantizer | None:
        return self.site.weights[0][1] if self.site.weights else None

    @property
    def is_per_tensor(self) -> bool:
        return self.quantizer is not None and self.quantizer.block is None

    @property
    def has_norm(self) -> bool:
        return self.quantizer is not None and self.quantizer.norm is not None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weight, *self.after

    @property
    def channels(self) -> int:
        return math.prod(self.layout.channels)

    @property
    def input_axis(self) -> int:
        """Of the weight."""
        return 0 if self.site.plan.kind == "conv_transpose" else self.layout.input_axis

    def rows_of(self, x: Tensor) -> Tensor:
        """An input of this layer, with one column for each channel."""
        x = x.movedim(1 - self.weight.ndim, -1) if self.site.plan.kind.startswith("conv") else x
        return x.reshape(-1, x.shape[-1])

    def reads(self, channels: int) -> bool:
        if self.site.plan.kind == "conv":
            groups, rest = divmod(channels, self.weight.shape[1])
            return rest == 0 and len(self.weight) % groups == 0
        return self.weight.shape[self.input_axis] == channels

    def by_input(self, weight: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """A view of `weight`, and one factor per input channel in a shape that broadcasts against it."""
        if self.site.plan.kind == "conv":
            weight = weight.unflatten(0, (len(factors) // weight.shape[1], -1))
            return weight, factors.view(len(weight), 1, -1, *[1] * (weight.ndim - 3))
        return weight, factors.view([-1 if index == self.input_axis else 1 for index in range(weight.ndim)])

    def folded(self) -> Tensor:
        """The weight in float32, with its BatchNorm folded in."""
        weight = self.weight.float()
        return weight if self.quantizer is None else self.quantizer.folded(weight).float().reshape(weight.shape)

    def scale_outputs(self, factors: Tensor) -> None:
        if not self.has_norm:
            self.weight.mul_(factors.view(self.layout.channels).expand(self.layout.view).reshape(self.weight.shape))
        for tensor in self.after:
            tensor.mul_(factors)

    def scale_inputs(self, factors: Tensor) -> None:
        weight, factors = self.by_input(self.weight, factors)
        weight.mul_(factors)

    def last(self, count: int) -> Layer:
        """The part of a matrix that writes its last `count` channels."""
        weight = self.weight.narrow(self.layout.output_axes[0], -count, count)
        layout = replace(self.layout, shape=tuple(weight.shape), view=tuple(weight.shape))
        return replace(self, layout=layout, weight=weight, after=tuple(tensor[-count:] for tensor in self.after))


@dataclass(frozen=True, eq=False)
class Norm:
    site: Site  # of its last op
    tensors: tuple[Tensor, ...]  # none, its gain, or its gain and its bias
    inside: frozenset[str]  # all its ops

    is_per_tensor = False

    @property
    def channels(self) -> int:
        return len(self.tensors[0]) if self.tensors else 0

    def scale_outputs(self, factors: Tensor) -> None:
        for tensor in self.tensors:
            tensor.mul_(factors)


class Parts:
    def __init__(self, trial: Trial) -> None:
        simulation = trial.simulation
        self.trial, self.flow, self.analysis = trial, simulation.flow, Analysis(simulation.flow)
        self.sites = {site.plan.node: site for site in simulation.sites.all}
        self._modules = dict(scopes.named_scopes(simulation.model))
        self.faults: dict[str, str] = {}  # by node: why its tensors cannot be changed
        self.layers = {key: layer for key in self.flow.nodes if (layer := self._layer(key)) is not None}
        self.norms = {key: norm for key in self.flow.nodes if (norm := self._norm(key)) is not None}
        folds = {site.folded_into.plan.node: key for key, site in self.sites.items() if site.folded_into}
        # By the node that gives their result.
        self.writers: dict[str, Layer | Norm] = {folds.get(key, key): layer for key, layer in self.layers.items()}
        self.writers |= self.norms

    def own(self, key: str, slot: int) -> Tensor | None:
        """The parameter, or the part of one, that this operand is and that no other op reads."""
        sources = self.flow.nodes[key].operands[slot].sources
        whole = self.stored(sources[0]) if len(sources) == 1 else None
        if whole is None:
            self.faults[key] = "has a sharded or computed weight"
            return None
        others = [user for user in self.analysis.users[sources[0]] if user != key]
        if self.flow.nodes[key].operands[slot].direct and not others:
            return whole
        # It may be a transposed matrix, a gain in another type, or one of attention's projections.
        views = [self._view(user, sources[0]) for user in (key, *others)]
        if not others and whole.ndim == 1 and self.trial.shapes.get(key, {slot: None})[slot] == whole.shape:
            return whole
        parts = [view for view in views if view is not None]
        if len(parts) == len(views) == len({view.data_ptr() for view in parts}) and (
            sum(view.numel() for view in parts) == whole.numel()
        ):
            return parts[0]
        fault = f"shares its weight with {self.sites[others[0]].name}" if others else "reads a copy of its weight"
        self.faults[key] = fault
        return None

    def stored(self, source: str) -> Tensor | None:
        is_state = source.startswith((PARAMETER, BUFFER))
        tensor = TensorRef(self._modules, source.partition(":")[2]).plain() if is_state else None
        return None if tensor is None else tensor.detach()

    def _view(self, key: str, source: str) -> Tensor | None:
        pairs = zip(self.flow.nodes[key].operands, self.trial.views.get(key, ()), strict=False)
        return next((view for operand, view in pairs if operand.sources == (source,)), None)

    def _all_own(self, places: list[tuple[str, int]]) -> tuple[Tensor, ...] | None:
        tensors = [self.own(*place) for place in places]
        return None if any(tensor is None for tensor in tensors) else tuple(t for t in tensors if t is not None)

    def _layer(self, key: str) -> Layer | None:
        node, site = self.flow.nodes[key], self.sites[key]
        weights = self.analysis.weights(node) if node.op in _LAYERS and key in self.analysis.layers else []
        layout = node.operands[weights[0]].layout if len(weights) == 1 else None
        if layout is None or len(layout.shape) < 2 or not _is_plain(node, weights[0], layout):
            return None
        places = [(key, weights[0])]
        if (follower := site.plan.fused_with) is not None and self._folds(follower):
            norm = self.trial.simulation.plan.sites[follower].node
            statistics = self.flow.nodes[norm].statistics
            if statistics is None or statistics.weight is None:
                return None
            places += [(norm, slot) for slot in range(3, len(self.flow.nodes[norm].operands))]
        else:
            places += [(key, slot) for slot, operand in enumerate(node.operands) if operand.role == "bias"]
        tensors = self._all_own(places)
        if tensors is None or tensors[0].shape != layout.shape:
            return None
        layer = Layer(site, weights[0] - 1, layout, tensors[0], tensors[1:])
        return layer if all(tensor.shape == (layer.channels,) for tensor in layer.after) else None

    def _folds(self, index: int) -> bool:
        return self.trial.simulation.plan.sites[index].folded_into is not None

    def _norm(self, key: str) -> Norm | None:
        nodes, units = self.flow.nodes, self.analysis.units
        if self.sites[key].plan.kind not in _NORMS:
            return None

        def within(step: str) -> list[str]:
            return [source for source in self.flow.sources(step) if source in units.inside]

        inside = reachable([key], within) if key in units.ends else {key}
        places = [
            (step, slot)
            for step in nodes
            if step in inside
            for slot, operand in enumerate(nodes[step].operands)
            if self.analysis.is_parameter(operand) and not self.analysis.is_activation(operand)
        ]
        tensors = self._all_own(places)
        if tensors is None or len(tensors) > 2 or any(tensor.ndim != 1 for tensor in tensors):
            self.faults |= dict.fromkeys(inside, "has a gain that is no plain parameter of its own")
            return None
        return Norm(self.sites[key], tensors, frozenset(inside))


def _is_plain(node: Node, slot: int, layout: Layout) -> bool:
    """Whether it is a convolution, or an input times a matrix on its right."""
    return node.op.startswith("conv") or (slot > 0 and len(layout.shape) == 2 and len(layout.output_axes) == 1)
