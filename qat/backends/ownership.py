"""Whether a backward pass holds the last reference to its gradient, and so may write to it.

Autograd asks the same before it adds two gradients in place. How many references it keeps itself depends on the
versions of PyTorch and Python, so they are counted once, on gradients that nobody else has.
"""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from qat.torch_private import references


@functools.cache
def unshared() -> frozenset[tuple[int, ...]]:
    """What `references(grad)` returns in the first line of a `backward(ctx, grad)` that has `grad` to itself."""
    with ThreadPoolExecutor(1) as pool:  # a new thread has none of the caller's modes, hooks or running backward pass
        return pool.submit(_count).result()


def _count() -> frozenset[tuple[int, ...]]:
    sys.settrace(None)  # a debugger or profiler may hold a frame's variables
    sys.setprofile(None)
    found: set[tuple[int, ...]] = set()
    x = torch.ones(2, device="cpu", requires_grad=True)
    (_Probe.apply(x, found) * 2).sum().backward()
    (_Probe.apply(x, found).view(1, 2) * 2).sum().backward()  # a view, such as a linear layer hands back
    return frozenset(found)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, found: set[tuple[int, ...]]) -> Tensor:
        ctx.found = found
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.found.add(references(grad))
        return None, None
