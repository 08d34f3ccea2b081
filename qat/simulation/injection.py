"""Records a model, plans its quantizers, and extends the plan while calibrating."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.intercept import callers, frozen_norms, scopes, sharing
from qat.intercept.dataflow import Dataflow
from qat.intercept.recording import Recorder, untouched
from qat.planning.placement import unsupported
from qat.planning.plan import Plan
from qat.planning.planner import is_skipped, make_plan, unmatched_tensors
from qat.quantizers import distributed
from qat.quantizers.ranges import Quantizer
from qat.simulation.attachment import attach, detach, stand_in, tell_callers_apart
from qat.simulation.core import MethodFactory, Simulation
from qat.simulation.executor import Calibration
from qat.torch_private import has_forward, version

Run = Callable[[], Any]

_REPLAYED = 16  # the batches kept for quantizers that join the plan late
_LISTED = 8


@contextmanager
def executing(simulation: Simulation, executor: Callable[[scopes.Scope], scopes.Call | None]) -> Iterator[None]:
    """Run the model under another mode than training's or eval's."""
    before, simulation.executor = simulation.executor, executor
    try:
        yield
    finally:
        simulation.executor = before


def _record(simulation: Simulation, run: Run) -> Dataflow:
    """The ops of one pass in eval mode and one in training mode, which may have branches of its own."""
    calls = list(simulation.flow.calls)
    for _ in range(2):  # again if the first round has found modules whose calls need numbers
        flow = Dataflow(calls=calls, numbered=simulation.flow.numbered)
        passes: list[dict[str, list[callers.Origin]]] = []
        failures: dict[str, Exception] = {}
        for mode in ("eval", "training"):
            recorder = Recorder(simulation.model, simulation.inside_attention, mode == "eval", flow.numbered)
            try:
                with untouched(simulation.model, mode == "training"), executing(simulation, recorder.begin):
                    flow.add(recorder.record(run))
                passes += recorder.passes
            except Exception as error:
                failures[mode] = error
        if len(failures) == 2:
            raise failures["eval"]
        added = callers.number(calls, passes)
        calls += added
        if not any(call.number for call in added):
            break
        tell_callers_apart(simulation, flow)
    for mode, failure in failures.items():  # a detector, for one, trains only with targets
        message = f"The inputs fail in {mode} mode ({failure!r}), so ops that run only there are not planned."
        warnings.warn(message, QatWarning, stacklevel=2)
    return flow


def _plan(simulation: Simulation, flow: Dataflow) -> Plan:
    names = [scopes.module_path(name) for name, _ in simulation.model.named_parameters()]
    plan = make_plan(flow, simulation.config, names)
    known = {site.node for site in simulation.plan.sites}
    lacking = unsupported(simulation.config, flow, plan)
    if lines := _listed([f"{site.name}: {entry}" for site, entry in lacking if site.node not in known], ""):
        message = f"The target '{simulation.config.target.name}' cannot lower these ops, or only in some forms."
        warnings.warn(f"{message} Replace them, or export before you train:{lines}", QatWarning, stacklevel=2)
    missed = [f"{site.name}: {site.float_reason}" for site in plan.sites if not (site.intended or site.node in known)]
    if lines := _listed(missed, "; qat.report(model) lists all"):
        if simulation.config.strict:
            raise QatError(f"These ops would run in float, which strict forbids:{lines}")
        warnings.warn(f"These ops run in float:{lines}", QatWarning, stacklevel=2)
    return plan


def _listed(lines: list[str], hint: str) -> str:
    more = [f"and {len(lines) - _LISTED} more{hint}"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:_LISTED], *more])


def _check_scripts(model: nn.Module, config: QuantConfig) -> None:
    """TorchScript runs its ops out of any mode's sight, so no recording would list them."""
    paths = [
        path
        for path, module in scopes.named_scopes(model)
        if isinstance(module, torch.jit.ScriptModule)
        and any(True for _ in module.parameters(recurse=False))
        and not is_skipped(config.resolve(path, "linear"))
    ]
    if paths:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        message = (
            f"TorchScript hides its ops, so the weights of {paths[0]!r}{more} stay in float. "
            "Use the module as it was before scripting, or skip it with a rule."
        )
        if config.strict:
            raise QatError(message)
        warnings.warn(message, QatWarning, stacklevel=2)


def inject(model: nn.Module, config: QuantConfig, run: Run, make_methods: MethodFactory) -> Simulation:
    """Prepare a model from a function that runs it. If that fails, the model is as it was."""
    for path, module in model.named_modules():
        if scopes.scope_of(module) is not None and not (path and sharing.may_be_shared(module)):
            raise QatError(
                f"{f'The submodule {path!r}' if path else 'This model'} is already prepared. "
                "Call qat.remove on it first to prepare it anew."
            )
    if unmatched := config.unmatched(path for path, _ in scopes.named_scopes(model)):
        warnings.warn(f"No module of this model matches {', '.join(map(repr, unmatched))}.", QatWarning, stacklevel=2)
    flow = Dataflow()
    simulation = Simulation(model, config, flow, Plan((), (), {}), make_methods)
    try:
        attach(simulation)
        if not config.enabled:
            return simulation
        _check_scripts(model, config)
        stand_in(simulation, frozen_norms.find(scopes.named_scopes(model)))
        flow = flow.merged(distributed.from_all_ranks(_record(simulation, run)))
        if unmatched := unmatched_tensors(flow, config):
            message = (
                f"No tensor that its rule could change is named {', '.join(map(repr, unmatched))}. "
                "qat.report(model) and qat.quantizers(model) show the names."
            )
            warnings.warn(message, QatWarning, stacklevel=2)
        simulation.adopt(flow, _plan(simulation, flow))
        attach(simulation)
        simulation.quantizers.read_gains()
        if not simulation.quantizers:
            raise QatError(f"Nothing in this model would be quantized. {_why_nothing(simulation)}")
    except BaseException:
        detach(simulation)
        raise
    return simulation


