"""Decides which weights and biases share a launch. All of it is a cache, rebuilt when the model's tensors change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.backends import fused
from qat.backends.operands import MAX_TENSORS, Bias, Rows
from qat.backends.tensor_lists import BiasList, WeightList, rows_of, upload
from qat.quantizers import distributed
from qat.quantizers.ranges import RangeTable
from qat.quantizers.weights import BiasQuantizer, TensorRef, WeightQuantizer

Member = WeightQuantizer | BiasQuantizer


class _Candidate(NamedTuple):
    member: Member
    source: TensorRef
    table: RangeTable
    kernels: ModuleType
    description: Rows | Bias


@dataclass(eq=False)
class Group:
    tensor_list: WeightList | BiasList
    table: RangeTable
    members: list[Member]
    sources: list[TensorRef]

    def tensors(self) -> list[Tensor] | None:
        """The members' tensors, unless the list no longer describes them."""
        found: list[Any] = [source.plain() for source in self.sources]
        is_current = self.tensor_list.fits(found) and fused.kernels_for(found[0]) is self.tensor_list.kernels
        return found if is_current else None


def _candidate(member: Member) -> _Candidate | None:
    weight = member.weight if isinstance(member, BiasQuantizer) else member
    source, table = member.source, weight.table
    tensor = None if source is None else source.plain()
    kernels = None if tensor is None else fused.kernels_for(tensor)
    if source is None or tensor is None or kernels is None or table is None or tensor.device != table.scale.device:
        return None
    description: Rows | Bias | None = None
    if isinstance(member, BiasQuantizer):
        if tensor.stride() == (1,) and weight.size in (1, len(tensor)):
            description = Bias(len(tensor), member.input_grid.parameters().scale, weight.start, int(weight.size > 1))
    elif tensor.shape == weight.shape:
        axes = weight.weight_plan.layout.output_axes
        description = rows_of(tensor, weight.block, weight.start, weight.first_multiplier, weight.view, axes)
    return None if description is None else _Candidate(member, source, table, kernels, description)


def _most_elements(device: torch.device) -> int:
    if device.type == "cpu":
        return 2**21  # malloc maps each larger block afresh, and its page faults cost more than quantizing it
    # A group's gradients all arrive at once. Small groups let ranks exchange some while others are being computed.
    return 2**23 if distributed.is_distributed() else 2**28


def _groups(members: Iterable[Member]) -> list[Group]:
    """Groups of the members that a kernel can take, in their order."""
    runs: dict[Any, list[list[_Candidate]]] = defaultdict(lambda: [[]])
    sizes: dict[Any, int] = defaultdict(int)
    for candidate in filter(None, map(_candidate, members)):
        tensor = candidate.source.whole()
        limit = _most_elements(tensor.device)
        is_strided = getattr(candidate.description, "across", 1) > 1  # which takes a kernel of its own
        kind = candidate.table, tensor.dtype, type(candidate.description), is_strided
        if runs[kind][-1] and (len(runs[kind][-1]) == MAX_TENSORS or sizes[kind] + tensor.numel() > limit):
            runs[kind].append([])
            sizes[kind] = 0
        runs[kind][-1].append(candidate)
        sizes[kind] += tensor.numel()
    groups = []
    with torch.inference_mode(False):
        for (table, dtype, description, _), parts in runs.items():
            for part in parts:
                make: Any = WeightList if description is Rows else BiasList
                made = make(part[0].kernels, [item.description for item in part], dtype, table.scale.device)
                groups.append(Group(made, table, [item.member for item in part], [item.source for item in part]))
    return groups


class Launches:
    def __init__(self) -> None:
        # For each outermost module: where to find each member that all its calls so far have used.
        self.planned: dict[str, dict[Member, tuple[Group, int] | None]] = {}
        self._alone: dict[Member, Group] = {}
        self._observed: dict[RangeTable, list[Group]] = {}
        self._norms: tuple[Tensor, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Launches, ()  # a copy of a model has other addresses

    def note(self, path: str, used: dict[Member, None]) -> None:
        """Learn from a call of the module at `path`.

        A weight that only some calls use stays alone: in a group, autograd and DDP would take it for used in all.
        """
        planned = self.planned.get(path)
        if planned is None or not planned.keys() <= used.keys():
            members = [member for member in used if planned is None or member in planned]
            self.planned[path] = dict.fromkeys(members)
            for group in _groups(members):
                self.planned[path].update((member, (group, i)) for i, member in enumerate(group.members))

    def alone(self, member: Member) -> Group | None:
        group = self._alone.get(member)
        if group is None or group.tensors() is None:
            group = next(iter(_groups([member])), None)
            if group is not None:
                self._alone[member] = group
        return group

    def observe(self, table: RangeTable, weights: Sequence[WeightQuantizer], multipliers: Tensor) -> set[Member]:
        """Show the table's observer those of its weights that a kernel can take, and return them."""
        if not table.observer.extrema_only or table.is_fixed or fused.kernels_for(table.scale) is None:
            return set()
        groups = self._observed.get(table, [])
        found = [group.tensors() for group in groups]
        if not groups or any(tensors is None for tensors in found):
            groups = self._observed[table] = _groups(weight for weight in weights if weight.table is table)
            found = [group.tensors() for group in groups]
        for group, tensors in zip(groups, found, strict=True):
            assert isinstance(group.tensor_list, WeightList) and tensors is not None
            group.tensor_list.observe(tensors, table.operands, multipliers)
        return {member for group in groups for member in group.members}

    def read_gains(self, folded: Sequence[WeightQuantizer], multipliers: Tensor) -> bool:
        """Set the multipliers of all folded weights at once. False if some BatchNorm needs the general way."""
        norms = [weight.norm for weight in folded if weight.norm is not None]
        gains: list[Any] = [None if norm.weight is None else norm.weight.plain() for norm in norms]
        variances: list[Any] = [norm.variance.plain() for norm in norms]
        device = multipliers.device
        if not norms or any(t is None or t.dtype == torch.float64 or t.device != device for t in gains + variances):
            return False
        if self._norms is None:
            rows = [(norm.eps, weight.block is None) for norm, weight in zip(norms, folded, strict=True)]
            counts = torch.tensor([weight.channel_count for weight in folded], device="cpu")
            columns = torch.tensor(rows, dtype=torch.float32, device="cpu").repeat_interleave(counts, 0)
            columns = upload(columns.T.contiguous(), device)
            self._norms = columns[0], columns[1].bool()
        eps, per_tensor = self._norms
        gain = torch.cat(gains) / (torch.cat(variances) + eps).sqrt()
        torch.where(per_tensor, gain, 1.0 - 2.0 * (gain < 0).float(), out=multipliers)
        return True
