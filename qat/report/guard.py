"""Checks a model that has just been calibrated against its float self, and says what has wrecked it, if anything."""

from __future__ import annotations

import logging
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError, QatWarning
from qat.intercept import ops
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.methods.rounding import has_rounded
from qat.planning.planner import make_plan
from qat.quantizers import distributed
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.report import overrides
from qat.report.bench import float_outputs
from qat.report.decisions import Decisions
from qat.report.probes import Sparing
from qat.report.text import counted, decibels
from qat.simulation.core import Simulation
from qat.simulation.injection import Run, executing
from qat.simulation.sites import Site
from qat.sqnr import sqnr_db
from qat.tables import some

logger = logging.getLogger("qat")

WRECKED_DB = 5  # the noise has about a third of the signal's power
_MENDED_DB = 15
_LEAST_SCORES = 16  # fewer may lie close together by chance
_MOST_RULES = 12


class Guard:
    """Make it while the weights are still float, and `check` once calibration is over. All ranks must do both."""

    def __init__(self, simulation: Simulation, run: Run | None) -> None:
        self.simulation, self.run, self.decisions = simulation, run, Decisions()
        self.damage: dict[Quantizer, float] = {}
        self.exact: list[Tensor] = []
        try:
            self.exact = self._outputs(set(simulation.quantizers))
        except Exception as error:
            logger.warning("The first batch cannot run again (%r), so calibration's result is not checked.", error)
            self.run = None

    def check(self) -> None:
        simulation = self.simulation
        sqnr = self._sqnr(())
        if sqnr >= WRECKED_DB:
            return
        unquantized = self._sqnr(simulation.quantizers, measures=True)
        if unquantized >= _MENDED_DB:
            cause = self._blame()
        elif has_rounded(simulation):
            cause = (
                f"The rounded weights alone leave {decibels(unquantized)}. Train to win back what can be, or start "
                "again from the float weights, with more bits."
            )
        else:
            logger.warning("The float model gives other outputs each time, so calibration's result is not checked.")
            return
        message = (
            f"As {simulation.config.name}, this model's outputs are far from its float ones: {decibels(sqnr)} of "
            f"signal over noise on the first batch. {cause}"
        )
        if simulation.config.strict:
            raise QatError(message)
        warnings.warn(message, QatWarning, stacklevel=3)

    def _blame(self) -> str:
        """Find how few of the most damaged tensors must be in float for the outputs to come back."""
        quantizers = self.simulation.quantizers
        damage = distributed.from_all_ranks([self.damage.get(quantizer, 0.0) for quantizer in quantizers])
        totals = dict(zip(quantizers, map(sum, zip(*damage, strict=True)), strict=True))
        ranked = sorted(quantizers, key=totals.__getitem__, reverse=True)
        count = bisect_left(range(len(ranked)), True, lo=1, key=lambda n: self._sqnr(ranked[:n]) >= _MENDED_DB)
        culprits = ranked[:count]
        remedy = _remedy(self.simulation, culprits)
        advice = f"Give them more room with the override {remedy}, or train" if remedy else "Train"
        cost = overrides.cost(self.simulation, [remedy] if remedy else [])
        return (
            f"They come back with {counted(count, 'tensor')} in float: {some([q.name for q in culprits], 5)}. "
            f"{advice} to win back what can be.{cost} qat.report(model, batches) tells more."
        )

    def _sqnr(self, spared: Collection[Quantizer], measures: bool = False) -> float:
        """Of the worst output on the worst rank."""
        outputs = self._outputs(set(spared), measures)
        pairs = [pair for pair in zip(self.exact, outputs, strict=False) if pair[0].shape == pair[1].shape]
        return min(distributed.from_all_ranks(min((_closeness(*pair) for pair in pairs), default=math.inf)))

    def _outputs(self, spared: set[Quantizer], measures: bool = False) -> list[Tensor]:
        if self.run is None:
            return []
        simulation, outputs = self.simulation, list[Tensor]()
        spared |= {quantizer for quantizer in simulation.quantizers if not quantizer.ready}

        def begin(scope: Scope) -> _Pass:
            return _Pass(simulation, scope, spared, self.decisions, outputs, self.damage if measures else None)

        with untouched(simulation.model, training=False), executing(simulation, begin), self.decisions:
            self.run()
        return outputs


