"""Everything that a prepared model holds beside its float self."""

from __future__ import annotations

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.config import QuantConfig, Spec
from qat.errors import QatWarning
from qat.fake_quantize import FakeQuantize
from qat.graph import distributed, frozen_norms, scopes
from qat.graph.batching import Batches
from qat.graph.dataflow import Dataflow
from qat.graph.executor import Evaluation, Training
from qat.graph.fast import FastTraining
from qat.graph.method import METHOD_FACTORIES, Method
from qat.graph.nan_watch import NanWatch
from qat.graph.plan import Plan
from qat.graph.ranges import Quantizer, RangeTable
from qat.graph.sites import SiteTable
from qat.graph.weights import WeightQuantizer
from qat.observers.base import RangeModule

logger = logging.getLogger("qat")

REPLAY = "_qat_replay"  # where qat.capture keeps its graphs on a model


class Range(NamedTuple):
    spec: Spec
    scale: Tensor
    zero_point: Tensor


class State(RangeModule):
    """All tensors of a runtime. It is no child of the model, so optimizers and DDP never see it."""

    multipliers: Tensor

    def __init__(self, tables: list[RangeTable], channels: int, device: torch.device) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.methods = nn.ModuleDict()
        self.register_buffer("multipliers", torch.ones(channels, dtype=torch.float32, device=device))


