"""Agreement between ranks, in a number of collectives that does not depend on the model."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from qat.observers.base import Reduction
from qat.torch_private import is_sharded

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


def unshard(vectors: list[Tensor]) -> list[Tensor]:
    """Each 1-d tensor whole and detached. All that FSDP has sharded over one group come back in one collective."""
    whole = [vector.detach() for vector in vectors]
    groups: dict[dist.ProcessGroup, list[int]] = {}
    for index, vector in enumerate(whole):
        if is_sharded(vector):
            sharded: Any = vector
            axes = [axis for axis, placement in enumerate(sharded.placements) if not placement.is_replicate()]
            if len(axes) != 1 or not sharded.placements[axes[0]].is_shard():
                whole[index] = sharded.full_tensor()
                continue
            group, local = sharded.device_mesh.get_group(axes[0]), sharded.to_local()
            # Its own part among zeros, so that a sum over the ranks gives all of it.
            start = min(dist.get_rank(group) * math.ceil(len(vector) / dist.get_world_size(group)), len(vector))
            whole[index] = F.pad(local, (start, len(vector) - start - len(local)))
            groups.setdefault(group, []).append(index)
    for group, indices in groups.items():
        flat = torch.cat([whole[index] for index in indices])
        dist.all_reduce(flat, group=group)
        for index, part in zip(indices, flat.split([len(whole[index]) for index in indices]), strict=True):
            whole[index] = part.to(vectors[index].dtype)
    return whole


def take_from_first_rank(tensors: list[Tensor]) -> None:
    """Overwrite each tensor with rank 0's, in one collective."""
    if tensors and is_distributed():
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.broadcast(flat, src=0)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
