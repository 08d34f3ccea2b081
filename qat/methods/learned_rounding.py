"""Learned rounding, block by block, after AdaRound (Nagel et al., 2020), BRECQ (Li et al., 2021) and QDrop (Wei et
al., 2022).

Each weight moves freely between its code and the next best, and is pushed ever harder to one of the two. Scales and
biases learn alongside, all towards the float block's outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qat.backends.formats import Integers
from qat.intercept import ops
from qat.intercept.recording import tensors_in, untouched
from qat.intercept.scopes import Scope
from qat.methods.layers import Layer
from qat.methods.streams import Inputs, Pass, Streams, correspond
from qat.quantizers import distributed
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.executor import apply_own_grid
from qat.simulation.sites import Site

# Adam's steps: in the gap between two codes, in the logarithm of a scale, and in a layer's mean output.
_CHOICE_RATE, _WEIGHT_SCALE_RATE, _ACTIVATION_SCALE_RATE, _BIAS_RATE = 0.05, 5e-4, 3e-3, 1e-3
_PUSH = 0.6  # at the end, beside the most that Adam can move a weight
_DROPPED = 0.5  # the share of an activation's values that stay in float at first, if it has few bits
_FEW_BITS = 6
_JUDGING = 8  # one batch in so many is not trained on, and tells whether the block has gained


class _Variables:
    """Those of one block. The choices of all its weights are one tensor, so that a step takes few launches."""

    def __init__(self, layers: list[Layer], frozen: frozenset[str], activations: list[Quantizer]) -> None:
        self.layers = {layer.quantizer: layer for layer in layers}
        own, other, shares = [], [], []
        for layer in layers:
            quantizer, weight = layer.quantizer, layer.weight.float()
            assert layer.remainders is not None
            value, rest = layer.values(), layer.remainders
            next_best = layer.next_values(rest)
            own.append(quantizer.unscaled(value, weight).flatten())
            other.append(quantizer.unscaled(next_best, weight).flatten())
            shares.append((rest / (next_best - value)).nan_to_num(0, 0, 0).clamp(0, 0.5).flatten())
        self.sizes = [len(part) for part in own]
        self.own = torch.cat(own)
        self.gaps, self.choices = torch.cat(other) - self.own, torch.cat(shares).requires_grad_()
        self.log_scales = {
            quantizer: torch.zeros_like(quantizer.parameters().scale, requires_grad=True)
            for quantizer in (*self.layers, *activations)
            if isinstance(quantizer.format, Integers) and quantizer.spec.scale is None and quantizer.name not in frozen
        }
        self.shifts = {
            q: self.own.new_zeros(q.channel_count, requires_grad=True)
            for q in self.layers
            if self.layers[q].bias is not None
        }
        self.units: dict[WeightQuantizer, Tensor] = {}  # of the shifts

    def weights(self, choices: Tensor) -> dict[WeightQuantizer, Tensor]:
        found = {}
        for layer, flat in zip(
            self.layers.values(), self.own.addcmul(choices, self.gaps).split(self.sizes), strict=True
        ):
            weight, log_scale = flat.view(layer.quantizer.shape), self.log_scales.get(layer.quantizer)
            found[layer.quantizer] = weight if log_scale is None else weight * layer.spread(log_scale.exp())
        return found

    def optimizer(self) -> torch.optim.Adam:
        of_weights = [scale for quantizer, scale in self.log_scales.items() if quantizer in self.layers]
        of_activations = [scale for quantizer, scale in self.log_scales.items() if quantizer not in self.layers]
        groups = zip(
            ([self.choices], of_weights, of_activations, list(self.shifts.values())),
            (_CHOICE_RATE, _WEIGHT_SCALE_RATE, _ACTIVATION_SCALE_RATE, _BIAS_RATE),
            strict=True,
        )
        listed = [{"params": tensors, "lr": rate, "first_lr": rate} for tensors, rate in groups if tensors]
        return torch.optim.Adam(listed, betas=(0.9, 0.99), eps=1e-15, fused=self.own.is_cuda)

    def store(self) -> None:
        for quantizer, weight in self.weights(self.choices.round()).items():
            layer = self.layers[quantizer]
            self._store_scale(quantizer)
            layer.write(quantizer.format.reference(quantizer.scaled(weight), *quantizer.parameters(), quantizer.block))
            if quantizer in self.units:
                layer.shift(self.shifts[quantizer] * self.units[quantizer])
        for activation in self.log_scales.keys() - self.layers.keys():
            self._store_scale(activation)

    def _store_scale(self, quantizer: Quantizer) -> None:
        if quantizer in self.log_scales:
            quantizer.format.make_storable(quantizer.parameters().scale.mul_(self.log_scales[quantizer].exp()))


class _Learning(Pass):
    def __init__(
        self,
        streams: Streams,
        variables: _Variables,
        weights: dict[WeightQuantizer, Tensor],
        dropped: float,
        scope: Scope,
    ) -> None:
        super().__init__(streams.simulation, streams.rewritten, True, scope)
        self.variables, self.weights, self.dropped = variables, weights, dropped

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if not (quantizer.ready and x.numel()):
            return x
        if quantizer.table is None:
            quantized = apply_own_grid(quantizer, x)
        else:
            (scale, offset), log_scale = quantizer.parameters(), self.variables.log_scales.get(quantizer)
            scale = scale if log_scale is None else scale * log_scale.exp()
            quantized = quantizer.format.quantize_dequantize(x, scale, offset)
        if not self.dropped or quantizer.spec.bits > _FEW_BITS:
            return quantized
        return torch.where(torch.rand_like(x) < self.dropped, x, quantized)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        if quantizer in self.weights:
            return self.weights[quantizer].to(weight.dtype)
        return super().weight(site, quantizer, weight, bias)

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        result, variables = function(*args, **kwargs), self.variables
        for _, quantizer in site.weights:
            if quantizer in variables.shifts and result.numel():
                axis = 1 - len(quantizer.shape) if op.kind == "conv" else -1
                if quantizer not in variables.units:
                    rows = result.detach().movedim(axis, 0).reshape(quantizer.channel_count, -1).float()
                    variables.units[quantizer] = rows.std(1, correction=0).nan_to_num(0, 0, 0)
                shift = variables.shifts[quantizer] * variables.units[quantizer]
                result = result + shift.view(-1, *[1] * (-1 - axis)).to(result.dtype)
        return result


def learn_rounding(streams: Streams, layers: list[Layer], steps: int) -> bool:
    """Says whether the block came closer to float than it was. If not, it stays as it was."""
    simulation = streams.simulation
    with untouched(simulation.model, training=False):
        with streams.originals.in_place(streams.originals.recent):
            wanted = [_floats(streams.results(pair.exact, False)) for pair in streams.pairs]
        given = [_floats(streams.results(pair.quantized, True)) for pair in streams.pairs[:1]]
        usable = bool(given) and len(given[0]) == len(wanted[0]) and all(map(correspond, wanted[0], given[0]))
        if not all(distributed.from_all_ranks(usable)):
            return False
        samples = [(pair.quantized, targets) for pair, targets in zip(streams.pairs, wanted, strict=True)]
        judging = samples[::_JUDGING]
        samples = [sample for index, sample in enumerate(samples) if index % _JUDGING] or judging
        variables = _Variables(layers, simulation.frozen_names, _activations(streams))

        def error(sample: tuple[Inputs, list[Tensor]], choices: Tensor, dropped: float = 0.0) -> Tensor:
            result = streams.replay(
                sample[0], partial(_Learning, streams, variables, variables.weights(choices), dropped)
            )
            pairs = zip(_floats(result), sample[1], strict=False)
            errors = (torch.nn.functional.mse_loss(x.float(), y.float()) for x, y in pairs if x.shape == y.shape)
            return sum(errors, variables.own.new_zeros(()))

        def total(choices: Tensor) -> Tensor:
            found = torch.stack([error(sample, choices) for sample in judging]).sum()
            distributed.reduce([(found, "sum")])
            return found

        before = total(torch.zeros_like(variables.choices))
        for unit in variables.units.values():
            distributed.take_from_first_rank([unit])
        _train(variables, steps, lambda step, dropped: error(samples[step % len(samples)], variables.choices, dropped))
        is_better = bool(total(variables.choices.round()) < before)
    if is_better:
        variables.store()
    return is_better


def _train(variables: _Variables, steps: int, error: Callable[[int, float], Tensor]) -> None:
    optimizer, choices = variables.optimizer(), variables.choices
    leaves = [leaf for group in optimizer.param_groups for leaf in group["params"]]
    for step in range(steps):
        done = step / steps
        # A trainer's calibration pass may run under hooks that save nothing.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            loss = error(step, _DROPPED * (1 - done))
        gradients = (
            torch.autograd.grad(loss, leaves, materialize_grads=True)
            if loss.requires_grad
            else map(torch.zeros_like, leaves)
        )
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
        distributed.reduce([(leaf.grad, "sum") for leaf in leaves if leaf.grad is not None])
        for group in optimizer.param_groups[1:]:
            group["lr"] = group["first_lr"] * (1 - done)
        optimizer.step()
        choices.add_(choices - 0.5, alpha=2 * _CHOICE_RATE * _PUSH * done**2).clamp_(0, 1)


def _floats(result: Any) -> list[Tensor]:
    """The block's first result, which is the one that the next block works on."""
    return [x for x in tensors_in(result) if x.is_floating_point()][:1]


def _activations(streams: Streams) -> list[Quantizer]:
    """The stored ranges that only this block rounds to."""
    simulation, inside, outside = streams.simulation, dict[Quantizer, None](), set[Quantizer]()
    for site in simulation.sites.all:
        own = [quantizer for quantizer in (site.output, *dict(site.inputs).values()) if quantizer and quantizer.table]
        is_inside = f"{simulation.flow.nodes[site.plan.node].path}.".startswith(f"{streams.path}.") or not streams.path
        inside.update(dict.fromkeys(own)) if is_inside else outside.update(own)
    return [quantizer for quantizer in inside if quantizer.ready and quantizer not in outside]
