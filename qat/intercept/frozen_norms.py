"""Finds modules that spell out a BatchNorm with fixed statistics, so that they can run, and fold, as one.

Detection backbones have them, each library under a class of its own. So they are known by what they compute: a copy
of the module is given random tensors, and its result is compared with a BatchNorm's under each reading of them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat import torch_private
from qat.intercept.dataflow import Dataflow, Statistics

_LEAST_EPS = 1e-20  # stands for none, which PyTorch refuses
_RANKS = (2, 3, 4, 5)


@dataclass(frozen=True)
class FrozenNorm:
    statistics: Statistics  # by the names of the module's own attributes
    ranks: frozenset[int]  # of the inputs for which it is one

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].ndim in self.ranks

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        own = self.statistics
        tensors: list[Any] = [name and getattr(module, name) for name in (own.mean, own.variance, own.weight, own.bias)]
        return F.batch_norm(x, tensors[0], tensors[1], tensors[2], tensors[3], eps=own.eps)


def recorded(flow: Dataflow) -> dict[str, FrozenNorm]:
    """Those that a dataflow was recorded with, by their module's path."""
    found: dict[str, FrozenNorm] = {}
    for node in flow.nodes.values():
        if node.stands_in and node.statistics is not None:
            names = {role: name.rpartition(".")[2] for role, name in vars(node.statistics).items() if type(name) is str}
            ranks = found[node.path].ranks if node.path in found else frozenset()
            found[node.path] = FrozenNorm(replace(node.statistics, **names), ranks | {node.rank})  # type: ignore[arg-type]
    return found


@torch.no_grad()
def find(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, FrozenNorm]:
    with torch.random.fork_rng([]):
        return {path: norm for path, module in modules if path and (norm := _as_batch_norm(module)) is not None}


def _as_batch_norm(module: nn.Module) -> FrozenNorm | None:
    if isinstance(module, torch_private.NormWithStatistics) or any(module.children()):
        return None
    buffers = {name: tensor for name, tensor in module.named_buffers() if tensor.is_floating_point()}
    tensors = {**buffers, **dict(module.named_parameters())}
    if len(buffers) < 2 or len(tensors) > 4 or any(map(nn.parameter.is_lazy, tensors.values())):
        return None
    if len({tensor.shape for tensor in tensors.values()}) > 1 or any(tensor.ndim != 1 for tensor in tensors.values()):
        return None
    channels = len(next(iter(tensors.values())))
    values = {name: torch.rand(channels) + 0.5 for name in tensors}
    inputs = [torch.randn(2, channels, *[2 if channels > 2 else 3] * (rank - 2)) for rank in _RANKS]
    results = [(x, y) for x in inputs if (y := _result(module, values, x)) is not None]
    for mean, variance, weight, bias in set(permutations([*tensors, None, None][:4])) if results else ():
        if mean not in buffers or variance not in buffers:
            continue
        # With nothing but a variance of zero, it divides by the root of eps.
        plain = {name: torch.full((channels,), float(name == weight)) for name in tensors}
        gain = _result(module, plain, torch.ones_like(results[0][0]))
        root = 0.0 if gain is None else float(1 / gain.flatten()[0].nan_to_num(torch.inf, torch.inf))
        norm = FrozenNorm(
            Statistics(mean, variance, weight, bias, max(float(f"{root**2:.5g}"), _LEAST_EPS)), frozenset()
        )
        twin = _with_tensors(module, values)
        ranks = frozenset(x.ndim for x, y in results if torch.allclose(norm.run(twin, x), y, rtol=1e-5, atol=1e-5))
        if ranks:
            return replace(norm, ranks=ranks)
    return None


def _with_tensors(module: nn.Module, values: dict[str, Tensor]) -> nn.Module:
    twin = copy.copy(module)
    vars(twin).update({name: copy.copy(table) for name, table in vars(module).items() if isinstance(table, dict)})
    for name, value in {**dict(module.named_buffers()), **values}.items():  # there may be a count of batches too
        is_parameter = isinstance(getattr(module, name), nn.Parameter)
        setattr(twin, name, nn.Parameter(value.clone()) if is_parameter else value.clone())
    return twin


def _result(module: nn.Module, values: dict[str, Tensor], x: Tensor) -> Tensor | None:
    """What the module makes of `x` with these tensors, if that is the same in training and in eval mode."""
    results = []
    for training in (False, True):
        twin = _with_tensors(module, values)
        twin.training = training
        try:
            results.append(type(module).forward(twin, x.clone()))
        except Exception:  # it takes other inputs, so it is no such norm
            return None
    first, second = results
    if not (isinstance(first, Tensor) and first.shape == x.shape and first.dtype == x.dtype):
        return None
    return first if torch.allclose(first, second, equal_nan=True) else None
