"""Records a model, plans its quantizers, and extends the plan while calibrating."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.graph import distributed, frozen_norms, scopes, state
from qat.graph.dataflow import Dataflow, Node
from qat.graph.executor import Calibration
from qat.graph.plan import Plan
from qat.graph.planner import is_skipped, make_plan
from qat.graph.ranges import Quantizer
from qat.graph.recording import Recorder, untouched
from qat.graph.runtime import Runtime
from qat.torch_private import has_forward

Run = Callable[[], Any]


@contextmanager
def executing(runtime: Runtime, executor: Callable[[scopes.Scope], scopes.Call | None]) -> Iterator[None]:
    """Run the model under another mode than training's or eval's."""
    before, runtime.executor = runtime.executor, executor
    try:
        yield
    finally:
        runtime.executor = before


def _record(runtime: Runtime, run: Run) -> list[Node]:
    """The ops of one pass in eval mode and one in training mode, which may have branches of its own."""
    nodes: list[Node] = []
    failures: dict[str, Exception] = {}
    for mode in ("eval", "training"):
        recorder = Recorder(runtime.model, runtime.inside_attention, in_eval=mode == "eval")
        try:
            with untouched(runtime.model, mode == "training"), executing(runtime, recorder.begin):
                nodes += recorder.record(run)
        except Exception as error:
            failures[mode] = error
    if len(failures) == 2:
        raise failures["eval"]
    for mode, failure in failures.items():  # a detector, for one, trains only with targets
        message = f"The inputs fail in {mode} mode ({failure!r}), so ops that run only there are not planned."
        warnings.warn(message, QatWarning, stacklevel=2)
    return nodes


def _plan(runtime: Runtime, flow: Dataflow) -> Plan:
    names = [scopes.module_path(name) for name, _ in runtime.model.named_parameters()]
    plan = make_plan(flow, runtime.config, names)
    known = {site.node for site in runtime.plan.sites}
    missed = [site for site in plan.sites if not site.intended and site.node not in known]
    if missed:
        lines = "".join(f"\n  {site.name}: {site.float_reason}" for site in missed[:8])
        lines += f"\n  and {len(missed) - 8} more; qat.report(model) lists all" if len(missed) > 8 else ""
        if runtime.config.strict:
            raise QatError(f"These ops would run in float, which strict forbids:{lines}")
        warnings.warn(f"These ops run in float:{lines}", QatWarning, stacklevel=2)
    return plan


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


def inject(model: nn.Module, config: QuantConfig, run: Run) -> Runtime:
    """Prepare a model from a function that runs it. If that fails, the model is as it was."""
    for path, module in model.named_modules():
        if scopes.scope_of(module) is not None:
            raise QatError(
                f"{f'The submodule {path!r}' if path else 'This model'} is already prepared. "
                "Call qat.remove on it first to prepare it anew."
            )
    if unmatched := config.unmatched(path for path, _ in scopes.named_scopes(model)):
        warnings.warn(f"No module of this model matches {', '.join(map(repr, unmatched))}.", QatWarning, stacklevel=2)
    flow = Dataflow()
    runtime = Runtime(model, config, flow, Plan((), (), {}))
    try:
        state.install(runtime)
        if not config.enabled:
            return runtime
        _check_scripts(model, config)
        runtime.stand_in(frozen_norms.find(scopes.named_scopes(model)))
        for nodes in distributed.from_all_ranks(_record(runtime, run)):
            flow.add(nodes)
        runtime.adopt(flow, _plan(runtime, flow))
        runtime.stand_in(frozen_norms.recorded(flow))
        runtime.read_gains()
        if not runtime.quantizers:
            raise QatError(
                "Nothing in this model would be quantized. The example inputs must run a module's forward on float "
                "values, and the config's `include` and rules must leave some op in."
            )
    except BaseException:
        runtime.detach()
        raise
    return runtime


def replan(runtime: Runtime, flow: Dataflow) -> None:
    """Plan again, and keep what is known of the quantizers that stay."""
    old = {quantizer.plan: quantizer for quantizer in runtime.quantizers}
    runtime.adopt(flow, _plan(runtime, flow))
    for quantizer in runtime.quantizers:
        if quantizer.plan in old:
            quantizer.take_over(old[quantizer.plan])
    runtime.read_known()
    runtime.read_gains()


def calibrate(runtime: Runtime, runs: Iterable[Run]) -> None:
    """Set the ranges from float passes in eval mode. Ops that the plan lacks join it."""
    if not runtime.config.enabled:
        return
    if any(scopes.scope_of(module) is None and has_forward(module) for _, module in scopes.named_scopes(runtime.model)):
        runtime.attach()  # modules have been swapped in, such as a new head
    runtime.follow()
    runtime.read_gains()
    _clear_pending(runtime)
    extended, count = False, 0
    searched: set[Quantizer] = set()
    try:
        for run in runs:
            count += 1
            pending = [tensor for table in runtime.tables for tensor, _ in table.in_calibration.pending()]
            saved = [(tensor, tensor.clone()) for tensor in pending]
            if not _observe(runtime, run, searched):
                # Without their sites, this batch's values may have gone to other observers.
                for tensor, before in saved:
                    tensor.copy_(before)
                flow = Dataflow(dict(runtime.flow.nodes))
                flow.add(_record(runtime, run))
                replan(runtime, flow)
                extended = True
                _observe(runtime, run, searched)
        counts, flags = zip(*distributed.from_all_ranks((count, extended)), strict=True)
        if not any(counts):
            raise QatError("qat.calibrate got no batches. Was the iterator already used up?")
        if any(flags) and distributed.is_distributed():
            flow = Dataflow()
            for nodes in distributed.from_all_ranks(list(runtime.flow.nodes.values())):
                flow.add(nodes)
            replan(runtime, flow)
    except BaseException:
        _clear_pending(runtime)
        raise
    runtime.restart_ranges()


def _observe(runtime: Runtime, run: Run, searched: set[Quantizer]) -> bool:
    """Whether the plan had every op of this pass."""
    runtime.sites.incomplete = False
    with untouched(runtime.model, training=False), executing(runtime, partial(Calibration, runtime, searched=searched)):
        run()
    return not runtime.sites.incomplete


def _clear_pending(runtime: Runtime) -> None:
    for table in runtime.tables:
        table.discard_pending()
