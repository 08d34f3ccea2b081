"""The fused kernels as ops that torch.compile takes for one node each, where the reference gives it forty.

Each comes twice. The compiler's front end sees the outer op, which autograd takes apart into the inner one, whose
kernel runs as it is, and a backward pass in plain PyTorch, which fuses with its neighbours.
Weights and biases have only the outer op, and are compiled into the kernels that cast them for autocast anyway.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qat.backends import fused
from qat.backends.grid import split_blocks
from qat.backends.operands import Ranges

_library = torch.library.Library("qat", "FRAGMENT")
_GRID = "int qmin, int qmax, float shift"
_STORED = f"Tensor x, ScalarType dtype, Tensor scale, Tensor offset, Tensor? seen, int site, {_GRID}"
_DYNAMIC = f"Tensor x, ScalarType dtype, SymInt width, {_GRID}, str mapping, float floor"


def _stored(
    x: Tensor, dtype: torch.dtype, scale: Tensor, offset: Tensor, seen: Tensor | None, site: int, *grid: Any
) -> tuple[Tensor, Tensor, Tensor]:
    y, pending = torch.empty_like(x, dtype=dtype), scale.new_empty(0) if seen is None else seen.clone()
    ranges = Ranges(fused.spec_of(*grid), scale, offset, *([scale] * 3 if seen is None else pending.unbind()))
    return y, fused.kernels_on(x).activation(x, y, ranges, site, None, seen is not None, "mask"), pending


def _dynamic(x: Tensor, dtype: torch.dtype, width: int, *grid: Any) -> tuple[Tensor, Tensor, Tensor]:
    y = torch.empty_like(x, dtype=dtype)
    return y, fused.kernels_on(x).dynamic(x, y, fused.spec_of(*grid), width), x.new_empty(0, dtype=torch.float32)


def _shapes(x: Tensor, dtype: torch.dtype, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    per_byte, seen = fused.kernels_on(x).MASKED_PER_BYTE, rest[2]
    mask = x.new_empty((x.numel() + per_byte - 1) // per_byte, dtype=torch.uint8)
    pending = torch.empty_like(seen) if isinstance(seen, Tensor) else x.new_empty(0, dtype=torch.float32)
    return torch.empty_like(x, dtype=dtype), mask, pending


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        y, mask, pending = op(x, *arguments)
        ctx.save_for_backward(mask)
        ctx.mark_non_differentiable(pending)
        ctx.per_byte, ctx.dtype = fused.kernels_on(x).MASKED_PER_BYTE, x.dtype
        return y, pending

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (passes,) = ctx.saved_tensors
        if ctx.per_byte > 1:
            bits = torch.arange(ctx.per_byte, dtype=torch.uint8, device=grad.device)
            passes = ((passes[:, None] >> bits) & 1).view(-1)[: grad.numel()]
        return torch.where(passes.view(grad.shape) != 0, grad, 0).to(ctx.dtype), None, None


def _define(name: str, schema: str, kernel: Any, keeps_order: bool) -> Any:
    _library.define(f"{name}_kernel({schema}) -> (Tensor, Tensor, Tensor)", tags=[torch.Tag.needs_exact_strides])
    _library.impl(f"{name}_kernel", kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{name}_kernel", _shapes, lib=_library)
    inner = getattr(torch.ops.qat, f"{name}_kernel").default

    def outer(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        order = list(x.dim_order()) if keeps_order else list(range(x.ndim))
        y, pending = _Masked.apply(x.permute(order).contiguous(), inner, arguments)
        return y.permute([order.index(axis) for axis in range(x.ndim)]), pending

    _library.define(f"{name}({schema}) -> (Tensor, Tensor)")
    _library.impl(name, outer, "CompositeImplicitAutograd")
    return getattr(torch.ops.qat, name).default


# With `seen`, the pending minima, maxima and events of all ranges, it also returns those with x added.
activation = _define("activation", _STORED, _stored, True)
dynamic = _define("dynamic", _DYNAMIC, _dynamic, False)


# A step may move the ranges before a pass is differentiated, as when a GAN trains. The compiler would leave out a plain
# copy, and have the backward pass read the ranges themselves.
_library.define("snapshot(Tensor[] rows) -> Tensor")
_library.impl("snapshot", torch.stack, "CompositeExplicitAutograd")
torch.library.register_fake("qat::snapshot", torch.stack, lib=_library)
snapshot = torch.ops.qat.snapshot.default


class _StandingIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, leaf: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _parts(rows: Tensor, start: int, shape: list[int], leaves: list[Tensor]) -> list[Tensor]:
    parts = [rows[row, start : start + math.prod(shape)].view(shape) for row in range(len(rows))]
    return list(map(_StandingIn.apply, parts, leaves)) if leaves else parts


# One quantizer's share of each row of a snapshot. Their gradients go to `leaves`, if there are any.
_library.define("parts(Tensor rows, int start, int[] shape, Tensor[] leaves) -> Tensor[]")
_library.impl("parts", _parts, "CompositeImplicitAutograd")
parts = torch.ops.qat.parts.default


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, input_scale: Tensor, weight_scale: Tensor) -> Tensor:
        scale = (input_scale * weight_scale).flatten().abs().double()
        return ((bias / scale).round() * scale).to(bias.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


_library.define("round_bias(Tensor bias, Tensor input_scale, Tensor weight_scale) -> Tensor")
_library.impl("round_bias", _Rounded.apply, "CompositeImplicitAutograd")
round_bias = torch.ops.qat.round_bias.default


class _Weight(torch.autograd.Function):
    """The reference, but for its division. It saves only its inputs, and leaves the rest to the compiler."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, offset: Tensor, grid: tuple[int, int, float]) -> Tensor:
        ctx.save_for_backward(x, scale, offset)
        ctx.grid = grid
        return _encode(x, scale, offset, *grid)[1] * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, offset = ctx.saved_tensors
        u, steps, inside = _encode(x, scale, offset, *ctx.grid)
        by_scale = by_offset = None
        if ctx.needs_input_grad[1]:
            by_scale = (grad * torch.where(inside, steps - u, steps)).sum_to_size(scale.shape)
        if ctx.needs_input_grad[2]:
            by_offset = (torch.where(inside, 0.0, grad) * scale).sum_to_size(offset.shape)
        return torch.where(inside, grad, 0.0), by_scale, by_offset, None


def _encode(x: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int, shift: float) -> tuple[Tensor, ...]:
    # On a GPU the compiler's float32 division is approximate. That of float64, rounded again, is exact.
    u = (x.double() / scale.double()).float() if x.is_cuda else x / scale
    unclamped = (u - shift if shift else u).round() - offset
    q = unclamped.clamp(qmin, qmax)
    return u, q + offset + shift if shift else q + offset, q == unclamped


def _weight(x: Tensor, scale: Tensor, offset: Tensor, block: list[int] | None, *grid: Any) -> Tensor:
    return _Weight.apply(*split_blocks(x.float(), scale, offset, block), grid).reshape(x.shape).to(x.dtype)


_library.define(f"weight(Tensor x, Tensor scale, Tensor offset, int[]? block, {_GRID}) -> Tensor")
_library.impl("weight", _weight, "CompositeImplicitAutograd")
weight = torch.ops.qat.weight.default
