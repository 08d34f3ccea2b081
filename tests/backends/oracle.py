"""The arithmetic in NumPy, written from its definition, and what the backends' tests share."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Triton's kernels run in its interpreter
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


class Expected(NamedTuple):
    codes: torch.Tensor
    values: torch.Tensor
    inside: torch.Tensor
    by_scale: torch.Tensor  # each element's derivative
    by_offset: torch.Tensor


def per_element(parameter, shape):
    array = parameter.detach().cpu().double().numpy()
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    for axis, size in enumerate(shape):
        array = array.repeat(size // array.shape[axis], axis)
    return array


def per_block(values, like):
    """The sum over each block of the parameter `like`."""
    counts = (1,) * (values.ndim - like.ndim) + tuple(like.shape)
    split = [n for count, size in zip(counts, values.shape, strict=True) for n in (count, size // count)]
    return torch.tensor(values.numpy().reshape(split).sum(tuple(range(1, len(split), 2)))).reshape(like.shape)


def expect(x, scale, offset, qmin, qmax, shift=0.0):
    kind = np.float64 if x.dtype == torch.float64 or qmax > 2**24 else np.float32
    s, o = (per_element(parameter, x.shape).astype(kind) for parameter in (scale, offset))
    with np.errstate(all="ignore"):
        u = x.detach().cpu().double().numpy().astype(kind) / s
        free = np.rint(u - kind(shift)) - o
        q = np.clip(free, kind(qmin), kind(qmax))
        inside = (free >= qmin) & (free <= qmax)
        steps = q + o + kind(shift)
        parts = q, steps * s, inside, np.where(inside, steps.astype(np.float64) - u, steps), np.where(inside, 0, s)
    codes, values, *rest = map(torch.tensor, parts)
    return Expected(codes, values.to(x.dtype), *rest)


def same(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach().cpu(), rtol=0, atol=0, equal_nan=True)


def sums_to(actual, terms):
    """Sums agree up to their order, so the tolerance follows the size of their terms."""
    error = (actual.detach().cpu().double() - per_block(terms.double(), actual)).abs()
    assert (error <= 1e-5 * per_block(terms.double().abs(), actual) + 1e-12).all(), error.max()


def near_ties(shape, scale, spread, dtype=torch.float32):
    """Half random values, half values on or beside a tie, where an inexact division shows."""
    steps = torch.randn(shape, dtype=torch.float64) * spread
    steps = torch.where(torch.rand(shape) < 0.5, (steps * 2).round() / 2, steps)
    return (steps * torch.tensor(per_element(scale, shape))).to(DEVICE, dtype)
