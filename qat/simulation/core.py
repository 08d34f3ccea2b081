"""Everything that a prepared model holds beside its float self, and the hooks that accuracy methods have into it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.fake_quantize import FakeQuantize
from qat.intercept import scopes, wrappers
from qat.intercept.dataflow import Dataflow
from qat.intercept.ops import Args, Kwargs
from qat.observers.base import RangeModule
from qat.planning.plan import Plan
from qat.quantizers.collection import QuantizerSet, State
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.range_gradients import RangeGradients
from qat.simulation.resting import Rest
from qat.simulation.sites import SiteTable
from qat.simulation.watch import WeightWatch
from qat.tables import some

FIRST_BATCHES = 4


class Method(RangeModule):
    """Something that takes part in training. Its buffers are saved with the model, and follow it to a device."""

    alters_weights = False

    def weight(self, quantizer: WeightQuantizer, weight: Tensor, quantized: Tensor) -> Tensor:
        """What a training pass uses in place of `quantized`. Called only if `alters_weights`."""
        return quantized

    def before_ranges(self, simulation: Simulation, run: Callable[[], Any]) -> None:
        """Called by `prepare` and by the first `calibrate`, while weights may still change. `run` runs one batch."""

    def after_calibration(self, simulation: Simulation, runs: Sequence[Callable[[], Any]]) -> None:
        """Called once `calibrate` has set the ranges. `runs` has `FIRST_BATCHES`, or all if `keeps_batches`."""

    def before_call(self, call: scopes.Call) -> None:
        """Called before an outermost training call enters its mode."""

    def after_call(self, call: scopes.Call, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        """The result of an outermost training call, which has left its mode by now."""
        return result

    def before_step(self, simulation: Simulation) -> None:
        """Called before the ranges move."""

    def after_step(self, simulation: Simulation) -> None:
        """Called once the ranges have moved."""


# Makes the methods that a simulation's config asks for, by name and in the order in which they act.
MethodFactory = Callable[["Simulation"], dict[str, Method]]


class Simulation:
    def __init__(
        self, model: nn.Module, config: QuantConfig, flow: Dataflow, plan: Plan, make_methods: MethodFactory | None
    ) -> None:
        """Check the plan against the model, and build its quantizers. The model is not changed until `attach`."""
        self.model = model
        self.config = config
        self.enabled = config.enabled  # False runs the model in float
        self.frozen = False  # True stops the ranges
        self.frozen_names: frozenset[str] = frozenset()  # of single quantizers, as their handles set them
        self.disabled_names: frozenset[str] = frozenset()
        self.trains_in_float = False  # True leaves only eval mode quantized; it is not saved
        # Replaces the choice by train() and eval().
        self.executor: Callable[[scopes.Scope], scopes.Call | None] | None = None
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._make_methods = make_methods
        self.adopt(flow, plan)

    def adopt(self, flow: Dataflow, plan: Plan) -> None:
        """Switch to a plan, with unknown ranges."""
        with torch.inference_mode(False):
            self.flow, self.plan = flow, plan
            self.quantizers = QuantizerSet(plan, self._model_device())
            self.sites = SiteTable(plan, flow, self.config, self.quantizers)
            self.watch = WeightWatch(self.model)
            self.eval_only = _eval_only(flow, plan)
            self.eval_only_lag = False  # steps have changed the weights since those ranges were set
            learners = [table.learner for table in self.quantizers.tables if table.learner is not None]
            self.range_gradients = RangeGradients(self.model, learners) if learners else None
            self.bind()
            methods = self._make_methods(self) if self._make_methods else {}
            self.state.methods.update(methods)
            self.methods = list(methods.values())
            self.weight_methods = [method for method in self.methods if method.alters_weights]

    def bind(self) -> None:
        """Find the plan's modules and tensors in the model as it is now."""
        modules = dict(scopes.named_scopes(self.model))
        self.sites.bind(modules)
        self.quantizers.bind(modules)
        self.rest = Rest(self.flow, self.sites, modules)
        self.fake_quantizers = [module for module in modules.values() if isinstance(module, FakeQuantize)]  # the user's

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, trains_in_float=False)

    @property
    def state(self) -> State:
        """Here because the keys of a `state_dict` are paths of attributes from the model."""
        return self.quantizers.state

    @property
    def inside_attention(self) -> bool:
        return self.config.attention == "inside"

    def _model_device(self) -> torch.device:
        tensor = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def follow(self) -> None:
        """Move the ranges to the model's device."""
        self.quantizers.to(self._model_device())

    def before_ranges(self, run: Callable[[], Any]) -> None:
        for method in self.methods:
            method.before_ranges(self, run)
        self.quantizers.read_gains()

    def warn(self, message: str) -> None:
        if self.config.strict:
            raise QatError(message)
        warnings.warn(message, QatWarning, stacklevel=3)

    def check_ranges(self, training: bool = False) -> None:
        """Say so if the weights are no longer those that the ranges were made for. This waits for the device."""
        for table in self.quantizers.tables:
            table.notice_averaging()
        moved = self.watch.distance(self.quantizers.tables)
        stored = (q for q in self.quantizers if q.table and not q.table.is_fixed and q.name not in self.frozen_names)
        if moved and any(quantizer.ready for quantizer in stored):
            self.warn(
                f"The weights have changed by {100 * moved:.3g}%, and the ranges have not followed them. After loading "
                "or averaging weights, call qat.calibrate. To train, call model.train(), and qat.step(model) after "
                "each optimizer step."
            )
        lagging = self.eval_only - self.frozen_names if self.eval_only_lag and not training else ()
        if lagging:
            self.eval_only_lag = False
            self.warn(
                f"Only eval mode reaches {some(sorted(lagging))}, so training has not moved its range. "
                "Give qat.prepare total_steps=, so that the last step measures it, or call qat.calibrate."
            )

    @torch.no_grad()
    def step(self, grad_scale: Tensor | float | None = None) -> None:
        """Move the ranges by what the passes since the last step saw."""
        if not self.enabled:
            return
        with self.quantizers.keeping(self.frozen_names):
            for method in self.methods:
                method.before_step(self)
            self.quantizers.step(self.frozen, self.config.methods.range_lr, grad_scale)
            for method in self.methods:
                method.after_step(self)
        self.eval_only_lag = bool(self.eval_only)
        if self.range_gradients is not None:
            self.range_gradients.last_pass = None
        # In eval mode no pass is observed or learned from, so those ranges stand still.
        reads_weights = all(table.holds_weights and table.learner is None for table in self.quantizers.tables)
        if self.watch.after_step(self.model.training or self.frozen or reads_weights):
            first = next(iter(self.quantizers.nonfinite_steps()), None)
            warnings.warn(
                f"Training has turned the weights NaN or infinite{f', with such values at {first}' if first else ''}. "
                "Go back to the last checkpoint, and check the data and the learning rate. qat.report(model, batches) "
                "shows whether a range is at fault.",
                QatWarning,
                stacklevel=4,
            )


def _eval_only(flow: Dataflow, plan: Plan) -> frozenset[str]:
    """The stored ranges of activations that no training pass reaches."""
    sites = [site for site in plan.sites if flow.nodes[site.node].in_training]
    trained = {index for site in sites for index in (*site.inputs.values(), site.output)}
    return frozenset(
        planned.name
        for index, planned in enumerate(plan.quantizers if sites else ())  # a detector trains only with targets
        if index not in trained and planned.weight is None and planned.spec.scale is None and planned.size
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile, DistributedDataParallel, Fabric and PEFT."""
    *_, innermost = wrappers.peeled(model)
    return innermost


def simulation_of(model: nn.Module) -> Simulation | None:
    return unwrapped(model).__dict__.get("_qat")
