"""Runs a model in several ways on the same batches, and compares its outputs with those in float."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from qat.config import Methods, QuantConfig
from qat.errors import QatError, QatWarning
from qat.intercept.recording import tensors_in, untouched
from qat.intercept.scopes import Scope
from qat.planning.plan import Plan
from qat.planning.planner import make_plan
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.report.probes import Measuring, OnlySites, Recalibration
from qat.report.statistics import Statistics
from qat.simulation.core import Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.executor import Executor
from qat.simulation.injection import executing
from qat.sqnr import sqnr_db

Mode = Callable[[Scope], Executor]

_KEPT_BATCHES = 4
_OUTPUT_DEPTH = 3  # reaches a list of dicts of tensors, but not into a language model's cache
_WILD = 1e3**2  # times the median sample's mean square


class Distance:
    """The SQNR of outputs over several batches."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: list[Tensor], quantized: list[Tensor]) -> None:
        for target, output in zip(exact, quantized, strict=False):
            if target.shape != output.shape:
                continue  # as when a detector finds other boxes
            target, output = (part.float().reshape(len(part), -1) for part in (target, output))
            usable = target.abs() < 1e18  # neither NaN, nor infinite, nor a mask
            signal, noise = (part.where(usable, 0).square().sum(1) for part in (target, output - target))
            # One absurd sample would outweigh all others, and hide that its range has ruined them.
            ordinary = signal <= (signal.median() * _WILD).clamp(min=target.shape[1] * _WILD)
            self.signal += float(signal[ordinary].sum())
            self.noise += float(noise[ordinary].sum())

    @property
    def sqnr(self) -> float | None:
        return sqnr_db(self.signal, self.noise) if self.signal else None


class Bench:
    """Measures on all batches once, and keeps the first few for the many passes that follow."""

    def __init__(self, simulation: Simulation, run: Callable[[Any], Any], batches: Iterable[Any]) -> None:
        self._own, self._run = simulation, run
        self.simulation = self._twin(simulation.config, simulation.plan)
        self._copy_ranges(self.simulation, self.simulation.quantizers)
        self.statistics: dict[str, Statistics] = {}
        self.batches = 0
        self._kept: list[tuple[Any, list[Tensor]]] = []
        overall = Distance()
        self.baseline: float | None = None  # on the kept batches, which is what trials compare with
        for batch in batches:
            exact = self._outputs(partial(OnlySites, self.simulation, sites=()), batch)
            overall.add(exact, self._outputs(partial(Measuring, self.simulation, found=self.statistics), batch))
            self.batches += 1
            if self.batches <= _KEPT_BATCHES:
                self._kept.append((_copied(batch), exact))
                self.baseline = overall.sqnr
        if not self.batches:
            raise QatError("qat.report got no batches. Was the iterator already used up?")
        self.sqnr = overall.sqnr

    def compare(self, mode: Mode, batches: int = _KEPT_BATCHES) -> float | None:
        distance = Distance()
        for batch, exact in self._kept[:batches]:
            distance.add(exact, self._outputs(mode, batch))
        return distance.sqnr

    def trial(self, config: QuantConfig, recalibrated: Collection[str] = ()) -> float | None:
        """The output's SQNR under another config. What it changes is calibrated on the kept batches."""
        twin = self._twin(config, make_plan(self._own.flow, config))
        same = {planned for planned in self._own.plan.quantizers if planned.name not in recalibrated}
        fresh = {q for q in twin.quantizers if q.plan not in same and q.table is not None and not q.table.is_fixed}
        if fresh - {weight for weight in twin.quantizers.weights if weight.read_at_step}:
            for batch, _ in self._kept:
                self._outputs(partial(Recalibration, twin, fresh=fresh), batch)
        # Not `restart_ranges`: it reduces over ranks, and a report may be made on one of them.
        tables = [table for table in twin.quantizers.tables if any(quantizer.table is table for quantizer in fresh)]
        twin.quantizers.read_weights(tables)
        for table in tables:
            table.restart()
        self._copy_ranges(twin, [quantizer for quantizer in twin.quantizers if quantizer.plan in same])
        try:
            return self.compare(partial(Evaluation, twin))
        except QatError:
            return None  # the other grids led into a branch that calibration, which runs in float, did not reach

    def _twin(self, config: QuantConfig, plan: Plan) -> Simulation:
        twin = Simulation(self._own.model, replace(config, strict=False, methods=Methods()), self._own.flow, plan, None)
        twin.quantizers.read_gains()
        return twin

    def _copy_ranges(self, twin: Simulation, quantizers: Iterable[Quantizer]) -> None:
        own = {quantizer.plan: quantizer for quantizer in self._own.quantizers}
        for quantizer in quantizers:
            source = own[quantizer.plan]
            quantizer.take_over(source)
            if isinstance(quantizer, WeightQuantizer) and isinstance(source, WeightQuantizer):
                quantizer.bias_correction = source.bias_correction
        twin.quantizers.read_known()

    def _outputs(self, mode: Mode, batch: Any) -> list[Tensor]:
        """What the run returns or, if that is a loss or nothing, what its last module call did."""
        last: list[Tensor] = []

        def keep(module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
            last[:] = float_outputs(result) or last
            return result

        def begin(scope: Scope) -> Executor:
            call = mode(scope)
            call.owner = scope.owner  # the modules know only the model's own simulation
            if not scope.is_loss:
                call.leave = keep  # type: ignore[method-assign]
            return call

        with untouched(self._own.model, training=False), executing(self._own, begin), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).* runs in float", QatWarning)  # the report lists these
            return [output.clone() for output in float_outputs(self._run(_copied(batch))) or last]


def float_outputs(result: Any) -> list[Tensor]:
    found = tensors_in(result, _OUTPUT_DEPTH)
    return [tensor for tensor in found if tensor.is_floating_point() and tensor.ndim and tensor.numel()]


def _copied(batch: Any) -> Any:
    """A model may overwrite its input, and a loader may fill the same memory again."""
    if isinstance(batch, Tensor):
        return batch.detach().clone()
    if type(batch) in (tuple, list):
        return type(batch)(map(_copied, batch))
    return {key: _copied(value) for key, value in batch.items()} if type(batch) is dict else batch
