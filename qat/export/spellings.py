"""Ops that exporters lack or runtimes get wrong, spelled in others. Each gives NotImplemented where it has no need."""

from __future__ import annotations

import inspect
import math
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]


def portable(graph: fx.Graph) -> Table:
    """For `run_decompositions`."""
    table: Table = {aten.einsum.default: _einsum, aten.pad.default: _pad}
    table |= {aten.hstack.default: partial(_stack, 1), aten.vstack.default: partial(_stack, 0)}
    table |= {aten.celu.default: _celu, aten.selu.default: _selu}
    for rank in (1, 2, 3):
        table[getattr(aten, f"_upsample_nearest_exact{rank}d").vec] = _nearest_exact
        table[getattr(aten, f"avg_pool{rank}d").default] = partial(_avg_pool, rank)
        table[getattr(aten, f"adaptive_avg_pool{rank}d").default] = partial(_adaptive_avg_pool, rank)
        pool = getattr(aten, f"adaptive_max_pool{rank}d").default
        parts = [part for node in graph.find_nodes(op="call_function", target=pool) for part in node.users]
        if not any(part.args[1] == 1 and part.users for part in parts):  # nothing reads the indices
            table[pool] = partial(_adaptive_max_pool, rank)
    called = {node.target for node in graph.nodes}
    return {op: spelling for op, spelling in table.items() if op in called}


def embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    """Bags of one length as a lookup and a reduction. Lower down they have offsets, for which runtimes need a loop."""
    call = inspect.signature(F.embedding_bag).bind(*args, **kwargs).arguments
    ids, shares, mode = call["input"], call.get("per_sample_weights"), call.get("mode", "mean")
    if ids.ndim != 2 or call.get("padding_idx") is not None or call.get("max_norm") is not None:
        return F.embedding_bag(*args, **kwargs)
    rows = F.embedding(ids, call["weight"])
    reduce = getattr(torch, "amax" if mode == "max" else mode)
    return reduce(rows if shares is None else rows * shares[..., None], 1)


def _each(rank: int, sizes: int | Sequence[int]) -> list[int]:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Runtimes disagree on the windows that `ceil_mode` lets hang over, and ONNX drops a divisor."""
    if not (divisor_override or ceil_mode):
        return NotImplemented
    pool, kernel, pads = getattr(F, f"avg_pool{rank}d"), _each(rank, kernel_size), _each(rank, padding)
    steps, lengths = _each(rank, stride or kernel), x.shape[-rank:]
    if not all(isinstance(length, int) for length in lengths):
        is_alike = not (divisor_override or any(pads)) and count_include_pad
        return pool(x, kernel, steps, 0, True, False) if is_alike else NotImplemented
    beyond = list(map(partial(_padding_after, ceil_mode), lengths, kernel, steps, pads))

    def pooled(values: Tensor, before: list[int], after: list[int]) -> Tensor:
        amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
        return pool(F.pad(values, amounts) if any(amounts) else values, kernel, steps)

    result = pooled(x, pads, beyond)
    if divisor_override:
        return result * (math.prod(kernel) / divisor_override)
    # What a window's sum is divided by: the places that it has in the input, and in the padding if that counts.
    counted = pads if count_include_pad else [0] * rank
    before = [pad - own for pad, own in zip(pads, counted, strict=True)]
    after = [amount - own for amount, own in zip(beyond, counted, strict=True)]
    if not any(amount > 0 for amount in before + after):
        return result
    ones = x.new_ones([1, 1, *(length + 2 * own for length, own in zip(lengths, counted, strict=True))])
    return result / pooled(ones, before, after)[0, 0]


def _padding_after(ceil_mode: bool, length: int, size: int, step: int, pad: int) -> int:
    """How far the last window reaches beyond the input. No window starts there."""
    last = (length + 2 * pad - size + (step - 1 if ceil_mode else 0)) // step * step - pad
    return max(last - step * (last >= length) + size - length, 0)


def _windows(x: Tensor, sizes: list[int], reduce: Callable[..., Tensor]) -> Tensor:
    for axis, count in zip(range(-len(sizes), 0), sizes, strict=True):
        length = x.shape[axis]
        ends = [(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]
        x = torch.cat([reduce(x.narrow(axis, low, high - low), axis, True) for low, high in ends], axis)
    return x


def _adaptive_avg_pool(rank: int, x: Tensor, output_size: Sequence[int]) -> Any:
    sizes, lengths = _each(rank, output_size), x.shape[-rank:]
    if set(sizes) == {1} or not all(isinstance(length, int) for length in lengths):
        return NotImplemented
    if any(length % size for length, size in zip(lengths, sizes, strict=True)):
        return _windows(x, sizes, torch.mean)
    return getattr(F, f"avg_pool{rank}d")(x, [length // size for length, size in zip(lengths, sizes, strict=True)])


def _adaptive_max_pool(rank: int, x: Tensor, output_size: Sequence[int]) -> Any:
    sizes = _each(rank, output_size)
    if set(sizes) == {1}:
        result = x.amax(list(range(-rank, 0)), True)
    elif all(isinstance(length, int) for length in x.shape[-rank:]):
        result = _windows(x, sizes, torch.amax)
    else:
        return NotImplemented
    return result, torch.zeros_like(result, dtype=torch.int64)


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """Few runtimes pad in a circle."""
    if mode != "circular" or min(pad) < 0:
        return NotImplemented
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        parts = [x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)]
        x = torch.cat([part for part, size in zip(parts, (before, 1, after), strict=True) if size], axis)
    return x


def _stack(axis: int, tensors: Sequence[Tensor]) -> Any:
    """ONNX would get a sequence, which few runtimes have."""
    return torch.cat(list(tensors), axis) if all(x.ndim > 1 for x in tensors) else NotImplemented


def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x) if alpha == 1 else F.elu(x / alpha) * alpha


def _selu(x: Tensor) -> Tensor:
    return F.elu(x, 1.6732632423543772) * 1.0507009873554805


def _nearest_exact(x: Tensor, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None) -> Any:
    """At whole factors it is the plain `nearest`, which more runtimes get right."""
    is_whole = scale_factors is not None and all(factor == int(factor) for factor in scale_factors)
    return F.interpolate(x, scale_factor=scale_factors) if is_whole else NotImplemented


def _einsum(equation: str, tensors: Sequence[Tensor], **options: Any) -> Any:
    """ONNX cannot sum over an ellipsis, so its axes get letters."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "..." not in inputs or "..." in output:
        return NotImplemented
    free = "".join(letter for letter in string.ascii_lowercase if letter not in equation)
    terms = zip(inputs.split(","), tensors, strict=True)
    named = [term.replace("...", free[len(free) - (x.ndim - len(term) + 3) :]) for term, x in terms]
    return torch.einsum(f"{','.join(named)}->{output}", *tensors)
