"""How much each layer, quantized on its own, disturbs the model's output."""

from __future__ import annotations

import math
from functools import partial

from qat.quantizers.ranges import Quantizer
from qat.report.bench import Bench
from qat.report.contents import LayerRow
from qat.report.coverage import ROOT, module_of
from qat.report.probes import OnlySites, Sparing
from qat.simulation.core import Simulation
from qat.simulation.deployed import leaders
from qat.simulation.sites import Site


def sites_by_layer(simulation: Simulation) -> dict[str, list[Site]]:
    """A layer is the ops of one module's own forward, with those that are fused into them."""
    layers: dict[str, list[Site]] = {}
    for site, leader in zip(simulation.sites.all, leaders(simulation.plan), strict=True):
        if site.inputs or site.weights or site.output or site.folded_into:
            layers.setdefault(module_of(simulation, leader) or ROOT, []).append(site)
    return layers


def by_part(bench: Bench) -> dict[str, float]:
    simulation = bench.simulation
    if not 0 < len(simulation.quantizers.weights) < len(simulation.quantizers):
        return {}
    weights: set[Quantizer] = set(simulation.quantizers.weights)
    others = {"weights": set(simulation.quantizers) - weights, "activations": weights}
    found = {part: bench.compare(partial(Sparing, simulation, spared=spared)) for part, spared in others.items()}
    return {part: sqnr for part, sqnr in found.items() if sqnr is not None}


def by_layer(bench: Bench, passes: int) -> list[LayerRow]:
    """One pass a layer or, if `passes` are too few, half for groups of neighbours and half to split the worst."""
    sites = sites_by_layer(bench.simulation)

    def measure(names: list[str]) -> float | None:
        chosen = {site for name in names for site in sites[name]}
        return bench.compare(partial(OnlySites, bench.simulation, sites=chosen), batches=1)

    layers = [name for name in sites if any(_ran(bench, site) for site in sites[name])]
    if not layers or not passes or bench.sqnr is None:
        return []
    size = 1 if len(layers) <= passes else math.ceil(len(layers) / max(passes // 2, 1))
    groups = [layers[start : start + size] for start in range(0, len(layers), size)]
    passes -= len(groups)
    rows = []
    for sqnr, group in sorted((sqnr, group) for group in groups if (sqnr := measure(group)) is not None):
        if 1 < len(group) <= passes:
            passes -= len(group)
            own = {name: measure([name]) for name in group}
            rows += [LayerRow(layer=name, sqnr=value, alone=True) for name, value in own.items() if value is not None]
        else:
            rows += [LayerRow(layer=name, sqnr=sqnr, alone=len(group) == 1) for name in group]
    # A layer that was measured in a group ranks as if the group's noise were shared evenly.
    return sorted(rows, key=lambda row: row["sqnr"] + (0 if row["alone"] else 10 * math.log10(size)))


def _ran(bench: Bench, site: Site) -> bool:
    quantizers = [quantizer for _, quantizer in (*site.inputs, *site.weights)] + [site.output]
    return any(quantizer is not None and quantizer.name in bench.statistics for quantizer in quantizers)
