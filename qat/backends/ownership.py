"""Whether a backward pass holds the last reference to its gradient, and so may write to it.

Autograd asks the same before it adds two gradients in place. How many references it keeps itself depends on the
versions of PyTorch and Python, so they are counted on gradients that nobody else has. Any other count means no.
"""

import functools
import sys
import threading
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from qat.torch_private import in_backward, references

_Counts = tuple[int, tuple[int, ...]]


def is_unshared(direct: int, counts: tuple[int, ...]) -> bool:
    """Pass `sys.getrefcount(grad)` and `references(grad)` from `backward` itself, while `grad` has no other name.

    A Python call holds more references while a compiled function is running anywhere. The first two counts are one
    call apart, so their difference tells such states apart, and a count from one never matches in another.
    """
    return in_backward() and (direct, counts) in _unshared(counts[0] - direct)


@functools.cache
def _unshared(state: int) -> set[_Counts]:
    found: set[_Counts] = set()
    # A new thread has none of the caller's modes or hooks. Python may refuse one when it is about to exit.
    thread = threading.Thread(target=_count, args=(found,))
    with suppress(RuntimeError):
        thread.start()
        thread.join()
    return found


def _count(found: set[_Counts]) -> None:
    sys.settrace(None)  # a debugger or profiler may hold a frame's variables
    sys.setprofile(None)
    x = torch.ones(2, device="cpu", requires_grad=True)
    (_Probe.apply(x, found) * 2).sum().backward()
    (_Probe.apply(x, found).view(1, 2) * 2).sum().backward()  # a view, such as a linear layer hands back


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, found: set[_Counts]) -> Tensor:
        ctx.found = found
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.found.add((sys.getrefcount(grad), references(grad)))
        return None, None
