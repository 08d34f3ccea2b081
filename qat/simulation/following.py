"""Eval mode that tells a subclass what has run. The frames of this folder are not taken for the user's code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from qat.intercept import ops
from qat.intercept.scopes import Scope
from qat.planning.placement import NO_LAYERS
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.sites import Site


class Following(Evaluation):
    """Calls `passed` with the name and the result of each layer. A fused group is one layer."""

    def __init__(self, simulation: Simulation, passed: Callable[[str, Tensor], None], scope: Scope) -> None:
        super().__init__(simulation, scope)
        self.passed = passed
        self._found: Site | None = None
        self._group: list[str] = []

    def ran(self, site: Site | None, result: Tensor) -> None:
        """Called after each op of the table, also if it has no site."""

    def viewed(self, source: Tensor, view: Tensor) -> None:
        """Called after each op that only selects or rearranges values, or pads them with zeros."""

    def __torch_function__(self, func: Any, types: Any, args: ops.Args = (), kwargs: ops.Kwargs | None = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        pads_on_grid = func is F.pad and not any(args[3:]) and not (kwargs or {}).get("value")
        if args and isinstance(args[0], Tensor) and (func in ops.VIEWS or pads_on_grid):
            for part in result if isinstance(result, tuple | list) else [result]:
                if isinstance(part, Tensor):
                    self.viewed(args[0], part)
        return result

    def find(self, key: tuple[str, str, str], scope: Scope, op: ops.Op, operands: list[Tensor]) -> Site | None:
        self._found = super().find(key, scope, op, operands)
        return self._found

    def run(self, scope: Scope, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        self._found = None
        result = super().run(scope, op, function, args, kwargs)
        if isinstance(first := result[0] if isinstance(result, tuple) else result, Tensor):
            self._tell(self._found, first)
        return result

    def _tell(self, site: Site | None, result: Tensor) -> None:
        self.ran(site, result)
        if site is None or site.plan.float_reason in NO_LAYERS:
            return
        self._group.append(site.name)
        if site.plan.fused_with is None:
            name, self._group = " + ".join(self._group), []
            self.passed(name, result)
