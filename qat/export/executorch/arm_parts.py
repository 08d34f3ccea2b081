"""Softmax, norms and arithmetic with constants as 16-bit ops of an Ethos-U, whose ranges need no calibration.

The NPU finds a reciprocal or a root in a table of 512 straight pieces, which is far off near zero. So each norm is
applied more than once: a rough factor brings a row near the right size, where the table is exact for the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qat.export.executorch.rewrites import (
    DEQUANTIZE,
    QUANTIZE,
    arguments,
    aten,
    constant,
    op_name,
    pair,
    replace,
    value_of,
)

_TOP = 2**15 - 1
_PIECES = 256  # of a table, on each side of zero
_DEPTH = 16.0  # so far below the largest score, a place has no weight
_MASKED = -1e4


class _Value(NamedTuple):
    """Codes of 16 bits, whose largest stands for `reach`."""

    codes: fx.Node
    reach: float

    def times(self, factor: float) -> _Value:
        return _Value(self.codes, self.reach * factor)

    @property
    def grid(self) -> tuple[Any, ...]:
        return self.reach / _TOP, 0, -_TOP - 1, _TOP, torch.int16


class _Parts:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def rounded(self, node: fx.Node, reach: float) -> _Value:
        return _Value(self.graph.call_function(QUANTIZE, (node, *_Value(node, reach).grid)), reach)

    def widened(self, node: fx.Node) -> _Value:
        """The result of a DQ."""
        grid: Any = node.args[1:]
        scale, zero_point, qmin, qmax, dtype = grid
        if dtype == torch.int16 and not zero_point:
            return _Value(node.all_input_nodes[0], scale * _TOP)
        return self.rounded(node, scale * _TOP / (_TOP // max(zero_point - qmin, qmax - zero_point)))

    def constant(self, tensor: Tensor) -> _Value:
        reach = float(tensor.abs().max()) or 1.0
        return _Value(constant(self.graph, (tensor / reach * _TOP).round().to(torch.int16)), reach)

    def values(self, x: _Value) -> fx.Node:
        return self.graph.call_function(DEQUANTIZE, (x.codes, *x.grid))

    def unrounded(self, op: Any, *args: Any) -> fx.Node:
        return self.graph.call_function(op, tuple(self.values(x) if isinstance(x, _Value) else x for x in args))

    def __call__(self, reach: float, op: Any, *args: Any) -> _Value:
        return self.rounded(self.unrounded(op, *args), reach)

    def mean(self, x: _Value, axes: Sequence[int], count: int, reach: float) -> _Value:
        return self(reach * count, aten.sum.dim_IntList, x, list(axes), True).times(1 / count)


def split(graph: fx.Graph) -> None:
    parts = _Parts(graph)
    for node in list(graph.nodes):
        if not node.users or (rewrite := _REWRITES.get(op_name(node))) is None:
            continue
        with graph.inserting_before(node):
            result = rewrite(parts, node)
        if result is not None:
            replace(node, result)
    graph.eliminate_dead_code()


def _is_on_grid(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is DEQUANTIZE


def _is_rounded(node: fx.Node) -> bool:
    return all(user.target is QUANTIZE for user in node.users)


def _softmax(parts: _Parts, node: fx.Node) -> fx.Node | None:
    axis, shape = node.args[1], node.meta["val"].shape
    if not _is_rounded(node) or (x := _scores(parts, node.all_input_nodes[0])) is None:
        return None
    assert isinstance(axis, int)
    axes = [axis % len(shape)]
    below = parts(_DEPTH, aten.sub.Tensor, x, parts(x.reach, aten.amax.default, x, axes, True))
    weights, largest_sum = parts(1, aten.exp.default, below), float(shape[axis])
    while largest_sum > _PIECES / 16:
        total = parts(largest_sum, aten.sum.dim_IntList, weights, axes, True)
        weights = parts(1, aten.mul.Tensor, weights, parts(1, aten.reciprocal.default, total))
        largest_sum = 2 + largest_sum / _PIECES / 4
    total = parts(largest_sum, aten.sum.dim_IntList, weights, axes, True)
    return parts.unrounded(aten.mul.Tensor, weights, parts(2, aten.reciprocal.default, total))


def _scores(parts: _Parts, node: fx.Node) -> _Value | None:
    """Scores on a grid, with their masks as addends that the CPU makes ahead of them."""
    if _is_on_grid(node):
        return parts.widened(node)
    is_filled = node.target is aten.masked_fill.Scalar and isinstance(node.args[2], int | float)
    is_added = node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs
    fill: Any = node.args[2] if is_filled else _MASKED
    if not (is_filled or is_added) or not (fill == 0 or fill <= _MASKED):
        return None
    if (x := _scores(parts, node.all_input_nodes[0])) is None:
        return None
    mask, depth = node.all_input_nodes[1], 2 * x.reach + _DEPTH
    if fill == 0:
        return parts(x.reach, aten.mul.Tensor, x, _kept(parts, mask))
    if is_filled:
        mask = parts.graph.call_function(aten.mul.Tensor, (_in_float(parts, mask), -depth))
    return parts(x.reach + depth, aten.add.Tensor, x, parts.rounded(mask, depth))


def _in_float(parts: _Parts, mask: fx.Node) -> fx.Node:
    return parts.graph.call_function(aten.to.dtype, (mask, torch.float32))


def _kept(parts: _Parts, mask: fx.Node) -> _Value:
    return parts.rounded(_in_float(parts, parts.graph.call_function(aten.logical_not.default, (mask,))), 1)


def _zeroed(parts: _Parts, node: fx.Node) -> fx.Node | None:
    x, mask, fill = node.args
    if not (_is_on_grid(x) and isinstance(x, fx.Node) and isinstance(mask, fx.Node) and fill == 0):
        return None
    product = parts.unrounded(aten.mul.Tensor, parts.widened(x), _kept(parts, mask))
    return pair(parts.graph, product, x)


def _norm(parts: _Parts, node: fx.Node) -> fx.Node | None:
    call = arguments(node)
    gain, bias = call["weight"], call.get("bias")
    are_constants = all(tensor is None or tensor.op == "get_attr" for tensor in (gain, bias))
    if not (_is_on_grid(call["input"]) and _is_rounded(node) and are_constants):
        return None
    rank, count = node.meta["val"].ndim, math.prod(call["normalized_shape"])
    axes = list(range(rank - len(call["normalized_shape"]), rank))
    eps, x = call["eps"] or torch.finfo().eps, parts.widened(call["input"])

    # A norm undoes any factor, so first give each row the whole grid. Each factor also scales `floor`, which is eps.
    largest = parts(x.reach, aten.abs.default, x)
    for axis in axes:
        largest = parts(x.reach, aten.amax.default, largest, [axis], True)
    factor = parts(min(_PIECES / x.reach, eps**-0.5), aten.reciprocal.default, largest)
    x = parts(1.15, aten.mul.Tensor, x, factor)
    floor = parts(factor.reach**2, aten.mul.Tensor, factor, factor).times(eps)
    if op_name(node) == "layer_norm":
        x = parts(2 * x.reach, aten.sub.Tensor, x, parts.mean(x, axes, count, x.reach))
    for is_last in (False, True):
        variance = parts.mean(parts(x.reach**2, aten.mul.Tensor, x, x), axes, count, 1.5)
        variance = parts(1.5 + floor.reach, aten.add.Tensor, variance, floor)
        factor = parts((_PIECES / variance.reach) ** 0.5, aten.rsqrt.default, variance)
        x = parts(1.15 * count**0.5, aten.mul.Tensor, x, factor)
        for _ in range(0 if is_last else 2):
            floor = parts(min(floor.reach * factor.reach, 1.5), aten.mul.Tensor, floor, factor)
    if gain is not None:
        weight = parts.constant(value_of(gain))
        x = parts(x.reach * weight.reach, aten.mul.Tensor, x, weight)
    return parts.values(x) if bias is None else parts.unrounded(aten.add.Tensor, x, parts.constant(value_of(bias)))


def _arithmetic(parts: _Parts, node: fx.Node) -> fx.Node | None:
    """With a number or a table, which the simulation leaves in float, or with operands of two widths."""
    kind = op_name(node)
    operands: list[Any] = list(node.args)
    if len(operands) != 2 or node.kwargs or not _is_rounded(node) or not any(map(_is_on_grid, operands)):
        return None
    known = [_known(x, node) for x in operands]
    if not all(_is_on_grid(x) or value is not None for x, value in zip(operands, known, strict=True)):
        return None
    if kind == "div":
        if known[1] is None or not known[1].all():
            return None
        kind, known[1] = "mul", 1 / known[1]
    elif all(map(_is_on_grid, operands)) and len({x.args[-1] for x in node.all_input_nodes}) == 1:
        return None
    wide = [
        parts.widened(x) if value is None else parts.constant(value) for x, value in zip(operands, known, strict=True)
    ]
    if kind == "rsub":
        kind, wide = "sub", wide[::-1]
    return parts.unrounded(getattr(aten, kind).Tensor, *wide)


def _known(operand: Any, node: fx.Node) -> Tensor | None:
    if isinstance(operand, int | float):
        value = torch.full([1] * node.meta["val"].ndim, float(operand))
    elif isinstance(operand, fx.Node) and operand.op == "get_attr":
        value = value_of(operand).float()
    else:
        return None
    return value if value.abs().max() < -_MASKED else None


_REWRITES = {
    "softmax": _softmax,
    "masked_fill": _zeroed,
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div"), _arithmetic),
}
