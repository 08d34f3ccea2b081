"""Decides when a call may stay off PyTorch's stack of modes, whose dispatch costs the host more than most launches.

A resting call sees ops only inside the modules that quantize something. Its values are the same, but it would not
notice an op that the plan lacks. So the first calls of each kind watch every op, as do some later ones, and so does
every call of a model whose path may depend on its data.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.intercept import compiling
from qat.intercept.dataflow import Dataflow
from qat.simulation.sites import Key, SiteTable

_FIRST, _EVERY = 2, 64  # the calls of one kind that watch
_KINDS = 64


@dataclass
class Kind:
    """Calls of one module, in one mode, with arguments of the same shapes."""

    calls: int = 0
    unseen: dict[Key, int] = field(default_factory=dict)  # the ops of the last watchful call that a resting one misses


class Rest:
    def __init__(self, flow: Dataflow, sites: SiteTable, modules: dict[str, nn.Module]) -> None:
        active = [site for site in sites.all if site.inputs or site.weights or site.output or site.folded_into]
        nodes = [flow.nodes[site.plan.node] for site in active]
        paths, recorded = {node.path for node in nodes}, {node.path for node in flow.nodes.values()}
        self.weights_only = not any(site.inputs or site.output or site.folded_into for site in active)
        # Each site must be found from its own module alone, since a compiled part does not see a resting call.
        self.is_possible = (
            len({(node.path, node.op, node.expression) for node in nodes}) == len(nodes)
            and not any(call.number for call in flow.calls)
            and not any(site.folded_into for site in active)
            and not any(torch_private.is_stateless_leaf(modules[path]) for path in paths if path in modules)
        )
        self.wakes_in = frozenset(paths) | {
            path
            for path, module in modules.items()
            if isinstance(module, compiling.FUSED_MODULES) or (path not in recorded and _has_matrix(module))
        }
        self.reads_values = False  # on the host, so its path may depend on them
        self.reaches_for_data = False
        self._kinds: dict[Hashable, Kind] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kinds": {}}

    def meet(
        self, path: str, training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kind | None, bool]:
        """A call's kind, unless none of that kind may rest, and whether this one does."""
        if not self.is_possible or path in self.wakes_in or torch_private.mode_count():
            return None, False
        if (self.reads_values and not self.weights_only) or (
            self.reaches_for_data and (training or not self.weights_only)
        ):
            return None, False
        shapes = () if self.weights_only else (*map(_shape, args), *kwargs, *map(_shape, kwargs.values()))
        key = path, training, torch.is_grad_enabled(), shapes
        if (kind := self._kinds.get(key)) is None:
            self._kinds = self._kinds if len(self._kinds) < _KINDS else {}
            kind = self._kinds[key] = Kind()
        kind.calls += 1
        return kind, kind.calls > _FIRST and kind.calls % _EVERY != 0


def _has_matrix(module: nn.Module) -> bool:
    return any(not nn.parameter.is_lazy(own) and own.ndim > 1 for own in module.parameters(recurse=False))


def _shape(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.ndim if value.is_nested else value.shape
    if isinstance(value, dict):
        return (*value, *map(_shape, value.values()))
    if isinstance(value, list | tuple):
        return tuple(map(_shape, value))
    return value if isinstance(value, int | str) else type(value)
