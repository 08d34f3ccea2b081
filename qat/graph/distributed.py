"""Agreement between ranks, in a number of collectives that does not depend on the model."""

from __future__ import annotations

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qat.observers.base import Reduction

Item = TypeVar("Item")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_all_ranks(item: Item) -> list[Item]:
    if not is_distributed():
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def reduce(pending: list[tuple[Tensor, Reduction]]) -> None:
    """Reduce each tensor in place: one collective for all extrema, and one for all sums."""
    if not is_distributed():
        return
    for operation, kinds in ((dist.ReduceOp.MAX, ("min", "max")), (dist.ReduceOp.SUM, ("sum",))):
        group = [(tensor, -1 if how == "min" else 1) for tensor, how in pending if how in kinds]
        if group:
            flat = torch.cat([tensor.flatten() * sign for tensor, sign in group])
            dist.all_reduce(flat, operation)
            for (tensor, sign), part in zip(group, flat.split([tensor.numel() for tensor, _ in group]), strict=True):
                tensor.copy_(part.view_as(tensor) * sign)
