"""The ranges of a prepared model. All quantizers of one spec share flat tensors, so a step is a few launches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qat import observers
from qat.backends import fused
from qat.backends.formats import Floats, format_of
from qat.backends.operands import Ranges
from qat.config import Spec
from qat.observers.base import Observer, RangeModule, Reduction
from qat.observers.mapping import block_extrema
from qat.observers.minmax import MinMaxObserver, MovingAverageMinMaxObserver
from qat.planning.plan import QuantizerPlan
from qat.quantizers.ceilings import Ceilings
from qat.quantizers.learning import Learner


class Parameters(NamedTuple):
    scale: Tensor
    offset: Tensor  # minus the zero point


class RangeTable(RangeModule):
    """The observer, scales and offsets of all activations, or all weights, of one spec."""

    scale: Tensor
    offset: Tensor
    known: Tensor
    nonfinite_steps: Tensor

    def __init__(self, spec: Spec, plans: list[QuantizerPlan], device: torch.device) -> None:
        super().__init__()
        self.spec = spec
        self.format = format_of(spec)
        self.holds_weights = plans[0].weight is not None
        self.is_fixed = spec.scale is not None
        self.is_held = False  # its weights have been put on this very grid, which so must not move
        self.is_settled = False  # steps leave its ranges alone, and calibration does not
        self.is_averaged = False  # an average of state_dicts has left offsets, or scales, that cannot be stored
        self.shapes = [() if plan.weight is None else plan.weight.scale_shape for plan in plans]
        self.sizes = [plan.size for plan in plans]
        size = sum(self.sizes)
        self.observer = observers.from_spec(spec)
        self.observer.allocate(size, device)
        self.calibrator: Observer | None = None  # takes the observer's place while calibrating
        self.ceilings: Ceilings | None = None
        if spec.observer == "histogram_average" and not (self.holds_weights or self.is_fixed):
            self.calibrator = observers.HistogramObserver.from_spec(spec)
            self.calibrator.allocate(size, device)
            self.ceilings = Ceilings(size, device)
            for name, buffer in list(self.calibrator.named_buffers()):
                self.calibrator.register_buffer(name, buffer, persistent=False)
        self.learner = Learner(self.format, size, device) if spec.learned and not self.is_fixed else None
        options: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self.register_buffer("scale", torch.full((size,), spec.scale or 1.0, **options))
        self.register_buffer("offset", torch.full((size,), -spec.zero_point if self.is_fixed else 0, **options))
        self.register_buffer("known", torch.full((size,), self.is_fixed, device=device))
        self.register_buffer("nonfinite_steps", torch.zeros(size, **options))
        for name, buffer in self._unsaved().items():
            owner, _, leaf = name.rpartition(".")
            self.get_submodule(owner).register_buffer(leaf, buffer, persistent=False)
        self.register_load_state_dict_pre_hook(_restore_unsaved)
        self.register_load_state_dict_post_hook(_round_averages)
        self.make_views()

    def _unsaved(self) -> dict[str, Tensor]:
        """What resuming does not need. Weights in groups have millions of ranges, and are observed anew each time."""
        if not self.holds_weights or self.is_fixed:
            return {}
        found = {"observer.min_val": self.observer.min_val, "observer.max_val": self.observer.max_val}
        found |= {} if self.spec.mapping == "affine" else {"offset": self.offset}
        return found if self.learner is None else found | {"nonfinite_steps": self.nonfinite_steps}

    @property
    def is_moved_by_steps(self) -> bool:
        return not (self.is_fixed or self.is_held or self.is_settled)

    def make_views(self) -> None:
        def views(flat: Tensor) -> list[Tensor]:
            return [part.view(shape).detach() for part, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]

        pending = self.observer.pending_min, self.observer.pending_max, self.observer.nonfinite
        gradient = None if self.learner is None else self.learner.gradient
        self.operands = Ranges(self.spec, self.scale, self.offset, *pending, gradient)
        with torch.inference_mode(False):
            self.views = [Parameters(*pair) for pair in zip(views(self.scale), views(self.offset), strict=True)]
            self.leaves = self.views
            if self.learner is not None:
                # Leaves over the same memory: autograd adds their gradients straight into the learner's flat tensor.
                rows = [views(self.scale), views(self.offset)]
                for row in range(2 if self.spec.mapping == "affine" else 1):
                    for leaf, gradient in zip(rows[row], views(self.learner.gradient[row]), strict=True):
                        leaf.requires_grad_().grad = gradient
                self.leaves = [Parameters(*pair) for pair in zip(*rows, strict=True)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.scale
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        if self.scale is not before:
            self.make_views()
        return self

    def __getstate__(self) -> dict[str, Any]:
        derived = ("views", "leaves", "operands")
        return {name: value for name, value in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.make_views()

    def notice_averaging(self) -> None:
        """This waits for the device."""
        if not self.offset.is_meta:
            scale, offset = self.format.storable_grid(self.scale, self.offset)
            self.is_averaged = not (scale.equal(self.scale) and offset.equal(self.offset))

    def undo_averaging(self) -> None:
        scale, offset = self.format.storable_grid(self.scale, self.offset)
        self.scale.copy_(scale)
        self.offset.copy_(offset)
        self.is_averaged = False

    def pending(self, observed: bool, learned: bool) -> list[tuple[Tensor, Reduction]]:
        """What to reduce over ranks before `commit` and `learn`."""
        pending = self.observer.pending() if observed else []
        return [*pending, (self.learner.gradient, "sum")] if learned and self.learner is not None else pending

    @property
    def in_calibration(self) -> Observer:
        return self.observer if self.calibrator is None else self.calibrator

    def restart(self) -> None:
        """Set the ranges from what calibration has seen."""
        if self.calibrator is not None and self.ceilings is not None:
            self.observer.nonfinite.copy_(self.calibrator.nonfinite)
            self.ceilings.restart(self.calibrator)
            self.calibrator.forget()
            self.calibrator.commit()
            self.ceilings.lower(self.calibrator.min_val, self.calibrator.max_val)
            self.observer.pending_min.copy_(self.calibrator.min_val)
            self.observer.pending_max.copy_(self.calibrator.max_val)
        self.commit(restart=True)

    def commit(self, restart: bool = False, only_unknown: bool = False) -> None:
        """Move the ranges that saw data. With `restart`, and always for weights, older data no longer counts."""
        if self.ceilings is not None and not restart:
            self.ceilings.apply_to(self.observer)
        if not only_unknown and self._commit_fused(restart or self.holds_weights):
            return
        observer = self.observer
        fresh = observer.pending_min <= observer.pending_max
        self.nonfinite_steps += observer.nonfinite > 0
        if only_unknown:
            fresh &= ~self.known
        if restart or self.holds_weights:
            observer.forget(fresh)
        observer.commit()
        scale, zero_point = observer.qparams()
        torch.where(fresh, scale, self.scale, out=self.scale)
        torch.where(fresh, -zero_point, self.offset, out=self.offset)
        self.known |= fresh
        if self.learner is not None:
            self.learner.restart(fresh, self.offset)

    def _commit_fused(self, restart: bool) -> bool:
        """The same in one launch, for the observers whose rule a kernel knows."""
        observer, kernels = self.observer, fused.kernels_for(self.scale)
        is_simple = type(observer) in (MinMaxObserver, MovingAverageMinMaxObserver) and self.learner is None
        knows_scales = self.format.has_plain_scales or isinstance(self.format, Floats)
        if not (is_simple and knows_scales and kernels and fused.supports(self.spec, False)):
            return False
        state = observer.min_val, observer.max_val, self.known, self.nonfinite_steps
        kernels.commit(self.operands, *state, getattr(observer, "momentum", None), restart)
        torch.autograd.graph.increment_version([self.scale, self.offset])
        return True

    def discard_pending(self) -> None:
        self.observer.discard_pending()
        self.in_calibration.discard_pending()

    def learn(self, rate: float, grad_scale: Tensor | float | None = None) -> None:
        if self.learner is not None:
            if grad_scale is not None:
                self.learner.gradient /= grad_scale
            self.learner.update(self.scale, self.offset, rate)


def _restore_unsaved(table: RangeTable, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """From the stored grids, unless the checkpoint is of format 1, which holds these too."""
    unsaved, scale, known = table._unsaved(), state.get(prefix + "scale"), state.get(prefix + "known")
    stored = {name: state.pop(prefix + name) for name in unsaved if prefix + name in state}
    if not unsaved or scale is None or known is None or not scale.shape == known.shape == table.scale.shape:
        return  # loading says what does not fit
    known, scale = known.bool(), scale.float()
    offset = state.get(prefix + "offset", stored.get("offset"))
    offset = -table.format.qparams(-scale, scale)[1] * known if offset is None else offset
    low, high = table.format.limits(scale, offset)
    derived = {"offset": offset, "nonfinite_steps": torch.zeros(())}
    derived |= {"observer.min_val": low.where(known, math.inf), "observer.max_val": high.where(known, -math.inf)}
    for name, buffer in unsaved.items():
        buffer.copy_(stored.get(name, derived[name]))


def _round_averages(table: RangeTable, *_: Any) -> None:
    if not table.scale.is_meta and table.format.is_usable(table.scale).all():  # loading says what is damaged
        table.undo_averaging()


class Quantizer:
    """One tensor's grid: a slice of a table or, for a dynamic spec, nothing stored at all."""

    def __init__(self, plan: QuantizerPlan, table: RangeTable | None = None, index: int = 0, start: int = 0) -> None:
        self.plan = plan
        self.name = plan.name
        self.spec = plan.spec
        self.format = format_of(plan.spec)
        self.table = table
        self.index = index  # among the table's quantizers
        self.start = start  # of its ranges in the table's flat tensors
        self.size = plan.size
        self.block = None if plan.weight is None else plan.weight.block
        self.ready = table is None or table.is_fixed  # the host's copy of table.known

    def parameters(self, learning: bool = False, copies: Parameters | None = None) -> Parameters:
        assert self.table is not None
        found = (self.table.leaves if learning else self.table.views)[self.index] if copies is None else copies
        if not self.table.is_averaged or (learning and not self.format.scale_step):
            return found
        return Parameters(*self.format.storable_grid(*found))

    def block_for(self, x: Tensor) -> tuple[int, ...] | None:
        if self.plan.weight is not None or self.spec.granularity == "tensor" or self.spec.is_two_level or x.ndim == 0:
            return self.block
        width = x.shape[-1]
        group = self.spec.group_size if self.spec.granularity == "group" else None
        if group is None or (width % group and self.spec.indivisible == "channel"):
            group = width
        return (*[1] * (x.ndim - 1), group)

    def parameters_of(self, x: Tensor, block: tuple[int, ...] | None) -> Parameters:
        """The scale and offset that cover this very tensor."""
        return self.covering(*block_extrema(x, block))

    def covering(self, lo: Tensor, hi: Tensor) -> Parameters:
        """The scales and offsets for the ranges [lo, hi]."""
        if self.spec.scale is not None:
            return Parameters(torch.full_like(lo, self.spec.scale), -torch.full_like(lo, self.spec.zero_point))
        scale, zero_point = self.format.qparams(lo, hi)
        return Parameters(scale, -zero_point)

    def observe(self, x: Tensor, calibrating: bool = False) -> None:
        if self.table is not None and not self.table.is_fixed:
            (self.table.in_calibration if calibrating else self.table.observer).accumulate(x, self.block, self.start)

    def take_over(self, other: Quantizer) -> None:
        """Copy the state of the same quantizer in an earlier plan."""
        if self.table is None or other.table is None:
            return
        for (name, mine), theirs in zip(self.table.named_buffers(), other.table.buffers(), strict=True):
            axis = -1 if name.startswith("learner.") else 0
            mine.narrow(axis, self.start, self.size).copy_(theirs.narrow(axis, other.start, other.size))