class Runtime:
    def __init__(self, model: nn.Module, config: QuantConfig, flow: Dataflow, plan: Plan) -> None:
        """Check the plan against the model, and build its quantizers. The model is not changed until `attach`."""
        self.model = model
        self.config = config
        self.inside_attention = config.attention == "inside"
        self.enabled = config.enabled  # False runs the model in float
        self.frozen = False  # True stops the ranges
        self.trains_in_float = False  # True leaves only eval mode quantized; it is not saved
        # Replaces the choice by train() and eval().
        self.executor: Callable[[scopes.Scope], scopes.Call | None] | None = None
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.adopt(flow, plan)

    def adopt(self, flow: Dataflow, plan: Plan) -> None:
        """Switch to a plan, with unknown ranges."""
        device = self._model_device()
        members: dict[tuple[bool, Spec], list[int]] = defaultdict(list)
        for index, planned in enumerate(plan.quantizers):
            members[planned.weight is not None, planned.spec].append(index)
        built: dict[int, Quantizer] = {}
        tables = []
        with torch.inference_mode(False):
            for (is_weight, spec), indices in members.items():
                plans = [plan.quantizers[index] for index in indices]
                table = None if spec.dynamic else RangeTable(spec, plans, device)
                tables += [] if table is None else [table]
                starts = list(accumulate((planned.size for planned in plans), initial=0))
                for place, index in enumerate(indices):
                    built[index] = (WeightQuantizer if is_weight else Quantizer)(
                        plans[place], table, place, starts[place]
                    )
            self.flow, self.plan, self.tables = flow, plan, tables
            self.quantizers = [built[index] for index in range(len(built))]
            self.weights = [quantizer for quantizer in self.quantizers if isinstance(quantizer, WeightQuantizer)]
            self.folded = [weight for weight in self.weights if weight.weight_plan.batch_norm is not None]
            self.sites = SiteTable(plan, flow, self.config, self.quantizers)
            self.state = State(tables, sum(weight.channel_count for weight in self.folded), device)
            self.saw_unknown = False  # a training pass has met a quantizer without a range
            self.unknown = {quantizer.table for quantizer in self.quantizers if not quantizer.ready}
            self._nonfinite_logged: dict[str, int] = {}
            self._stepped = False
            self._bind()
            self._view_multipliers()
            for factory in METHOD_FACTORIES:
                self.state.methods.update(factory(self))
            self.methods = [method for method in self.state.methods.values() if isinstance(method, Method)]
            self.weight_methods = [method for method in self.methods if method.alters_weights]

    def _model_device(self) -> torch.device:
        tensor = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def _bind(self) -> None:
        modules = dict(scopes.named_scopes(self.model))
        self.sites.bind(modules)
        self.batches = Batches()
        self.nan_watch = NanWatch()
        self.fake_quantizers = [module for module in modules.values() if isinstance(module, FakeQuantize)]  # the user's
        for weight in self.weights:
            weight.bind(modules)

    def _view_multipliers(self) -> None:
        parts = self.state.multipliers.split([weight.channel_count for weight in self.folded]) if self.folded else ()
        for weight, part in zip(self.folded, parts, strict=True):
            weight.multiplier = part.view(weight.channels)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, trains_in_float=False)
        self._view_multipliers()  # pickling copies views apart

    def attach(self) -> None:
        """Give the model's modules their scopes. Call it again after swapping modules, as SyncBatchNorm does."""
        self._bind()
        scopes.attach(self.model, self)
        self.stand_in(frozen_norms.recorded(self.flow))
        self.model.__dict__["_qat"] = self
        torch_private.follow_moves(self.model, partial(_move_along, self))

    def stand_in(self, norms: dict[str, frozen_norms.FrozenNorm]) -> None:
        """Have these modules, and no others, run as the BatchNorm that they spell out."""
        for module in self.model.modules():
            if (scope := scopes.scope_of(module)) is not None and scope.owner is self:
                scope.frozen_norm = norms.get(scope.path)

    def detach(self) -> None:
        scopes.detach(self.model)
        torch_private.follow_moves(self.model, None)
        self.model.__dict__.pop("_qat", None)
        for hook in self.hooks:
            hook.remove()

    @property
    def device(self) -> torch.device:
        return self.state.multipliers.device

    def follow(self, device: torch.device | None = None) -> None:
        """Move the ranges to a device; by default, to the model's."""
        device = device or self._model_device()
        if device != self.device and device.type != "meta":
            with torch.inference_mode(False):
                self.state.to(device)
                self.batches = Batches()
                self._view_multipliers()

    def begin(self, scope: scopes.Scope) -> scopes.Call | None:
        if self.executor is not None:
            return self.executor(scope)
        if not self.enabled or scope.is_loss or (self.trains_in_float and self.model.training):
            return None
        # Lightning leaves a pretrained backbone in eval mode while it trains, and gradients tell the two apart.
        if scope.module.training or (self.model.training and torch.is_grad_enabled()):
            observing = not scopes.recomputing()
            if torch.compiler.is_compiling():
                return Training(self, scope, observing)
            call = FastTraining(self, scope, observing)
            call.replay = self.model.__dict__.get(REPLAY)
            return call
        if not torch.compiler.is_compiling() and self._stepped:
            self.log_nonfinite()
        return Evaluation(self, scope)

    @property
    def calibrated(self) -> bool:
        """Whether eval mode can run: some range is known, or none is needed."""
        stored = [quantizer for quantizer in self.quantizers if quantizer.table and not quantizer.table.is_fixed]
        return not stored or any(quantizer.ready for quantizer in stored)

    def read_known(self) -> None:
        """Copy to the host which ranges are known. This waits for the device, so steps do it only until all are."""
        known = {table: table.known.tolist() for table in self.tables}
        for quantizer in self.quantizers:
            if quantizer.table is not None:
                quantizer.ready = any(known[quantizer.table][quantizer.start : quantizer.start + quantizer.size])
        self.unknown = {quantizer.table for quantizer in self.quantizers if not quantizer.ready}
        self.saw_unknown = False

    @torch.no_grad()
    def read_gains(self) -> None:
        """Refresh the multipliers of the weights that have a BatchNorm folded in."""
        if self.batches.read_gains(self.folded, self.state.multipliers):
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
        done = set().union(*(self.batches.observe(table, self.weights, self.state.multipliers) for table in chosen))
        for weight in self.weights:
            tensor = None if weight.source is None or weight in done else weight.source.plain()
            weight.read_at_step = tensor is not None or weight in done
            if tensor is not None and weight.table in chosen:
                weight.observe(weight.scaled(tensor))

    @torch.no_grad()
    def step(self, grad_scale: Tensor | float | None = None) -> None:
        """Move the ranges by what the passes since the last step saw."""
        if not self.enabled:
            return
        for method in self.methods:
            method.before_step(self)
        # Another rank may have met a new site, and all ranks must take the same path.
        starting = bool(self.unknown) and (self.saw_unknown or distributed.is_distributed())
        observed = [
            table
            for table in self.tables
            if (starting and table in self.unknown)
            or not (table.is_fixed or table.is_held or self.frozen or table.learner)
        ]
        self.read_gains()
        if distributed.is_distributed() and any(weight.block is None for weight in self.folded):
            # Each rank's running variances are its own by now, and DDP goes on with the first rank's.
            torch.distributed.broadcast(self.state.multipliers, 0)
        self.read_weights(observed)
        distributed.reduce(
            [item for table in self.tables for item in table.pending(table in observed, not self.frozen)]
        )
        for table in self.tables:
            if not self.frozen:
                table.learn(0.0 if table.is_held else self.config.methods.range_lr, grad_scale)
            if table in observed:
                table.commit(only_unknown=self.frozen or table.is_held or table.learner is not None)
        if starting:
            self.read_known()
        self._stepped = True
        if self.nan_watch.has_just_seen_nan(self.model):
            first = next(iter(self.nonfinite_steps()), None)
            warnings.warn(
                f"Training has turned the weights NaN or infinite{f', with such values at {first}' if first else ''}. "
                "Go back to the last checkpoint, and check the data and the learning rate. qat.report(model, batches) "
                "shows whether a range is at fault.",
                QatWarning,
                stacklevel=4,
            )
        for method in self.methods:
            method.after_step(self)

    @torch.no_grad()
    def restart_ranges(self) -> None:
        """Set the ranges from what the observers have just seen, and from the weights as they are."""
        tables = [table for table in self.tables if not (table.is_fixed or table.is_held)]
        self.read_weights(tables)
        distributed.reduce([item for table in tables for item in table.in_calibration.pending()])
        for table in tables:
            table.restart()
        self.read_known()
        self.log_nonfinite()

    def nonfinite_steps(self) -> dict[str, int]:
        """For each quantizer that has met NaN or infinity: in how many steps or calibrations."""
        counts = {table: table.nonfinite_steps.tolist() for table in self.tables if table.nonfinite_steps.any()}
        found = (
            (q.name, max(counts[q.table][q.start : q.start + q.size])) for q in self.quantizers if q.table in counts
        )
        return {name: int(count) for name, count in found if count}

    def log_nonfinite(self) -> None:
        """Log what is new in `nonfinite_steps`. This waits for the device, so a step never does it."""
        self._stepped = False
        counts = self.nonfinite_steps()
        new = [f"{name} ({count}×)" for name, count in counts.items() if count != self._nonfinite_logged.get(name)]
        if new:
            more = f", and {len(new) - 5} more" if len(new) > 5 else ""
            logger.warning("NaN or infinite values were left out of the ranges of %s%s.", ", ".join(new[:5]), more)
        self._nonfinite_logged = counts

    def ranges(self) -> dict[str, Range]:
        """A copy of every known, stored range, by its quantizer's name."""
        stored = [(q, q.parameters()) for q in self.quantizers if q.table is not None and q.ready]
        return {q.name: Range(q.spec, scale.clone(), -offset) for q, (scale, offset) in stored}


def _move_along(runtime: Runtime, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    model = torch_private.convert_tensors(runtime.model, convert, *args, **kwargs)
    runtime.follow(convert(runtime.state.multipliers.new_empty(0)).device)
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's and DistributedDataParallel's wrappers."""
    while True:
        children = dict(model.named_children())
        inner = next((children[name] for name in torch_private.WRAPPED_ATTRIBUTES if name in children), None)
        inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else inner
        if inner is None:
            return model
        model = inner


def runtime_of(model: nn.Module) -> Runtime | None:
    return unwrapped(model).__dict__.get("_qat")
