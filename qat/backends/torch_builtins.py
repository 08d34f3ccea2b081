"""The reference backend, in plain PyTorch. Every other backend and fast path is tested against it.

With u = x / scale, R rounding half to even and h the zero-point shift:

    q = clamp(R(u - h) - offset, qmin, qmax)        y = (q + offset + h) * scale

Gradients pass straight through R. An element is inside the range when the clamp leaves it alone.

                dy/dx   dy/dscale               dy/doffset
    inside      1       q + offset + h - u      0
    clamped     0       q + offset + h          scale
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.backends.grid import BlockSize, code_dtype, compute_dtype, lacks, split_blocks, to_dtype, value_dtype
from qat.errors import QatError

name = "torch_builtins"


def quantize(
    input: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int, block_size: BlockSize = None
) -> Tensor:
    x, scale, offset = _operands(input, scale, offset, block_size, compute_dtype(input.dtype, qmin, qmax))
    return _restore(_Quantize.apply(x, scale, offset, qmin, qmax), input, code_dtype(input.dtype, qmin, qmax))


def dequantize(input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
    codes, scale, offset = _operands(input, scale, offset, block_size, compute_dtype(input.dtype))
    return _restore((codes + offset) * scale, input, value_dtype(input.dtype))


def quantize_dequantize(
    input: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: float,
    qmax: float,
    block_size: BlockSize = None,
    zero_point_shift: float = 0.0,
    rounding: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """A format other than integers gives its own `rounding` for R. It has no offset, so zeros keep their sign."""
    x, scale, offset = _operands(input, scale, offset, block_size, compute_dtype(input.dtype, qmin, qmax))
    y = _QuantizeDequantize.apply(x, scale, offset, qmin, qmax, zero_point_shift, rounding)
    return _restore(y, input, input.dtype)


def _operands(
    input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x = to_dtype(input, dtype)
    # The move matters: given a divisor on the CPU, CUDA multiplies by its reciprocal, which breaks ties differently.
    return split_blocks(x, to_dtype(scale, dtype).to(x.device), to_dtype(offset, dtype).to(x.device), block_size)


def _restore(result: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    if lacks(input.device, dtype):
        raise QatError(f"Codes of more than 24 bits need float64, which {input.device} lacks. Quantize on the CPU.")
    return (result if result.dim() == input.dim() else result.reshape(input.shape)).to(dtype).to(input.device)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int) -> Tensor:
        u = x / scale
        unclamped = u.round() - offset
        q = unclamped.clamp(qmin, qmax)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(q == unclamped, u, scale, offset)
        return q

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inside, u, scale, offset = ctx.saved_tensors
        grad = torch.where(inside, grad, 0.0)
        grad_scale = grad_offset = None
        if ctx.needs_input_grad[1]:
            grad_scale = (grad * torch.where(inside, -u / scale, 0.0)).sum_to_size(scale.shape)
        if ctx.needs_input_grad[2]:
            grad_offset = -grad.sum_to_size(offset.shape)
        return grad / scale, grad_scale, grad_offset, None, None


class _QuantizeDequantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, offset: Tensor, qmin: float, qmax: float, shift: float, rounding: Any
    ) -> Tensor:
        u = x / scale
        unclamped = (u - shift if shift else u).round() - offset if rounding is None else rounding(u)
        q = unclamped.clamp(qmin, qmax)
        steps = q if rounding is not None else q + offset + shift if shift else q + offset
        if any(ctx.needs_input_grad):
            inside = q == unclamped
            slope = torch.where(inside, steps - u, steps) if ctx.needs_input_grad[1] else None
            # Neither the input nor the scale is kept, so that the caller may overwrite them before the backward pass.
            ctx.save_for_backward(inside, slope, scale.clone() if ctx.needs_input_grad[2] else None)
            ctx.shapes = scale.shape, offset.shape
        return steps * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope, scale = ctx.saved_tensors
        grad_scale = grad_offset = None
        if slope is not None:
            grad_scale = (grad * slope).sum_to_size(ctx.shapes[0])
        if scale is not None:
            grad_offset = (torch.where(inside, 0.0, grad) * scale).sum_to_size(ctx.shapes[1])
        return torch.where(inside, grad, 0.0), grad_scale, grad_offset, None, None, None, None
