"""The order in which to widen a plan's tensors, within what the target runs, and the configs along the way."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qat.config import QuantConfig, Spec
from qat.config.files import write_yaml
from qat.config.rules import read_rules
from qat.config.specs import MAX_BITS
from qat.errors import ConfigError
from qat.intercept.dataflow import Dataflow
from qat.planning import joined
from qat.planning.plan import Plan
from qat.planning.planner import make_plan
from qat.tables import table

SUFFIX = "-widened"  # of the config's name
_UNSEEN = 1e-30  # the noise of a tensor that the measured batch did not show to have any


@dataclass(frozen=True)
class Widened:
    """The result of `search_precision`."""

    config: QuantConfig
    bits: dict[str, int]  # of the widened tensors, by the report's names; the one that disturbed most comes first
    loss: float  # as measured with this config
    average_bits: float  # for each quantized weight
    trials: dict[int, float]  # the loss, by the number of widened tensors

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the config as a precision YAML."""
        write_yaml(path, self.config.to_dict())

    def __str__(self) -> str:
        rows = [["tensor", "bits"], *([name, str(bits)] for name, bits in self.bits.items())]
        summary = f"{len(self.bits)} widened, {self.average_bits:.2f} bits per weight, a loss of {self.loss:.4g}"
        return f"{table(rows)}\n{summary}" if self.bits else summary


class Ladder:
    """Steps that each give one tensor its next width, those that take away the most noise first.

    Args:
        noise: What each tensor adds to the outputs' noise, by name. Each further bit is taken to leave a quarter.
    """

    def __init__(
        self, config: QuantConfig, flow: Dataflow, plan: Plan, noise: Mapping[str, float], bits: Sequence[int]
    ) -> None:
        self._config, self._flow = config, flow
        self._planned = {planned.name: planned for planned in plan.quantizers}
        self._steps: list[dict[str, int]] = []
        wanted = []
        for names in self._groups(plan):
            left, own = sum(noise.get(name, 0.0) for name in names) or _UNSEEN, self._planned[names[0]].spec.bits
            for width in sorted(width for width in set(bits) if width > own):
                after = left / 4 ** (width - own)
                wanted.append(((left - after) / len(names), dict.fromkeys(names, width)))
                left, own = after, width
        self._accepted = self._unrunnable(plan).keys()
        for _, step in sorted(wanted, key=lambda item: -item[0]):
            widths = self.widths(len(self))
            if any(widths.get(name, 0) >= width for name, width in step.items()):
                continue
            trial = self._plan(widths | step)
            if trial is not None and (readers := self._lacking(trial)):  # a wide input may need a wide weight
                step |= readers
                trial = self._plan(widths | step)
            if trial is not None and not self._lacking(trial) and trial.quantizers != plan.quantizers:
                self._steps.append(step)
                plan = trial

    def __len__(self) -> int:
        return len(self._steps)

    def _groups(self, plan: Plan) -> Iterator[list[str]]:
        """The tensors that have a width to raise. The weights of layers that the target joins go together."""
        weights = {
            self._flow.nodes[site.node].path: plan.quantizers[index].name
            for site in plan.sites
            for index in site.weights.values()
        }
        together = [[weights[path] for path in paths] for paths in joined.groups(weights, self._config.target)]
        alone = [[name] for name in self._planned if not any(name in names for names in together)]
        for names in (*together, *alone):
            if (spec := self._planned[names[0]].spec).format == "int" and spec.scale is None:
                yield names

    def widths(self, count: int) -> dict[str, int]:
        return {name: width for step in self._steps[:count] for name, width in step.items()}

    def config(self, count: int) -> QuantConfig:
        return self._with(self.widths(count)) if count else self._config

    def _with(self, widths: dict[str, int]) -> QuantConfig:
        named: dict[tuple[bool, int], list[str]] = {}
        for name, width in widths.items():
            named.setdefault((self._planned[name].weight is not None, width), []).append(name)
        rules = []
        for (is_weight, bits), names in named.items():
            rule: dict[str, Any] = {"tensor": names, "weight" if is_weight else "activation": {"bits": bits}}
            if not is_weight and bits > 8:  # levels to spare, so clipping is the only error that counts
                rule["activation"] |= {"observer": "minmax", "learned": False}
            # A target checks each rule alone, so one for activations also names weights that may go with them.
            if not is_weight and (weight := self._weight_for(bits, self._config.weight)):
                rule["weight"] = {"bits": weight}
            rules.append(rule)
        all_rules = (*self._config.rules, *read_rules(rules, "rules"))
        return replace(self._config, name=self._config.name + SUFFIX, rules=all_rules)

    def _weight_for(self, activation_bits: int, weight: Spec | None) -> int | None:
        """The width that this weight needs beside such an activation, if the target runs only a wider one."""
        listed = self._config.target.precisions
        widths = range(weight.bits, MAX_BITS + 1) if weight else ()
        least = next((bits for bits in widths if f"a{activation_bits}w{bits}" in listed), None)
        return None if weight is None or least == weight.bits else least

    def _plan(self, widths: dict[str, int]) -> Plan | None:
        try:
            return make_plan(self._flow, self._with(widths))
        except ConfigError:  # the target refuses it
            return None

    def _unrunnable(self, plan: Plan) -> dict[str, int]:
        """The weights whose width the target does not run beside their input's, each with one that it may."""
        found = {}
        for site in plan.sites if self._config.target.precisions else ():
            grid = site.inputs.get(0, site.input_grid)
            if grid is None:
                continue
            for weight in (plan.quantizers[index] for index in site.weights.values()):
                bits = plan.quantizers[grid].spec.bits
                if f"a{bits}w{weight.spec.bits}" not in self._config.target.precisions:
                    found[weight.name] = self._weight_for(bits, weight.spec) or weight.spec.bits
        return found

    def _lacking(self, plan: Plan) -> dict[str, int]:
        return {name: bits for name, bits in self._unrunnable(plan).items() if name not in self._accepted}

    def result(self, count: int, losses: Mapping[int, float]) -> Widened:
        config = self.config(count)
        weights = [
            (q.spec.bits, math.prod(q.weight.layout.shape))
            for q in make_plan(self._flow, config).quantizers
            if q.weight
        ]
        average = sum(bits * size for bits, size in weights) / max(sum(size for _, size in weights), 1)
        trials = {len(self.widths(steps)): losses[steps] for steps in sorted(losses)}
        return Widened(config, self.widths(count), losses[count], average, trials)
