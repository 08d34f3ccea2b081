"""The `triton` backend: the blockwise kernels as `torch.library` ops, which compile and export treat as opaque."""

from typing import Any

import torch
from torch import Tensor

from qat.backends.grid import BlockSize, block_shape, code_dtype, value_dtype
from qat.backends.operands import Ranges
from qat.backends.triton import blockwise

name = "triton"

_forward = torch.library.custom_op("qat::blockwise", blockwise.forward, mutates_args=())
_backward = torch.library.custom_op("qat::blockwise_backward", blockwise.backward, mutates_args=())


def quantize(
    input: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int, block_size: BlockSize = None
) -> Tensor:
    blocks = block_shape(input.shape, scale, offset, block_size)
    return _forward(
        "quantize", input, scale, offset, qmin, qmax, blocks, 0.0, "int", code_dtype(input.dtype, qmin, qmax)
    )


def dequantize(input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
    blocks = block_shape(input.shape, scale, offset, block_size)
    return _forward("dequantize", input, scale, offset, 0, 1, blocks, 0.0, "int", value_dtype(input.dtype))


def quantize_dequantize(
    input: Tensor,
    scale: Tensor,
    offset: Tensor,
    qmin: int,
    qmax: int,
    block_size: BlockSize = None,
    zero_point_shift: float = 0.0,
) -> Tensor:
    blocks = block_shape(input.shape, scale, offset, block_size)
    return _forward(
        "quantize_dequantize", input, scale, offset, qmin, qmax, blocks, zero_point_shift, "int", input.dtype
    )


def round_to_floats(input: Tensor, scale: Tensor, offset: Tensor, format: str, block_size: BlockSize) -> Tensor:
    """`quantize_dequantize` for floating-point elements, whose format says what their extremes are."""
    blocks = block_shape(input.shape, scale, offset, block_size)
    return _forward("quantize_dequantize", input, scale, offset, 0, 1, blocks, 0.0, format, input.dtype)


@_forward.register_fake
def _forward_shape(function: str, x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x, dtype=rest[-1])


@_backward.register_fake
def _backward_shapes(
    function: str, grad: Tensor, x: Tensor, scale: Tensor, offset: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    needs_scale, needs_offset = rest[-2:]
    return (
        torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else grad.dtype),
        scale.new_empty(scale.shape if needs_scale else 0),
        offset.new_empty(offset.shape if needs_offset else 0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.function, x, scale, offset, *ctx.grid, _ = inputs
    # Copies, because a step may move the ranges before this pass is differentiated, as when a GAN trains.
    ctx.save_for_backward(x, scale.detach().clone(), offset.detach().clone())


def _gradients(ctx: Any, grad: Tensor, needs_scale: bool, needs_offset: bool) -> list[Tensor]:
    operands = *(tensor.detach() for tensor in ctx.saved_tensors), *ctx.grid
    grads = list(_backward(ctx.function, grad.detach(), *operands, needs_scale, needs_offset))
    if torch.is_grad_enabled():
        # A gradient penalty differentiates the input's gradient again, and that is linear in `grad`.
        grads[0] = grad * _backward(ctx.function, torch.ones_like(grad), *operands, False, False)[0]
    return grads


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[1:4]
    grads = _gradients(ctx, grad, *needs[1:])
    return None, *(g if needed else None for g, needed in zip(grads, needs, strict=True)), *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)


class _Observing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranges: Ranges, blocks: list[int]) -> Tensor:
        spec, y = ranges.spec, blockwise.forward_observing(x, ranges, blocks)
        grid = spec.qmin, spec.qmax, blocks, spec.zero_point_shift, spec.format
        _save(ctx, ("quantize_dequantize", x, ranges.scale, ranges.offset, *grid, x.dtype), y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gradients(ctx, grad, False, False)[0], None, None


def observing(x: Tensor, ranges: Ranges, block_size: BlockSize) -> Tensor | None:
    """Quantize a dense, non-empty tensor by blocks, and observe it in the same pass; None if its layout forbids."""
    blocks = block_shape(x.shape, ranges.scale, ranges.offset, block_size)
    if not blockwise.can_observe(x, blocks):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return _Observing.apply(x, ranges, blocks)
    return blockwise.forward_observing(x, ranges, blocks)
