"""Mixed precision: measure what each width costs each layer, then spend a size budget where it helps most."""

from __future__ import annotations

import glob
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qat import observers
from qat.backends.formats import format_of
from qat.config import QuantConfig, Spec, get_config
from qat.config.files import write_yaml
from qat.config.rules import Rule
from qat.errors import ConfigError, QatError
from qat.intercept.dataflow import reachable
from qat.methods.probing import outputs_of, relative_error
from qat.methods.selection import chosen_methods
from qat.planning import joined
from qat.quantizers import distributed
from qat.quantizers.weights import WeightQuantizer
from qat.simulation import injection
from qat.simulation.attachment import detach
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.injection import Run
from qat.simulation.inputs import runs_on

logger = logging.getLogger("qat")

_SEARCH_BATCHES = 4  # of calibration's; each runs once for every layer and width


@dataclass(frozen=True)
class BitWidths:
    """The result of `search_bits`. Layers are named by their module; those that are tied or joined count as one."""

    config: QuantConfig
    bits: dict[str, int]
    sizes: dict[str, int]  # in weights
    sensitivity: dict[str, dict[int, float]]  # noise over signal power at the model's outputs, by width

    @property
    def average_bits(self) -> float:
        return sum(self.bits[name] * size for name, size in self.sizes.items()) / sum(self.sizes.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the config as a precision YAML."""
        write_yaml(path, self.config.to_dict())

    def __str__(self) -> str:
        width = max(map(len, [*self.bits, "layer"]))
        lines = [f"{'layer':<{width}}  {'weights':>10}  bits  output SQNR in dB, by width"]
        for name, bits in self.bits.items():
            costs = "  ".join(f"{b}: {-10 * math.log10(max(e, 1e-15)):5.1f}" for b, e in self.sensitivity[name].items())
            lines.append(f"{name:<{width}}  {self.sizes[name]:>10,}  {bits:>4}  {costs}")
        return "\n".join([*lines, f"{self.average_bits:.2f} bits per weight"])


@dataclass(frozen=True)
class _RuleScope:
    """What one rule can address: the weights of a module, and of the modules that share them."""

    ops: dict[str, set[str]]  # the kinds of op that apply them, by module path
    weights: list[WeightQuantizer]


def search_bits(
    model: nn.Module,
    config: Any,
    batches: Iterable[Any],
    *,
    average_bits: float | None = None,
    max_bytes: int | None = None,
    bits: Sequence[int] = (2, 3, 4, 8),
    forward: Callable[[Any], Any] | None = None,
) -> BitWidths:
    """Choose a weight width for each layer of a float model, which is left as it was.

    Each layer is rounded to each width alone, so this runs `batches` once per layer and width.

    Args:
        config: Everything but the weights' widths is taken from it.
        batches: As for `qat.calibrate`, with its `forward`.
        average_bits: The budget, in bits per quantized weight.
        max_bytes: Or the budget for all weight codes, packed. Scales and biases come on top.
        bits: The widths to choose from.
    """
    if (average_bits is None) == (max_bytes is None):
        raise ConfigError("Give the budget as either average_bits or max_bytes.")
    if not bits:
        raise ConfigError("bits is empty. Give the widths to choose from, such as (4, 8).")
    root, config = unwrapped(model), get_config(config)
    runs = list(runs_on(root, batches, forward, "search_bits"))
    if not runs:
        raise QatError("search_bits got no batches. Was the iterator already used up?")

    # Sensitivity is measured on the equalized weights, since those are what training will round.
    equalized = [(p, p.detach().to("cpu", copy=True)) for p in root.parameters()] if config.methods.equalize else []
    undistilled = replace(config, methods=replace(config.methods, distill=0.0))
    simulation = injection.inject(root, undistilled, runs[0], chosen_methods)
    try:
        simulation.before_ranges(runs[0])
        return _search(simulation, config, runs, bits, average_bits, max_bytes)
    finally:
        detach(simulation)
        with torch.no_grad():
            for parameter, value in equalized:
                parameter.copy_(value)


def spend_budget(simulation: Simulation, runs: Sequence[Run]) -> None:
    """Give a calibrated model the widths that `methods.average_bits` allows, and calibrate it again."""
    config, switches = simulation.config, simulation.config.methods
    found = _search(simulation, config, runs[:_SEARCH_BATCHES], switches.bit_choices, switches.average_bits)
    logger.info("Bit widths:\n%s", found)
    simulation.config = replace(found.config, name=_spent_name(config))
    injection.replan(simulation, simulation.flow)
    injection.calibrate(simulation, runs)


def with_widths_of(config: QuantConfig, found: QuantConfig) -> QuantConfig:
    """`config` with its budget spent as in `found`, if that is what `spend_budget` made of such a config."""
    if config.methods.average_bits is None or found.name != _spent_name(config):
        return config
    own = sum(not rule.optional for rule in config.rules)  # a preset's may have changed since
    rules = (*config.rules, *filter(_sets_width, [rule for rule in found.rules if not rule.optional][own:]))
    return replace(config, name=found.name, rules=rules, methods=replace(config.methods, average_bits=None))


def _sets_width(rule: Rule) -> bool:
    """Whether `_with_bits` could have written it. Any other is a rule of the user's."""
    weight = dict(rule.parts).get("weight")
    is_plain = rule == Rule(rule.match, rule.op, (("weight", weight),))
    return is_plain and bool(rule.op) and dict(weight or ()).keys() <= {"bits"}


def _spent_name(config: QuantConfig) -> str:
    choices = ",".join(map(str, sorted(set(config.methods.bit_choices))))
    return f"{config.name}-mixed ({config.methods.average_bits:g} bits from {choices})"


def _search(
    simulation: Simulation,
    config: QuantConfig,
    runs: Sequence[Run],
    bits: Sequence[int],
    average_bits: float | None,
    max_bytes: int | None = None,
) -> BitWidths:
    layers, widths = _layers(simulation), sorted(set(bits))
    sizes = {name: sum(math.prod(w.shape) for w in layer.weights) for name, layer in layers.items()}
    total = sum(sizes.values())
    budget = 8 * max_bytes if max_bytes is not None else (average_bits or 0) * total
    if not budget >= widths[0] * total:
        raise ConfigError(
            f"The budget is too small: at {widths[0]} bits, the {total:,} weights take "
            f"{math.ceil(widths[0] * total / 8):,} bytes. Raise it, or allow fewer bits."
        )
    sensitivity = _measure(simulation, layers, widths, runs)
    chosen = _choose(sensitivity, sizes, widths, budget)
    return BitWidths(_with_bits(config, simulation, layers, chosen), chosen, sizes, sensitivity)


def _layers(simulation: Simulation) -> dict[str, _RuleScope]:
    ops: dict[str, set[str]] = defaultdict(set)
    weights: dict[str, dict[WeightQuantizer, None]] = defaultdict(dict)
    paths: dict[str, list[str]] = defaultdict(list)  # by the weight's tensor
    for site in simulation.sites.all:
        path = simulation.flow.nodes[site.plan.node].path
        for _, weight in site.weights:
            ops[path].add(site.plan.kind)
            weights[path][weight] = None
            paths[weight.weight_plan.tensor or weight.name].append(path)
    if not ops:
        raise ConfigError("The config quantizes no weight, so there are no widths to choose.")

    siblings = {path: group for group in joined.groups(ops, simulation.config.target) for path in group}

    def bound(path: str) -> Iterable[str]:
        return chain(siblings.get(path, ()), *(paths[w.weight_plan.tensor or w.name] for w in weights[path]))

    layers: dict[str, _RuleScope] = {}
    for path in ops:
        if not any(path in layer.ops for layer in layers.values()):
            tied = reachable([path], bound)
            members = [other for other in ops if other in tied]
            owned = dict.fromkeys(chain(*(weights[member] for member in members)))
            layers[path] = _RuleScope({member: ops[member] for member in members}, list(owned))
    return layers


def _with_bits(
    config: QuantConfig, simulation: Simulation, layers: dict[str, _RuleScope], bits: dict[str, int]
) -> QuantConfig:
    """`config` with a rule for each layer. A rule covers the modules below its own, so the outer ones come first."""
    wanted: dict[str, tuple[set[str], dict[str, int] | None]] = {
        path: (kinds, {"bits": bits[name]}) for name, layer in layers.items() for path, kinds in layer.ops.items()
    }
    for node in simulation.flow.nodes.values():  # what the config leaves in float below a layer stays so
        above = [kinds for path, (kinds, _) in wanted.items() if not path or node.path.startswith(f"{path}.")]
        is_covered = any(node.kind in kinds for kinds in above)
        if is_covered and node.path not in wanted and config.resolve(node.path, node.kind).weight is None:
            wanted[node.path] = set().union(*above), None
    rules = [
        {**({"match": [glob.escape(path)]} if path else {}), "op": sorted(kinds), "weight": weight}
        for path, (kinds, weight) in sorted(wanted.items(), key=lambda item: item[0].count(".") + bool(item[0]))
    ]
    document = config.to_dict()
    document["methods"]["average_bits"] = None
    return QuantConfig.from_dict({**document, "name": f"{config.name}-mixed", "rules": [*document["rules"], *rules]})


def _measure(
    simulation: Simulation, layers: dict[str, _RuleScope], widths: list[int], runs: Sequence[Run]
) -> dict[str, dict[int, float]]:
    # Made first, so that a width which the target refuses is said before the work.
    configs = {
        width: _with_bits(simulation.config, simulation, layers, dict.fromkeys(layers, width)) for width in widths
    }
    errors = {name: dict.fromkeys(widths, 0.0) for name in layers}
    expected = [outputs_of(simulation, run) for run in runs]
    for name, layer in layers.items():
        for width in widths:
            spec = configs[width].resolve(name, min(layer.ops[name])).weight
            assert spec is not None
            changes = {weight: _Rounding(weight, spec) for weight in layer.weights}
            for run, reference in zip(runs, expected, strict=True):
                errors[name][width] += relative_error(outputs_of(simulation, run, changes), reference)
    by_rank, counts = zip(*distributed.from_all_ranks((errors, len(runs))), strict=True)
    return {name: {w: sum(own[name][w] for own in by_rank) / sum(counts) for w in widths} for name in layers}


class _Rounding:
    """Rounds one weight as calibration under another spec would, and remembers the result."""

    def __init__(self, quantizer: WeightQuantizer, spec: Spec) -> None:
        self.quantizer, self.spec = quantizer, spec
        self.rounded: Tensor | None = None

    def __call__(self, weight: Tensor) -> Tensor:
        if self.rounded is None:
            quantizer, observer = self.quantizer, observers.from_spec(self.spec)
            x, shape = quantizer.scaled(weight), quantizer.weight_plan.scale_shape
            observer.allocate(math.prod(shape), x.device)
            observer.accumulate(x, quantizer.block)
            observer.commit()
            scale, zero_point = (part.view(shape) for part in observer.qparams())
            x = format_of(self.spec).quantize_dequantize(x, scale, -zero_point, quantizer.block)
            self.rounded = quantizer.unscaled(x, weight).reshape(weight.shape).to(weight.dtype)
        return self.rounded


def _choose(
    errors: dict[str, dict[int, float]], sizes: dict[str, int], widths: list[int], budget: float
) -> dict[str, int]:
    """One width per layer with the least sum of errors: a multiple-choice knapsack."""
    from scipy import optimize, sparse

    error = np.array([[errors[name][width] for width in widths] for name in sizes])
    cost = np.outer(list(sizes.values()), widths)
    # The solver's tolerances are absolute, and errors span many powers of ten. Those of an even spending set the unit.
    even = np.flatnonzero(cost.sum(0) <= budget)[-1]
    result = optimize.milp(
        (error / max(error[:, even].sum(), 1e-30)).clip(max=2).flatten() * 1e4,
        integrality=np.ones(error.size),
        bounds=optimize.Bounds(0, 1),
        constraints=[
            optimize.LinearConstraint(sparse.kron(sparse.eye(len(sizes)), np.ones((1, len(widths)))), 1, 1),
            optimize.LinearConstraint(cost.reshape(1, -1), 0, budget),
        ],
    )
    if not result.success:
        raise QatError(f"No choice of widths was found: {result.message}")
    return {name: widths[row.argmax()] for name, row in zip(sizes, result.x.reshape(error.shape), strict=True)}
