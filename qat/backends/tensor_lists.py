"""Many weights, or many biases, as one operand: one launch forward and one backward, with autocast's cast included."""

import math
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qat import torch_private
from qat.backends.fused import PLAIN_TYPES, gradient_sums, is_dense, laid_out, needs_product, ones_for
from qat.backends.grid import warn_if_coarse
from qat.backends.operands import Bias, BiasEntry, BiasTable, Entry, Ranges, Rows, WeightTable
from qat.errors import QatError


def rows_of(
    weight: Tensor,
    block: Sequence[int] | None,
    first_range: int,
    first_multiplier: int,
    view: Sequence[int] | None = None,
    output_axes: Sequence[int] = (0,),
) -> Rows | None:
    """How a kernel sees `weight`, or None if it cannot. Blocks and axes are those of the shape `view`."""
    if weight.dim() < 2 or not weight.numel() or not is_dense(weight):
        return None
    seen = weight if view is None else weight.view(tuple(view))
    shape, strides = seen.shape, seen.stride()
    if block is None and first_multiplier < 0:  # any rows will do
        output_axes = [max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))]
    sizes = [1 if axis in output_axes else size for axis, size in enumerate(shape)] if block is None else block
    counts = [whole // size for whole, size in zip(shape, sizes, strict=True)]
    channels = math.prod(shape[axis] for axis in output_axes)
    counted = [axis for axis, count in enumerate(counts) if count > 1]
    if math.prod(counts) * math.prod(sizes) != weight.numel() or counted != sorted(counted, key=lambda a: -strides[a]):
        return None
    is_output = [axis in output_axes for axis in counted]
    if first_multiplier >= 0 and (any(sizes[a] > 1 for a in output_axes) or is_output != sorted(is_output)[::-1]):
        return None
    # From the outermost in memory: each axis as its blocks, then as the elements of one.
    by_stride = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    parts = [(length, is_row) for a in by_stride for length, is_row in ((counts[a], True), (sizes[a], False))]
    merged, place = [1, 1, 1, 1], 0
    for length, is_row in parts:
        place += length > 1 and is_row == bool(place % 2)
        if place == len(merged):
            return None
        merged[place] *= length
    ranges = first_range, int(block is not None), first_multiplier, max(1, math.prod(counts) // channels)
    return Rows(tuple(weight.shape), weight.stride(), math.prod(sizes), *ranges, *merged[2:])


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor without waiting for the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class _TensorList:
    """Tensors whose results are views of one flat tensor."""

    def __init__(
        self, layouts: Sequence[tuple[tuple[int, ...], ...]], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.dtype, self.device = dtype, device
        # Aligned as cuBLAS and cuDNN like it.
        *self.starts, self.size = accumulate((-(-math.prod(shape) // 128) * 128 for shape, _ in layouts), initial=0)
        self.views = [(shape, strides, start) for (shape, strides), start in zip(layouts, self.starts, strict=True)]

    def fits(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether these are still laid out as they were. The kernels check nothing."""
        device = self.device
        for tensor, (shape, strides, _) in zip(tensors, self.views, strict=True):
            if tensor is None or type(tensor) not in PLAIN_TYPES or tensor.dtype != self.dtype:
                return False
            if tensor.device != device or tensor.shape != shape or tensor.stride() != strides:
                return False
        return True


class WeightList(_TensorList):
    """Up to `MAX_TENSORS` weights of one dtype and spec. With a multiplier m, a weight w becomes Q(w · m) / m."""

    def __init__(self, kernels: ModuleType, members: Sequence[Rows], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__([(member.shape, member.strides) for member in members], dtype, device)
        self.kernels = kernels
        is_scaled = any(member.first_multiplier >= 0 for member in members)
        tile = kernels.tile_shape([member.width for member in members])
        entries: list[Entry] = []
        tiles: list[int] = []
        for member, start in zip(members, self.starts, strict=True):
            rows = math.prod(member.shape) // member.width
            ranges = member.first_range, member.range_step, member.first_multiplier
            entries.append(
                Entry(
                    start, rows, member.width, *ranges, member.rows_per_channel, sum(tiles), member.across, member.run
                )
            )
            tiles.append(-(-rows // tile[0]))
        owners = torch.arange(len(members), dtype=torch.uint8, device="cpu")
        owners = upload(owners.repeat_interleave(torch.tensor(tiles, device="cpu")), device)
        on_device = upload(torch.tensor(entries, device="cpu"), device)
        is_strided = any(member.across > 1 for member in members)
        self.table = WeightTable(dtype, is_scaled, is_strided, tile, entries, on_device, owners)

    def observe(self, weights: Sequence[Tensor], ranges: Ranges, multipliers: Tensor) -> None:
        """Add the weights, times their multipliers, to their pending ranges."""
        addresses = [weight.data_ptr() for weight in weights]
        self.kernels.weights("observe", self.table, ranges, multipliers, addresses, [0], ranges.scale, self.dtype, 0)

    def quantize(
        self, weights: Sequence[Tensor], ranges: Ranges, multipliers: Tensor, dtype: torch.dtype, learner: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The quantized weights in `dtype`. `learner` is as for `fused.activation`."""
        warn_if_coarse(dtype, ranges.spec.qmin, ranges.spec.qmax)
        return _weights(learner, (self, ranges, multipliers, dtype), *weights)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, learner: Tensor | None, job: tuple[Any, ...], *weights: Tensor) -> tuple[Tensor, ...]:
        listed, ranges, multipliers, dtype = ctx.job = job
        flat = ranges.scale.new_empty(listed.size, dtype=dtype)
        addresses = [weight.data_ptr() for weight in weights]
        listed.kernels.weights("forward", listed.table, ranges, multipliers, addresses, [0], flat, dtype, 0)
        results = tuple([flat.as_strided(*view) for view in listed.views])
        # Not save_for_backward: two losses may each reach some of these weights, and both go through this node.
        ctx.weights, ctx.versions = weights, [torch_private.version(weight) for weight in weights]
        ctx.learns = learner is not None
        ctx.set_materialize_grads(False)
        if learner is None:
            ctx.mark_non_differentiable(*[y for y, w in zip(results, weights, strict=True) if not w.requires_grad])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        listed = ctx.job[0]
        for grad, weight, version in zip(grads, ctx.weights, ctx.versions, strict=True):
            if grad is not None and torch_private.version(weight) != version:
                raise QatError(
                    f"A weight of shape {tuple(weight.shape)} was changed in place between its forward and backward "
                    "pass. Step its optimizer after the backward pass."
                )
        if not listed.fits(ctx.weights) or not all(weight.data_ptr() for weight in ctx.weights):
            raise QatError("A weight was moved, cast or freed between its forward and backward pass. Run it again.")
        grads = tuple(grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads)
        sums = gradient_sums(ctx.next_functions[0][0], ctx.job[1].spec) if ctx.learns else 0
        again = any(map(needs_product, [grad for grad in grads if grad is not None][:1]))
        if sums or not again:
            results = _weight_gradients(ctx, grads, sums)
        if again:
            masks = _weight_gradients(ctx, [None if grad is None else ones_for(grad) for grad in grads], 0)
            results = [None if grad is None else grad * mask for grad, mask in zip(grads, masks, strict=True)]
        return None, None, *results


def _weight_gradients(ctx: Any, grads: Sequence[Tensor | None], sums: int) -> list[Any]:
    listed, ranges, multipliers, dtype = ctx.job
    grads = [None if g is None else laid_out(g, view[1]) for g, view in zip(grads, listed.views, strict=True)]
    addresses = [weight.data_ptr() for weight in ctx.weights]
    grad_addresses = [0 if grad is None else grad.data_ptr() for grad in grads]
    flat = ranges.scale.new_empty(listed.size, dtype=listed.dtype)
    listed.kernels.weights("backward", listed.table, ranges, multipliers, addresses, grad_addresses, flat, dtype, sums)
    return [None if grad is None else flat.as_strided(*view) for grad, view in zip(grads, listed.views, strict=True)]


class BiasList(_TensorList):
    """Up to `MAX_TENSORS` biases of one dtype, whose weights share a spec. Gradients pass straight through."""

    def __init__(self, kernels: ModuleType, members: Sequence[Bias], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__([((member.size,), (1,)) for member in members], dtype, device)
        self.kernels = kernels
        self.members = members  # keeps the input scales at their addresses
        entries = [
            BiasEntry(start, member.size, member.first_range, member.range_step, member.input_scale.data_ptr())
            for member, start in zip(members, self.starts, strict=True)
        ]
        self.table = BiasTable(dtype, entries, upload(torch.tensor(entries, device="cpu"), device))

    def quantize(self, biases: Sequence[Tensor], weight_scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return _biases((self, weight_scale, dtype), *biases)


class _Biases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *biases: Tensor) -> tuple[Tensor, ...]:
        listed, weight_scale, dtype = job
        flat = weight_scale.new_empty(listed.size, dtype=dtype)
        listed.kernels.biases(listed.table, weight_scale, [bias.data_ptr() for bias in biases], flat)
        results = tuple([flat.as_strided(*view) for view in listed.views])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y, bias in zip(results, biases, strict=True) if not bias.requires_grad])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads


_weights, _biases = map(torch_private.direct_apply, (_Weights, _Biases))