class _Pass(Sparing):
    """Eval mode with some tensors spared. It collects the outputs and, if asked, what rounding would do to each."""

    def __init__(
        self,
        simulation: Simulation,
        scope: Scope,
        spared: set[Quantizer],
        decisions: Decisions,
        outputs: list[Tensor],
        damage: dict[Quantizer, float] | None,
    ) -> None:
        super().__init__(simulation, scope, spared)
        self.decisions, self.outputs, self.damage = decisions, outputs, damage
        self.is_loss = scope.is_loss
        self.last_layer: Any = None

    def run_site(self, site: Site, *call: Any, **named: Any) -> Any:
        with self.decisions.paused():
            result = super().run_site(site, *call, **named)
        self.last_layer = result if site.weights else self.last_layer
        return result

    def leave(self, module: nn.Module, args: ops.Args, kwargs: ops.Kwargs, result: Any) -> Any:
        if not self.is_loss:  # A model may return only a loss, or classes, or an empty list of boxes.
            self.outputs += [x.detach().clone() for x in float_outputs(result) or float_outputs(self.last_layer)]
        return result

    def rounded(self, quantizer: Quantizer, x: Tensor, rounding: Callable[[], Tensor]) -> Tensor:
        if self.damage is not None and quantizer.ready and x.numel():
            # Each value counts alike, as an outlier that has stretched the range would hide the others' loss.
            errors = ((rounding() - x) / x).float().square().nan_to_num(0.0).clamp(max=1)
            self.damage[quantizer] = max(self.damage.get(quantizer, 0.0), float(errors.mean()))
        return super().rounded(quantizer, x, rounding)


def _closeness(exact: Tensor, output: Tensor) -> float:
    """The SQNR of the values or, if that is lower, of their differences within a row: logits share an offset."""
    usable = exact.abs() < 1e18  # neither NaN, nor infinite, nor a mask
    parts = torch.stack([exact.float(), output.float() - exact.float()]).where(usable, 0)
    views = [parts]
    if exact.ndim > 1 and exact.numel() - exact[..., 0].numel() >= _LEAST_SCORES:
        means = parts.sum(-1, keepdim=True) / usable.sum(-1, keepdim=True).clamp(min=1)
        views.append((parts - means).where(usable, 0))
    powers = [torch.linalg.vector_norm(view.flatten(1), dim=1).tolist() for view in views]
    return min((sqnr_db(signal**2, noise**2) for signal, noise in powers if signal), default=math.inf)


def _remedy(simulation: Simulation, culprits: list[Quantizer]) -> str | None:
    """An override that the target takes, and that gives these tensors more bits or leaves them in float."""
    config = simulation.config
    weights = [quantizer for quantizer in culprits if isinstance(quantizer, WeightQuantizer)]
    if config.placement == "every_op":
        placed = make_plan(simulation.flow, replace(config, placement="runtime"))
        if culprits[0].name not in {planned.name for planned in placed.quantizers}:
            return "placement=runtime"
    chosen = {simulation.quantizers.index(quantizer) for quantizer in culprits}
    sites = [s for s in simulation.plan.sites if chosen & {s.output, *s.inputs.values(), *s.weights.values()}]
    is_narrow = any(weight.spec.bits < 8 for weight in weights)
    skip = overrides.rules(simulation, (sites, {"skip": True}))
    if len(sites) > _MOST_RULES:
        choices = ["weight.bits=8"] * is_narrow + ["activation.bits=16", "activation=null"] * (weights != culprits)
    elif 2 * len(weights) > len(culprits):
        choices = [overrides.rules(simulation, (sites, {"weight": {"bits": 8}}))] * is_narrow + [skip]
    else:
        choices = [overrides.activation_bits(simulation, sites, 16), skip]
    return next((choice for choice in choices if overrides.applied(config, [choice]) not in (None, config)), None)
