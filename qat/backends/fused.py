"""Fast paths that do in one pass over memory what otherwise takes several calls of a backend's three functions.

They give the reference's values. A caller asks `kernels_for` first, and composes the three functions where that
has none: under another backend, for other dtypes and devices, and while a model is compiled or traced.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import ownership
from qat.backends.grid import holds, warn_if_coarse
from qat.backends.operands import Clip, Ranges, TensorScale
from qat.backends.registry import cuda_has_triton, selection
from qat.config.schema import FLOATS, Spec

PLAIN_TYPES = (Tensor, nn.Parameter)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"qat.backends.{name}.kernels")


def kernels_for(x: Tensor) -> ModuleType | None:
    """The fused kernels of the current backend that can take `x`, if there are any."""
    if torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES or not torch_private.is_stored(x):
        return None
    family = _family(selection.name, x.is_cuda, x.is_cpu, x.dtype)
    return None if family is None else _load(family)


@torch_private.compile_time
def _family(backend: str, is_cuda: bool, is_cpu: bool, dtype: torch.dtype) -> str | None:
    if backend == "triton" or (backend == "auto" and is_cuda and cuda_has_triton()):
        return "triton" if dtype in _DTYPES else None
    return "cpu" if backend == "auto" and is_cpu and dtype == torch.float32 else None


def is_traced() -> bool:
    """Whether torch.compile is tracing, and may use the ops of `qat.backends.traced`."""
    return torch.compiler.is_dynamo_compiling() and not torch_private.is_exporting()


def traced_family(x: Tensor) -> str | None:
    """The kernels behind those ops, if they can take `x`."""
    if is_traced() and type(x) in PLAIN_TYPES:
        return _family(selection.name, x.is_cuda, x.is_cpu, x.dtype)
    return None


def kernels_on(x: Tensor) -> ModuleType:
    """For a tensor that `traced_family` has passed."""
    return _load("triton" if x.is_cuda or selection.name == "triton" else "cpu")


@functools.cache
def spec_of(qmin: int, qmax: int, shift: float, mapping: Any = "affine", floor: float = 1e-6) -> Spec:
    """As much of a spec as kernels read."""
    return Spec(qmin, qmax, mapping, zero_point_shift=shift, scale_floor=floor)


def token_width(block: tuple[int, ...] | None, x: Tensor, spec: Spec) -> int | None:
    """The `width` with which `dynamic` gives these blocks their ranges, if it can."""
    is_even = block is not None and not (block[-1] % 8 or x.shape[-1] % block[-1])
    return block[-1] if block and is_even and spec.scale is None and supports(spec, False) else None


def supports(spec: Spec, learning: bool) -> bool:
    """Fused kernels round in float32. A GPU sums the gradients of learned ranges in no fixed order.

    What they save for learning, and the ops that stand for them under the compiler, take a grid of even steps.
    """
    if spec.format in FLOATS:
        return not (spec.learned or torch.compiler.is_compiling())
    is_known = spec.format == "int" and holds(torch.float32, spec.qmin, spec.qmax)
    return is_known and not (learning and torch.are_deterministic_algorithms_enabled())


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last) or _is_dense(x.shape, x.stride())


@functools.lru_cache(maxsize=4096)
def _is_dense(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def laid_out(grad: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`grad` in the memory order of the dense tensor that it belongs to."""
    if not grad.data_ptr():  # autograd's zeros, as from `sgn`, have no memory
        return torch.empty_strided(grad.shape, strides, dtype=grad.dtype, device=grad.device).zero_()
    own = grad.stride()
    if own == strides or _same_order(grad.shape, own, strides):
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


@functools.lru_cache(maxsize=4096)
def _same_order(shape: torch.Size, strides: tuple[int, ...], others: tuple[int, ...]) -> bool:
    return all(a == b or size == 1 for a, b, size in zip(strides, others, shape, strict=True))


def needs_product(grad: Tensor) -> bool:
    """Whether to give the kernels ones, and multiply by `grad` in PyTorch: to differentiate again, or if batched."""
    return torch.is_grad_enabled() or (not torch.compiler.is_compiling() and torch_private.is_batched(grad))


def ones_for(grad: Tensor) -> Tensor:
    return torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)


def gradient_sums(learner: torch.autograd.graph.Node, spec: Spec) -> int:
    """How many of scale and offset the running backward pass learns."""
    if not torch_private.will_reach(learner):
        return 0  # `torch.autograd.grad` was asked for other tensors
    return 2 if spec.mapping == "affine" else 1


def observe(x: Tensor, lo: Tensor, hi: Tensor, nonfinite: Tensor, site: int, counts: Tensor | None = None) -> bool:
    """Add `x` to one pending range and its histogram. False means that no kernel can, and that nothing was done."""
    kernels = kernels_for(x)
    if kernels is None or x.device != lo.device or not 0 <= site < lo.numel() or not x.numel():
        return False
    if counts is not None and x.is_cuda and torch.are_deterministic_algorithms_enabled():
        return False
    kernels.observe(x if is_dense(x) else x.contiguous(), lo, hi, nonfinite, site, counts)
    return True


