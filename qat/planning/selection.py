"""Finds the tensors that rules name. The names are the report's, so they come from the plan without those rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from qat.config.rules import Rule
from qat.planning.plan import Plan


class Place(NamedTuple):
    """Where an op meets a tensor."""

    node: str
    part: str  # as in a config: input_activation, weight or output_activation
    slot: int = 0


def _named_places(plan: Plan) -> Iterator[tuple[str, Place, bool]]:
    """Each name, a place that it stands for, and whether a wildcard may match it."""
    for site in plan.sites:
        for part, slots in (("input_activation", site.inputs), ("weight", site.weights)):
            yield from ((plan.quantizers[i].name, Place(site.node, part, slot), True) for slot, i in slots.items())
        if site.output is not None:
            yield plan.quantizers[site.output].name, Place(site.node, "output_activation"), True
        last = site  # the ops of a fused group have one result
        while last.fused_with is not None:
            last = plan.sites[last.fused_with]
        yield site.name, Place(last.node, "output_activation"), last.output is not None


def _places(plan: Plan, rule: Rule, pattern: str) -> list[Place]:
    parts = {part for part, _ in rule.parts} | ({"weight"} if rule.per_channel is not None else set())
    return [
        place
        for name, place, is_quantized in _named_places(plan)
        if place.part in parts and (name == pattern or (is_quantized and fnmatchcase(name, pattern)))
    ]


def select(plan: Plan, rules: Iterable[Rule]) -> dict[Place, list[Rule]]:
    """The rules that name the tensor at each place, in their order."""
    selected: dict[Place, list[Rule]] = {}
    for rule in rules:
        for place in dict.fromkeys(place for pattern in rule.tensor for place in _places(plan, rule, pattern)):
            selected.setdefault(place, []).append(rule)
    return selected


def unmatched(plan: Plan, rules: Iterable[Rule]) -> list[str]:
    """The patterns that name no tensor which their rule could change."""
    return [name for rule in rules if not rule.optional for name in rule.tensor if not _places(plan, rule, name)]
