"""Cross-layer equalization (Nagel et al., 2019), for weights that have one range per tensor.

Where only ops with f(s·x) = s·f(x) lie between the layers that write some channels and the layers that read them, a
channel can be divided by s in the former and multiplied by s in the latter. That evens out each layer's channels.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.errors import QatWarning
from qat.intercept.dataflow import BUFFER, PARAMETER, reachable
from qat.methods.probing import outputs_of, relative_error
from qat.quantizers import distributed
from qat.quantizers.weights import TensorRef
from qat.simulation.core import Method, Simulation
from qat.simulation.sites import Site

logger = logging.getLogger("qat")

_LAYERS = frozenset({"conv", "conv_transpose", "linear"})
_HOMOGENEOUS = frozenset({"relu", "leaky_relu", "prelu", "max_pool", "avg_pool", "mean", "interpolate", "add", "sub"})
_SWEEPS = 20
# Of a layer's largest weight: a channel below it is as good as dead, and is not blown up further.
_LEAST_SHARE = 2.0**-6


class _Rescalable:
    """A layer whose tensors are stored whole and serve no other op."""

    def __init__(self, site: Site, tensors: list[Tensor]) -> None:
        self.quantizer = site.weights[0][1]
        self.kind = site.plan.kind
        self.input_axis = 0 if self.kind == "conv_transpose" else self.quantizer.weight_plan.layout.input_axis
        self.weight, *self.after = tensors  # the rest scale with the output: a bias, or a BatchNorm's gain and bias

    def _by_input(self, weight: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """A view of `weight`, and one factor per input channel in a shape that broadcasts against it."""
        if self.kind == "conv":
            weight = weight.unflatten(0, (len(factors) // weight.shape[1], -1))
            return weight, factors.view(len(weight), 1, -1, *[1] * (weight.ndim - 3))
        return weight, factors.view([-1 if index == self.input_axis else 1 for index in range(weight.ndim)])

    def reads(self, channels: int) -> bool:
        if self.kind == "conv":
            groups, rest = divmod(channels, self.weight.shape[1])
            return rest == 0 and len(self.weight) % groups == 0
        return self.weight.shape[self.input_axis] == channels

    def _folded(self) -> Tensor:
        weight, norm = self.weight.float().reshape(self.quantizer.view), self.quantizer.norm
        return (weight if norm is None else weight * norm.gain().float().view(self.quantizer.channels)).abs()

    def output_shares(self) -> Tensor:
        return _shares(self._folded(), self.quantizer.channels)

    def input_shares(self, like: Tensor) -> Tensor:
        weight, factors = self._by_input(self._folded().reshape(self.weight.shape), like)
        return _shares(weight, factors.shape)

    def scale_outputs(self, factors: Tensor) -> None:
        if self.quantizer.norm is None:
            self.weight.mul_(
                factors.view(self.quantizer.channels).expand(self.quantizer.view).reshape(self.weight.shape)
            )
        for tensor in self.after:
            tensor.mul_(factors)

    def scale_inputs(self, factors: Tensor) -> None:
        weight, factors = self._by_input(self.weight, factors)
        weight.mul_(factors)


def _shares(magnitudes: Tensor, kept: tuple[int, ...]) -> Tensor:
    """Each channel's largest weight, as a share of the layer's."""
    axes = [axis for axis, size in enumerate(kept) if size == 1]
    largest = magnitudes.amax(axes).flatten()
    return (largest / largest.max()).nan_to_num(1.0).clamp(min=_LEAST_SHARE)


class _Junction(NamedTuple):
    """Channels that some layers write and others read. Residual sums make these several."""

    writers: list[_Rescalable]
    readers: list[_Rescalable]

    def rescale(self, factors: Tensor) -> None:
        for layer in self.writers:
            layer.scale_outputs(1 / factors)
        for layer in self.readers:
            layer.scale_inputs(factors)

    def balancing_factors(self) -> Tensor:
        written = torch.stack([layer.output_shares() for layer in self.writers]).amax(0)
        read = torch.stack([layer.input_shares(written) for layer in self.readers]).amax(0)
        logarithm = (written / read).log() / 2
        return (logarithm - logarithm.mean()).exp()  # the layers keep their size, which the learning rate suits


def _layers(simulation: Simulation) -> dict[str, _Rescalable]:
    users = simulation.flow.users()
    layers, derived = {}, []
    for site in simulation.sites.all:
        if site.plan.kind not in _LAYERS or len(site.weights) != 1 or len(site.weights[0][1].shape) < 2:
            continue
        quantizer = site.weights[0][1]
        norm, statistics = quantizer.norm, quantizer.weight_plan.batch_norm
        named: list[tuple[str | None, TensorRef | None]] = [(quantizer.weight_plan.tensor, quantizer.source)]
        if norm is not None and statistics is not None:
            named += [(statistics.weight, norm.weight), *([(statistics.bias, norm.bias)] if norm.bias else [])]
        elif any(operand.role == "bias" for operand in simulation.flow.nodes[site.plan.node].operands):
            named.append((site.plan.bias, site.bias))
        tensors = [tensor for _, ref in named if ref is not None and (tensor := ref.plain()) is not None]
        if quantizer.source is None or quantizer.source.plain() is None:
            derived += [quantizer.name] if quantizer.block is None else []
        elif len(tensors) == len(named) and all(
            len(users.get(f"{PARAMETER}{name}", []) + users.get(f"{BUFFER}{name}", [])) == 1 for name, _ in named
        ):
            layers[site.plan.node] = _Rescalable(site, tensors)
    if derived:
        message = f"Equalization leaves out {len(derived)} sharded or computed weights, such as {derived[0]}."
        warnings.warn(message, QatWarning, stacklevel=2)
    return layers


def _junctions(simulation: Simulation) -> Iterator[_Junction]:
    nodes, users, layers = simulation.flow.nodes, simulation.flow.users(), _layers(simulation)
    norms = {site.folded_into.plan.node: site.plan.node for site in simulation.sites.all if site.folded_into}
    writers = {norms.get(key, key): layer for key, layer in layers.items()}

    def passes(key: str) -> bool:
        return simulation.flow.is_kind(key, *_HOMOGENEOUS)

    def neighbours(key: str) -> list[str]:
        operands = nodes[key].operands[: 1 if nodes[key].kind == "prelu" else None] if passes(key) else ()
        return [*filter(passes, users.get(key, ())), *(source for operand in operands for source in operand.sources)]

    seen: set[str] = set()
    for start in writers:
        if start in seen:
            continue
        carriers = reachable([start], neighbours)
        seen |= carriers
        ends = {user for key in carriers for user in users.get(key, ()) if not passes(user)}
        is_closed = all((key in writers or passes(key)) and not nodes[key].returned for key in carriers)
        if not (is_closed and ends and ends <= layers.keys()):
            continue
        junction = _Junction(
            [layer for key, layer in writers.items() if key in carriers],
            [layer for key, layer in layers.items() if key in ends],
        )
        channels = writers[start].quantizer.channel_count
        if (
            all(layer.quantizer.channel_count == channels for layer in junction.writers)
            and all(layer.reads(channels) for layer in junction.readers)
            and any(layer.quantizer.block is None for layer in junction.writers + junction.readers)
        ):
            yield junction


def _keeps_function(
    simulation: Simulation, run: Callable[[], Any], junctions: list[_Junction], before: list[Tensor]
) -> bool:
    """Try it, since the dataflow does not show what views and constants do to channels.

    Powers of two leave float arithmetic exact, so any real difference stands out, also in half precision.
    """
    layers = {layer for junction in junctions for layer in junction.writers + junction.readers}
    saved = [(tensor, tensor.clone()) for layer in layers for tensor in (layer.weight, *layer.after)]
    generator = torch.Generator().manual_seed(0)
    try:
        for junction in junctions:
            first = junction.writers[0]
            exponents = torch.randperm(first.quantizer.channel_count, generator=generator) % 3 - 1
            junction.rescale((2.0**exponents).to(first.weight.device))
        error = relative_error(outputs_of(simulation, run), before)
    finally:
        for tensor, value in saved:
            tensor.copy_(value)
    return all(distributed.from_all_ranks(error < 1e-10))


class Equalization(Method):
    @torch.no_grad()
    def before_ranges(self, simulation: Simulation, run: Callable[[], Any]) -> None:
        if all(weight.block is not None for weight in simulation.quantizers.weights):
            return
        junctions = list(_junctions(simulation))
        before = outputs_of(simulation, run) if junctions else []
        if junctions and not _keeps_function(simulation, run, junctions, before):
            junctions = [junction for junction in junctions if _keeps_function(simulation, run, [junction], before)]
        for _ in range(_SWEEPS):
            for junction in junctions:
                junction.rescale(junction.balancing_factors())
        changed = {layer for junction in junctions for layer in junction.writers + junction.readers}
        logger.info("Equalization rescaled %d of %d weights.", len(changed), len(simulation.quantizers.weights))