def activation(
    kernels: ModuleType,
    x: Tensor,
    ranges: Ranges,
    site: int,
    clip: Clip = None,
    observe: bool = False,
    in_place: bool = False,
    learner: Tensor | None = None,
    shared: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Clip, observe and quantize a non-empty tensor with the range at `site`.

    With `learner`, a leaf that requires a gradient, the backward pass adds to `ranges.gradient` whenever it would reach
    that leaf. It then needs the input, and otherwise only a mask. Triton's kernels keep the rounding error in the
    input's place: in two bytes for float32, and in one under autocast, whose gradients are no finer. `shared` and
    `dtype` are as for `dynamic`, without a learner.
    """
    warn_if_coarse(x.dtype, ranges.spec.qmin, ranges.spec.qmax)
    if not is_dense(x) or (in_place and x.is_leaf and x.requires_grad):
        y = activation(kernels, x.clone(), ranges, site, clip, observe, False, learner, shared, dtype)
        return x.copy_(y) if in_place else y
    job = kernels, ranges, site, clip, observe, in_place
    if torch.is_grad_enabled():
        if learner is not None:
            return _learned(x, learner, job)
        if x.requires_grad:
            return _masked(x, (*job, shared, dtype))
    y = x if in_place else torch.empty_like(x, dtype=dtype)
    kernels.activation(x, y, ranges, site, clip, observe, "")
    if in_place:
        torch.autograd.graph.increment_version(x)
    return y


def dynamic(
    kernels: ModuleType,
    x: Tensor,
    spec: Spec,
    width: int,
    dtype: torch.dtype | None = None,
    shared: bool = False,
    stored: TensorScale | None = None,
) -> Tensor:
    """Quantize each run of `width` values, a multiple of 8, along the last axis with the range that covers it.

    Triton's kernels can cast the result to `dtype`. A `shared` result may be differentiated by each of its readers in
    turn, so its mask is kept for as long as its graph. A spec of two levels needs its `stored` scale.
    """
    warn_if_coarse(x.dtype, spec.qmin, spec.qmax)
    job = kernels, spec, width, dtype, shared, stored
    return _dynamic(x if is_dense(x) and x.stride(-1) == 1 else x.contiguous(), job)


def _keep(ctx: Any, mask: Tensor, shared: bool) -> None:
    if shared:
        ctx.kept = (mask,)
    else:
        ctx.save_for_backward(mask)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Any, ...]) -> Tensor:
        kernels, ranges, site, clip, observe, in_place, shared, dtype = job
        y = x if in_place else torch.empty_like(x, dtype=dtype)
        _keep(ctx, kernels.activation(x, y, ranges, site, clip, observe, "mask"), shared)
        ctx.layout, ctx.stops_few = (kernels, x.stride(), x.dtype), clip is None
        if in_place:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (kernels, strides, dtype), (mask,) = ctx.layout, getattr(ctx, "kept", None) or ctx.saved_tensors
        again = needs_product(grad)
        # Zeroing the few clamped elements where they are spares a pass over all the others.
        in_place = (
            ctx.stops_few
            and not again
            and grad.dtype == dtype
            and type(grad) is Tensor
            and not torch.compiler.is_compiling()
            and ownership.is_unshared(sys.getrefcount(grad), torch_private.references(grad))
        )
        source = laid_out(ones_for(grad) if again else grad, strides)
        result = source if in_place else torch.empty_like(source, dtype=dtype)
        if in_place:
            kernels.zero_masked(result, mask)
        else:
            kernels.masked(source, result, mask)
        return grad * result if again else result, None


class _Dynamic(_Masked):
    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Any, ...]) -> Tensor:
        kernels, spec, width, dtype, shared, stored = job
        y = torch.empty_like(x, dtype=dtype)
        _keep(ctx, kernels.dynamic(x, y, spec, width, stored), shared)
        ctx.layout, ctx.stops_few = (kernels, x.stride(), x.dtype), True
        return y


class _Learned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, learner: Tensor, job: tuple[Any, ...]) -> Tensor:
        kernels, ranges, site, clip, observe, in_place = ctx.job = job
        y = x if in_place else torch.empty_like(x)
        if kernels.SAVES_SLOPES and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            save = "coarse slopes"
        elif kernels.SAVES_SLOPES and x.dtype == torch.float32:
            save = "fine slopes"
        else:
            save = "input" if in_place else ""
        ctx.save_for_backward(kernels.activation(x, y, ranges, site, clip, observe, save))
        ctx.strides = x.stride()
        if in_place:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        kernels, ranges, site, clip, _, _ = ctx.job
        saved = laid_out(ctx.saved_tensors[0], ctx.strides)  # offloading it may have changed its strides
        result = torch.empty_like(saved, dtype=grad.dtype)
        sums = gradient_sums(ctx.next_functions[1][0], ranges.spec)
        again = needs_product(grad)
        if sums or not again:
            kernels.learned(laid_out(grad, ctx.strides), saved, result, ranges, site, clip, sums)
        if again:
            kernels.learned(torch.ones_like(result), saved, result, ranges, site, clip, 0)
            result = grad * result
        return result, None, None


_masked, _dynamic, _learned = map(torch_private.direct_apply, (_Masked, _Dynamic, _Learned))
