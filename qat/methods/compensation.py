"""Rounds the layers of a block in turn, so that after the rounded layers each gives the float model's outputs.

A layer is first fitted to those outputs by least squares, which takes up what it can of the error that reaches it.
That fit is then rounded with `gptq.py`, and the bias takes the mean of what is left. `methods.compensate` without
`methods.rounding` is GPTQ alone: each layer's own weight is rounded in turn, for its float inputs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat import torch_private
from qat.backends.formats import Integers
from qat.intercept import ops
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.methods import gptq
from qat.methods.layers import Layer
from qat.methods.streams import Enough, Inputs, Pass, Streams, correspond
from qat.observers.search import MSEObserver, search
from qat.quantizers import distributed
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.sites import Site

# Shares of the inputs' mean power, and of each one's own, that are added to it. Few inputs for a wide layer add more,
# so that they are not taken for all there is.
_OF_MEAN, _OF_OWN, _FOR_WIDTH = 0.002, 0.02, 1.0
_GPTQ_DAMPING = 0.05
_FOR_SIZE = 0.1  # what a head's weight costs more, for each time that it has the mean power of its output's weights
_MOVES = 64  # of single weights to other codes, in each output
_ROWS, _ROWS_FOR_WIDTH = 2**15, 128  # input vectors that are enough: for any layer, and for each of its inputs
_MASSIVE = 4  # times the median norm of a layer's output vectors: a larger one counts as if it had that norm
_POSITIONS = 1024  # of a convolution in one sample; beyond that they are thinned
_STACK_ELEMENTS = 2**24  # of the weights, or of their Gram matrices, that are rounded side by side
_TRIALS, _TRIAL_PRODUCTS, _TRIAL_OCTAVES = 31, 2**35, (0.06, 0.6)  # of scales: their most, cost, spacing and reach

# A layer's input, and what cuts its vectors out as [group, position, input].
_Seen = tuple[Tensor, Callable[[Tensor], Tensor]]


class _Moments:
    """Sums over a layer's quantized input vectors x, and over the errors e that they leave in its float outputs.

    Each call is summed about its own mean. Taking a mean off afterwards would leave only the products' rounding errors
    of a nearly constant input, and those are large where products run in TF32.
    """

    def __init__(self, layer: Layer, is_gptq: bool) -> None:
        zeros = partial(torch.zeros, dtype=torch.float32, device=layer.parameter.device)
        groups, width, outputs = layer.groups, layer.width, layer.quantizer.channel_count // layer.groups
        self.layer, self.is_gptq = layer, is_gptq
        self.xx, self.xe = zeros(groups, width, width), zeros(groups, width, outputs)
        self.x, self.e = zeros(groups, width, 1), zeros(groups, 1, outputs)
        self.calls = [(0, self.x.clone(), self.e.clone())]  # the count and the two means of each

    @property
    def count(self) -> int:
        return sum(count for count, _, _ in self.calls)

    def add(self, exact: _Seen, quantized: _Seen | None) -> None:
        wanted, vectors = exact[0].float().nan_to_num(0, 0, 0), exact[1]
        given = wanted
        if quantized is not None and quantized[0].shape == wanted.shape:
            given = quantized[0].float().where(correspond(wanted, quantized[0]), wanted)
        rows, weight = vectors(given), self.layer.by_input(self.layer.weight.float())
        shares = _shares(vectors(wanted) @ weight) if vectors is _rows and not self.is_gptq else 1.0
        x, e = (rows * shares).mean(1, keepdim=True), torch.zeros_like(self.e)
        rows = (rows - x).mul_(shares**0.5)
        self.xx.baddbmm_(rows.mT, rows)
        if given is not wanted:
            errors = (vectors(wanted - given) @ weight).mul_(shares**0.5)
            self.xe.baddbmm_(rows.mT, errors)
            e = errors.mul_(shares**0.5).mean(1, keepdim=True)
        self.calls.append((rows.shape[1], x.mT, e))

    def finish(self) -> None:
        """Sum over the ranks, and turn `xx` and `xe` into damped covariances, and `x` and `e` into means."""
        counts, xs, es = zip(*self.calls, strict=True)
        shares, count = self.x.new_tensor(counts), self.x.new_tensor([sum(counts)])
        distributed.reduce([(count, "sum")])
        shares, x, e = shares / count, torch.cat(xs, 2), torch.cat(es, 1)
        self.x, self.e = (x * shares).sum(2, keepdim=True), (e * shares[:, None]).sum(1, keepdim=True)
        distributed.reduce([(self.x, "sum"), (self.e, "sum")])
        centre = torch.zeros_like(self.x) if self.layer.bias is None else self.x  # a bias takes up the means
        x, e = (x - centre) * shares.sqrt(), e * shares.sqrt()[:, None]
        self.xx.div_(count).baddbmm_(x, x.mT)
        self.xe.div_(count).baddbmm_(x, e)
        distributed.reduce([(self.xx, "sum"), (self.xe, "sum")])
        own = self.xx.diagonal(dim1=1, dim2=2)
        if not self.is_gptq:
            own.mul_(1 + _OF_OWN + _FOR_WIDTH * self.layer.width / count)
            own.add_(centre[:, :, 0].square(), alpha=1e-4)  # a constant input tells nothing
        unit = own.mean(1)[:, None, None]
        for part in (self.xx, self.xe):  # without any input, each weight takes its nearest code
            part.div_(unit).nan_to_num_(0, 0, 0)
        own.add_(_GPTQ_DAMPING if self.is_gptq else _OF_MEAN)
        for part in (self.x, self.e):
            part.mul_(unit.isfinite()).nan_to_num_(0, 0, 0)


def _shares(outputs: Tensor) -> Tensor:
    """How much each vector counts, with a mean of 1.

    A few tokens of a transformer have massive activations. By squared error they would outweigh all the others, though
    the next norm leaves only each token's relative error.
    """
    norms = torch.linalg.vector_norm(outputs, dim=2, keepdim=True)
    median = norms.where(norms > 0, torch.nan).nanmedian()  # padding may be most of a batch
    shares = (_MASSIVE * median / norms).clamp_(max=1).nan_to_num_(1).square_()
    return shares / shares.mean()


def compensate(streams: Streams, stage: list[Layer]) -> list[Layer]:
    """Round layers that do not depend on each other. Returns those that some rank has run."""
    is_gptq = streams.simulation.config.methods.rounding == "nearest"
    for layer in stage if is_gptq else ():
        layer.bias = None
    with untouched(streams.simulation.model, training=False):
        found = _measure(streams, stage, is_gptq)
    with torch.autocast(streams.simulation.quantizers.device.type, enabled=False):
        for stack in _stacks(streams.simulation, found):
            _rewrite(streams, stack, is_gptq)
    return [moments.layer for moments in found]


class _Inputs(Pass):
    """Notes the inputs of some layers, and ends the pass once it has all."""

    def __init__(
        self, streams: Streams, is_quantized: bool, stage: list[Layer], seen: dict[Layer, list[_Seen]], scope: Scope
    ) -> None:
        super().__init__(streams.simulation, streams.rewritten, is_quantized, scope)
        self.layers: dict[WeightQuantizer, Layer] = {layer.quantizer: layer for layer in stage}
        self.ahead = {site for layer in stage for site in layer.sites}
        self.seen = seen

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        if site in self.ahead:
            (slot, quantizer), operands = site.weights[0], op.operands(args, kwargs)
            layer, weight, x = self.layers[quantizer], operands[slot], operands[slot - 1]
            is_stored = torch_private.view_base(weight) is layer.parameter and weight.shape == quantizer.shape
            if is_stored and function is not torch.einsum and x.numel() and not kwargs.keys() & {"alpha", "beta"}:
                is_conv = op.kind == "conv"
                x = x[None] if is_conv and x.ndim < weight.ndim else x
                layer.place = weight.stride(), int(weight.storage_offset())
                layer.groups = x.shape[1] // weight.shape[1] if is_conv else 1
                vectors = partial(_patches, weight.shape, args[3:6], kwargs) if is_conv else _rows
                self.seen[layer].append((x.clone(), vectors))
            self.ahead.remove(site)
            if not self.ahead:
                raise Enough
        return function(*args, **kwargs)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(1, -1, x.shape[-1])


def _patches(shape: torch.Size, given: ops.Args, kwargs: ops.Kwargs, x: Tensor) -> Tensor:
    kernel, defaults = shape[2:], {"stride": 1, "padding": 0, "dilation": 1}
    named = defaults | dict(zip(defaults, given, strict=False)) | kwargs

    def by_axis(value: Any) -> list[int]:
        return torch.tensor(value, device="cpu").expand(len(kernel)).tolist()

    strides, dilations = by_axis(named["stride"]), by_axis(named["dilation"])
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    if named["padding"] == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(side, side) for side in by_axis(0 if named["padding"] == "valid" else named["padding"])]
    surplus = x.shape[2:].numel() / math.prod(strides) / _POSITIONS
    thinning = round(surplus ** (1 / len(kernel))) | 1  # odd, to meet every phase of an upsampled input
    x = F.pad(x, [side for pair in reversed(sides) for side in pair])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        x = x.unfold(axis, span, stride * thinning)[..., ::dilation]
    x = x.movedim([1, *range(-len(kernel), 0)], list(range(1 + len(kernel))))  # channel and kernel, then the places
    return x.reshape(len(x) // shape[1], shape[1:].numel(), -1).mT


def _measure(streams: Streams, stage: list[Layer], is_gptq: bool) -> list[_Moments]:
    def inputs_of(inputs: Inputs, is_quantized: bool) -> dict[Layer, list[_Seen]]:
        seen: dict[Layer, list[_Seen]] = defaultdict(list)
        streams.replay(inputs, partial(_Inputs, streams, is_quantized, stage, seen))
        return seen

    found: dict[Layer, _Moments] = {}
    for pair in streams.pairs:
        with streams.originals.in_place(streams.originals.recent):
            exact = inputs_of(pair.exact, False)
        quantized = {} if is_gptq else inputs_of(pair.quantized, True)
        with torch.autocast(streams.simulation.quantizers.device.type, enabled=False):
            for layer, calls in exact.items():
                found[layer] = found.get(layer) or _Moments(layer, is_gptq)
                for seen, twin in zip(calls, chain(quantized.get(layer, ()), repeat(None)), strict=False):
                    found[layer].add(seen, twin)
        if all(layer in found and found[layer].count >= max(_ROWS, _ROWS_FOR_WIDTH * layer.width) for layer in stage):
            break
    by_rank = distributed.from_all_ranks([(layer.place, layer.groups) if layer in found else None for layer in stage])
    for layer, *places in zip(stage, *by_rank, strict=True):
        if any(places):
            layer.place, layer.groups = next(filter(None, places))
            found[layer] = found.get(layer) or _Moments(layer, is_gptq)
    return [found[layer] for layer in stage if layer in found]


def _stacks(simulation: Simulation, found: list[_Moments]) -> Iterator[list[_Moments]]:
    """Layers of one shape and spec are rounded side by side, since the time goes into launches for each input."""
    stacks: dict[Any, list[_Moments]] = defaultdict(list)
    for moments in found:
        kind = moments.layer.quantizer.spec, moments.xe.shape, _is_head(simulation, moments.layer)
        size = max(moments.xe.numel(), moments.xx.numel())
        if (len(stacks[kind]) + 1) * size > _STACK_ELEMENTS and stacks[kind]:
            yield stacks.pop(kind)
        stacks[kind].append(moments)
    yield from stacks.values()


def _rewrite(streams: Streams, stack: list[_Moments], is_gptq: bool) -> None:
    simulation, layers = streams.simulation, [moments.layer for moments in stack]
    for moments in stack:
        moments.finish()
    curvature = gptq.Curvature(torch.cat([moments.xx for moments in stack]))

    def stacked(of: Callable[[Layer], Tensor]) -> Tensor:
        return curvature.ordered(torch.cat([layer.by_input(of(layer)) for layer in layers]))

    def apart(x: Tensor) -> Iterator[Tensor]:
        return map(Layer.as_weight, layers, curvature.unordered(x).chunk(len(layers)))

    gains = stacked(lambda layer: layer.quantizer.scaled(torch.ones_like(layer.weight, dtype=torch.float32)))
    target = stacked(lambda layer: layer.weight.float())
    target = (target + curvature.solve(curvature.ordered(torch.cat([moments.xe for moments in stack])))) * gains
    searches = _may_search(simulation, layers)
    emphasis = _emphasis(target) if not is_gptq and _is_head(simulation, layers[0]) else target.new_zeros(1, 1, 1)
    if searches:
        _search_ranges(layers, apart(target), apart((curvature.costs * (1 + emphasis)).expand_as(target)))
    parameters = (stacked(lambda layer, i=i: layer.spread(layer.quantizer.parameters()[i])) for i in range(2))  # type: ignore[misc]
    grid = gptq.Grid(layers[0].quantizer.format, *parameters)
    if searches and isinstance(grid.format, Integers) and not is_gptq:
        rounded, grid = _best_of_trials(target, grid, curvature, emphasis, layers)
    else:
        rounded, _ = gptq.round_in_turn(target, grid, curvature)
    rounded, remainders = gptq.descend(target, rounded, grid, curvature, 0 if is_gptq else _MOVES)

    for moments, values, scales, rest in zip(stack, *map(apart, (rounded, grid.scale, remainders)), strict=True):
        layer = moments.layer
        written = [layer.parameter] if layer.bias is None else [layer.parameter, layer.bias]
        streams.originals.keep(written)
        before = layer.weight.to(torch.float32, copy=True)
        layer.write(values)
        layer.set_scales(scales)
        layer.remainders = rest
        if layer.bias is not None:
            layer.shift(moments.e + moments.x.mT @ layer.by_input(before - layer.weight))
        for tensor in (*written, layer.quantizer.parameters().scale):
            distributed.take_from_first_rank([tensor])


def _is_head(simulation: Simulation, layer: Layer) -> bool:
    return any(site.plan.kind != "conv" and simulation.flow.nodes[site.plan.node].returned for site in layer.sites)


def _emphasis(weights: Tensor) -> Tensor:
    """Only the largest logits count, and they come from their largest weights, which the mean error would clip."""
    power = weights.square()
    return (power / power.mean(1, keepdim=True)).nan_to_num_(0) * _FOR_SIZE


def _may_search(simulation: Simulation, layers: list[Layer]) -> bool:
    table = layers[0].quantizer.table
    is_free = (
        table is not None
        and not table.is_fixed
        and (isinstance(table.observer, MSEObserver) or table.format.scale_step > 0)
    )
    is_frozen = any(layer.quantizer.name in simulation.frozen_names for layer in layers)
    return simulation.config.methods.compensate_ranges and is_free and not is_frozen


def _search_ranges(layers: list[Layer], targets: Iterator[Tensor], costs: Iterator[Tensor]) -> None:
    """The ranges with the least error in the outputs. That in the weights would clip one that meets a huge input."""
    table = layers[0].quantizer.table
    assert table is not None
    for layer, target, own in zip(layers, targets, costs, strict=True):
        search(table.observer, target, own, layer.quantizer.block, layer.quantizer.start)
    distributed.reduce(table.observer.pending())
    table.commit()


def _best_of_trials(
    target: Tensor, grid: gptq.Grid, curvature: gptq.Curvature, emphasis: Tensor, layers: list[Layer]
) -> tuple[Tensor, gptq.Grid]:
    """Round with several scales side by side. Each output, or each layer if it has one range, keeps its best."""
    width, outputs = target.shape[1:]
    most = min(_TRIALS, _TRIAL_PRODUCTS // (target.numel() * width), _STACK_ELEMENTS // target.numel())
    half = max(0, (most - 1) // 2)
    reach = min(_TRIAL_OCTAVES[0] * half, _TRIAL_OCTAVES[1])
    factors = torch.linspace(-reach, reach, 2 * half + 1, dtype=torch.float32, device=target.device).exp2()
    targets, offsets = (x.repeat(1, 1, len(factors)) for x in (target, grid.offset))
    scales = grid.format.storable((grid.scale[:, :, None] * factors[:, None]).flatten(2))
    rounded, costs = gptq.round_in_turn(targets, gptq.Grid(grid.format, scales, offsets), curvature)
    surcharges = emphasis * curvature.gram.diagonal(dim1=1, dim2=2)[:, :, None]
    errors = (rounded - targets).unflatten(2, (-1, outputs)).square_()
    costs = costs.unflatten(2, (-1, outputs)) + errors.mul_(surcharges[:, :, None]).sum(1, keepdim=True)
    for layer, own in zip(layers, costs.chunk(len(layers)), strict=True):
        if layer.quantizer.block is None:
            own.copy_(own.sum((0, 3), keepdim=True))
    best = costs.argmin(2, keepdim=True)
    rounded, scale = (x.unflatten(2, (-1, outputs)).take_along_dim(best, 2)[:, :, 0] for x in (rounded, scales))
    return rounded, grid._replace(scale=scale)
