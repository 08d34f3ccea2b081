"""A model's blocks: the modules that hold a few layers in a row, such as a residual block or a transformer's layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator

from qat.intercept.scopes import named_scopes
from qat.simulation.core import Simulation
from qat.torch_private import has_forward

_DEEPEST = 5  # layers in a row; an inverted residual block with squeeze and excitation has as many


def layer_depths(simulation: Simulation) -> dict[str, int]:
    """By node, in running order: the most layers on any way from the inputs to this layer. Equals are independent."""
    flow, depths = simulation.flow, dict[str, int]()
    layers = {site.node for site in simulation.plan.sites if site.weights and site.kind != "embedding"}
    for key in flow.nodes:
        depths[key] = max((depths.get(source, 0) for source in flow.sources(key)), default=0) + (key in layers)
    return {key: depth for key, depth in depths.items() if key in layers and flow.nodes[key].in_eval}


def blocks_of(simulation: Simulation, called: Container[str] | None = None) -> list[str]:
    """Their paths, in running order. None lies in another, and a layer that is in no larger block is one itself.

    Args:
        called: The modules that are known to run by their `forward`. By default, all that have one.
    """
    nodes = simulation.flow.nodes
    if called is None:
        called = {path for path, module in named_scopes(simulation.model) if has_forward(module)}
    depths: dict[str, set[int]] = defaultdict(set)
    children: dict[str, dict[str, None]] = defaultdict(dict)
    first: dict[str, int] = {}
    for place, (key, depth) in enumerate(layer_depths(simulation).items()):
        for path in lineage(nodes[key].path):
            depths[path].add(depth)
            first.setdefault(path, place)
            if path:
                children[path.rpartition(".")[0]][path] = None
    computing = {node.path for node in nodes.values() if node.in_eval}

    def divide(path: str) -> Iterator[str]:
        parts = children[path]
        is_stack = path not in computing and all(len(depths[part]) > 1 for part in parts)
        if not parts or (path and path in called and len(depths[path]) <= _DEEPEST and not is_stack):
            yield path
        else:
            for part in parts:
                yield from divide(part)

    return sorted(divide(""), key=first.__getitem__) if depths else []


def lineage(path: str) -> list[str]:
    """The paths from the model down to this module."""
    parts = path.split(".") if path else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]