def _why_nothing(simulation: Simulation) -> str:
    target = simulation.config.target
    if kinds := sorted({site.kind for site in simulation.plan.sites if not target.quantizes(site.kind)}):
        return f"The target '{target.name}' has no quantizers for {', '.join(kinds)}. Choose another target."
    return (
        "The example inputs must run a module's forward on float values, and the config's `include` and rules must "
        "leave some op in."
    )


def replan(simulation: Simulation, flow: Dataflow) -> None:
    """Plan again, and keep what is known of the quantizers that stay."""
    old = {quantizer.plan: quantizer for quantizer in simulation.quantizers}
    simulation.adopt(flow, _plan(simulation, flow))
    tell_callers_apart(simulation, flow)
    for quantizer in simulation.quantizers:
        if quantizer.plan in old:
            quantizer.take_over(old[quantizer.plan])
    simulation.quantizers.read_known()
    simulation.quantizers.read_gains()


def calibrate(simulation: Simulation, runs: Iterable[Run]) -> None:
    """Set the ranges from float passes in eval mode. Ops that the plan lacks join it."""
    if not simulation.config.enabled:
        return
    if any(
        scopes.scope_of(module) is None and has_forward(module) for _, module in scopes.named_scopes(simulation.model)
    ):
        attach(simulation)  # modules have been swapped in, such as a new head
    simulation.follow()
    simulation.quantizers.read_gains()
    simulation.watch.forget()
    _clear_pending(simulation)
    extended, count = False, 0
    observe, earlier = _Observation(simulation), deque[Run](maxlen=_REPLAYED)
    try:
        for run in runs:
            count += 1
            pending = [tensor for table in simulation.quantizers.tables for tensor, _ in table.in_calibration.pending()]
            saved = [(tensor, tensor.clone()) for tensor in pending]
            if not observe(run):
                # Without their sites, this batch's values may have gone to other observers.
                for tensor, before in saved:
                    tensor.copy_(before)
                old = set(simulation.plan.quantizers)
                replan(simulation, simulation.flow.merged([_record(simulation, run)]))
                extended = True
                # A new quantizer may also lie on the path of the earlier batches.
                known = {planned.name for planned in simulation.plan.quantizers if planned in old}
                for again in earlier:
                    _Observation(simulation)(again, known)
                observe(run)
            earlier.append(run)
        counts, flags = zip(*distributed.from_all_ranks((count, extended)), strict=True)
        if not any(counts):
            raise QatError("qat.calibrate got no batches. Was the iterator already used up?")
        if any(flags) and distributed.is_distributed():
            first, *others = distributed.from_all_ranks(simulation.flow)
            replan(simulation, first.merged(others))
    except BaseException:
        _clear_pending(simulation)
        raise
    with simulation.quantizers.keeping(simulation.frozen_names):
        simulation.quantizers.restart_ranges(simulation.quantizers.tables)
    simulation.eval_only_lag = False


def calibrate_eval_only(simulation: Simulation, runs: Iterable[Run]) -> None:
    """Set the ranges that training does not reach, and leave all others as they are."""
    quantizers, observe = simulation.quantizers, _Observation(simulation)
    others = quantizers.by_name.keys() - (simulation.eval_only - simulation.frozen_names)
    tables = [table for table in quantizers.tables if not table.holds_weights]
    with quantizers.keeping(others):
        for run in runs:
            observe(run, others)
        quantizers.restart_ranges(tables)
    simulation.eval_only_lag = False
    simulation.watch.settle(quantizers.tables)


class _Observation:
    """Shows batches to the observers. Each finds the buffers as the one before left them, as in a stream."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.searched: set[Quantizer] = set()
        self.carried: list[tuple[Tensor, Tensor]] = []

    def __call__(self, run: Run, known: Container[str] = ()) -> bool:
        """Whether the plan had every op of this pass."""
        try:
            self._run(run, known)
        except (IndexError, RuntimeError):
            if not self.carried:
                raise
            self.carried = []  # a cache is full, so a new stream begins
            self._run(run, known)
        return not self.simulation.sites.incomplete

    def _run(self, run: Run, known: Container[str]) -> None:
        simulation = self.simulation
        simulation.sites.incomplete = False
        mode = partial(Calibration, simulation, searched=self.searched, known=known)
        with untouched(simulation.model, training=False), executing(simulation, mode):
            buffers = [(buffer, version(buffer)) for buffer in simulation.model.buffers() if not is_lazy(buffer)]
            for buffer, values in self.carried:
                if buffer.shape == values.shape:
                    buffer.copy_(values)
            run()
            self.carried = [(buffer, buffer.clone()) for buffer, before in buffers if version(buffer) != before]


def _clear_pending(simulation: Simulation) -> None:
    for table in simulation.quantizers.tables:
        table.discard_pending()
