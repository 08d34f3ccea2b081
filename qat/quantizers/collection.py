"""All quantizers of one plan: their tables, and what moves all their ranges at once."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.config import Spec
from qat.observers.base import RangeModule
from qat.planning.plan import Plan
from qat.quantizers import distributed
from qat.quantizers.launches import Launches
from qat.quantizers.memo import Memo
from qat.quantizers.ranges import Quantizer, RangeTable
from qat.quantizers.weights import WeightQuantizer

logger = logging.getLogger("qat")

_PATIENCE = 8  # steps; some tensors are always zero


class Range(NamedTuple):
    spec: Spec
    scale: Tensor
    zero_point: Tensor


class State(RangeModule):
    """All tensors of a simulation. It is no child of the model, so optimizers and DDP never see it."""

    multipliers: Tensor

    def __init__(self, tables: list[RangeTable], channels: int, device: torch.device) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.methods = nn.ModuleDict()
        self.register_buffer("multipliers", torch.ones(channels, dtype=torch.float32, device=device))


class QuantizerSet(Sequence[Quantizer]):
    """The quantizers in the plan's order. Their ranges start unknown."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        members: dict[tuple[bool, Spec], list[int]] = defaultdict(list)
        for index, planned in enumerate(plan.quantizers):
            members[planned.weight is not None, planned.spec].append(index)
        built: dict[int, Quantizer] = {}
        self.tables: list[RangeTable] = []
        for (is_weight, spec), indices in members.items():
            plans = [plan.quantizers[index] for index in indices]
            table = RangeTable(spec, plans, device) if spec.stores_range else None
            self.tables += [] if table is None else [table]
            starts = list(accumulate((planned.size for planned in plans), initial=0))
            for place, index in enumerate(indices):
                built[index] = (WeightQuantizer if is_weight else Quantizer)(plans[place], table, place, starts[place])
        self._all = [built[index] for index in range(len(built))]
        self.by_name = {quantizer.name: quantizer for quantizer in self}
        self.weights = [quantizer for quantizer in self if isinstance(quantizer, WeightQuantizer)]
        self.folded = [weight for weight in self.weights if weight.weight_plan.batch_norm is not None]
        self.state = State(self.tables, sum(weight.channel_count for weight in self.folded), device)
        self.launches, self.memo = Launches(), Memo()
        self.saw_unknown = False  # a training pass has met a quantizer without a range
        self._unknown = {quantizer.table for quantizer in self if not quantizer.ready}
        self._waited = 0
        self.stepped = False  # since the last `log_nonfinite`
        self._nonfinite_logged: dict[str, int] = {}
        self._view_multipliers()

    def __iter__(self) -> Iterator[Quantizer]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._view_multipliers()  # pickling copies views apart

    def bind(self, modules: dict[str, nn.Module]) -> None:
        self.launches = Launches()
        self.memo.clear()
        for weight in self.weights:
            weight.bind(modules)

    def _view_multipliers(self) -> None:
        parts = self.state.multipliers.split([weight.channel_count for weight in self.folded]) if self.folded else ()
        for weight, part in zip(self.folded, parts, strict=True):
            weight.multiplier, weight.first_multiplier = part.view(weight.channels), int(part.storage_offset())

    @property
    def device(self) -> torch.device:
        return self.state.multipliers.device

    def is_capturing(self) -> bool:
        """Whether what runs now is being recorded in a CUDA graph."""
        return self.state.multipliers.is_cuda and torch.cuda.is_current_stream_capturing()

    def to(self, device: torch.device) -> None:
        if device != self.device and device.type != "meta":
            with torch.inference_mode(False):
                self.state.to(device)
                self.launches = Launches()
                self.memo.clear()
                self._view_multipliers()

    @property
    def calibrated(self) -> bool:
        """Whether eval mode can run: some range is known, or none is needed."""
        stored = [quantizer for quantizer in self if quantizer.table and not quantizer.table.is_fixed]
        return not stored or any(quantizer.ready for quantizer in stored)

    def read_known(self) -> None:
        """Copy to the host which ranges are known. This waits for the device, so steps do it only until all are."""
        known = {table: table.known.tolist() for table in self.tables}
        for quantizer in self:
            if quantizer.table is not None:
                quantizer.ready = any(known[quantizer.table][quantizer.start : quantizer.start + quantizer.size])
        self._unknown = {quantizer.table for quantizer in self if not quantizer.ready}
        self.saw_unknown = False

    @torch.no_grad()
    def read_gains(self) -> None:
        """Refresh the multipliers of the weights that have a BatchNorm folded in."""
        if self.launches.read_gains(self.folded, self.state.multipliers):
            return
        refs = [weight.norm.weight for weight in self.folded if weight.norm and weight.norm.weight]
        gathered = dict(zip(refs, distributed.unshard([ref.local() for ref in refs]), strict=True))
        for weight in self.folded:
            assert weight.norm is not None and weight.multiplier is not None
            own = None if weight.norm.weight is None else gathered[weight.norm.weight]
            gain = weight.norm.gain(own).view(weight.channels)
            weight.multiplier.copy_(gain if weight.block is None else torch.where(gain < 0, -1.0, 1.0))

    @torch.no_grad()
    def read_weights(self, tables: Iterable[RangeTable]) -> None:
        """Show the weights of these tables to their observers."""
        chosen = [table for table in tables if table.holds_weights]
        done = set().union(*(self.launches.observe(table, self.weights, self.state.multipliers) for table in chosen))
        for weight in self.weights:
            tensor = None if weight.source is None or weight in done else weight.source.plain()
            weight.read_at_step = tensor is not None or weight in done
            if tensor is not None and weight.table in chosen:
                weight.observe(weight.scaled(tensor))

    @contextmanager
    def keeping(self, names: Iterable[str]) -> Iterator[None]:
        """Whatever moves the known ranges of these quantizers inside is undone on leaving."""
        kept = []
        for quantizer in filter(None, map(self.by_name.get, names)):
            if (table := quantizer.table) is not None and quantizer.ready:
                states = [table.scale, table.offset, *(state for state, _ in table.observer.saved())]
                states += [table.learner.exact_offset] if table.learner and table.learner.is_affine else []
                parts = [state.narrow(0, quantizer.start, quantizer.size) for state in states]
                kept += [(part, part.clone()) for part in parts]
        yield
        for part, before in kept:
            part.copy_(before)

    @torch.no_grad()
    def step(self, frozen: bool, learning_rate: float, grad_scale: Tensor | float | None) -> None:
        """Move the ranges by what the passes since the last step saw. If `frozen`, set only the unknown ones."""
        self.memo.clear()
        self.memo.is_blind |= self.is_capturing()
        # Another rank may have met a new site, and all ranks must take the same path.
        starting = bool(self._unknown) and (self.saw_unknown or distributed.is_distributed())
        observed = [
            table
            for table in self.tables
            if (starting and table in self._unknown) or (table.is_moved_by_steps and not (frozen or table.learner))
        ]
        self.read_gains()
        if distributed.is_distributed() and any(weight.block is None for weight in self.folded):
            # Each rank's running variances are its own by now, and DDP goes on with the first rank's.
            torch.distributed.broadcast(self.state.multipliers, 0)
        self.read_weights(observed)
        distributed.reduce([item for table in self.tables for item in table.pending(table in observed, not frozen)])
        if starting and self._began_on_zeros():
            observed = [table for table in observed if table.holds_weights]
            for table in set(self.tables) - set(observed):
                table.discard_pending()
        for table in self.tables:
            if table.is_averaged:
                table.undo_averaging()
            if not frozen:
                table.learn(learning_rate if table.is_moved_by_steps else 0.0, grad_scale)
            if table in observed:
                table.commit(only_unknown=frozen or not table.is_moved_by_steps or table.learner is not None)
        if starting:
            self.read_known()
        self.stepped = True

    def _began_on_zeros(self) -> bool:
        """Whether the first activation has seen nothing else, so that the ranges had better wait for another batch."""
        first = next((quantizer for quantizer in self if quantizer.table and not quantizer.table.holds_weights), None)
        if first is None or first.table is None or first.ready or self._waited == _PATIENCE:
            return False
        observer = first.table.observer
        is_empty = bool((observer.pending_min[first.start] == 0) & (observer.pending_max[first.start] == 0))
        self._waited += is_empty
        return is_empty

    @torch.no_grad()
    def restart_ranges(self, tables: list[RangeTable]) -> None:
        """Set the ranges from what the observers have just seen, and from the weights as they are."""
        tables = [table for table in tables if not (table.is_fixed or table.is_held)]
        self.read_weights(tables)
        distributed.reduce([item for table in tables for item in table.in_calibration.pending()])
        for table in tables:
            table.restart()
        self.read_known()
        self.log_nonfinite()

    def nonfinite_steps(self) -> dict[str, int]:
        """For each quantizer that has met NaN or infinity: in how many steps or calibrations."""
        counts = {table: table.nonfinite_steps.tolist() for table in self.tables if table.nonfinite_steps.any()}
        found = ((q.name, max(counts[q.table][q.start : q.start + q.size])) for q in self if q.table in counts)
        return {name: int(count) for name, count in found if count}

    def log_nonfinite(self) -> None:
        """Log what is new in `nonfinite_steps`. This waits for the device, so a step never does it."""
        self.stepped = False
        counts = self.nonfinite_steps()
        new = [f"{name} ({count}×)" for name, count in counts.items() if count != self._nonfinite_logged.get(name)]
        if new:
            more = f", and {len(new) - 5} more" if len(new) > 5 else ""
            logger.warning("NaN or infinite values were left out of the ranges of %s%s.", ", ".join(new[:5]), more)
        self._nonfinite_logged = counts

    def ranges(self) -> dict[str, Range]:
        """A copy of every known, stored range, by its quantizer's name."""
        stored = [(q, q.parameters()) for q in self if q.table is not None and q.ready]
        return {q.name: Range(q.spec, scale.clone(), -offset) for q, (scale, offset) in stored}
