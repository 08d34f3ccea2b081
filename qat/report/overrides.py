"""Writes overrides in Hydra's syntax that change chosen sites."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from qat.config import QuantConfig, get_config
from qat.errors import ConfigError
from qat.intercept import scopes
from qat.planning.placement import integer_layers
from qat.planning.plan import SitePlan
from qat.planning.planner import make_plan
from qat.report.coverage import module_of
from qat.report.text import counted
from qat.simulation.core import Simulation
from qat.simulation.deployed import leaders

_INLINE_RULES = 4


def applied(config: QuantConfig, overrides: Sequence[str]) -> QuantConfig | None:
    """The config with these overrides, or None if the target refuses them."""
    logger = logging.getLogger("qat.config")  # would announce again what the target adapts
    disabled, logger.disabled = logger.disabled, True
    try:
        return get_config(config, overrides=overrides)
    except ConfigError:
        return None
    finally:
        logger.disabled = disabled


def rules(simulation: Simulation, *changes: tuple[Iterable[SitePlan], dict[str, Any]]) -> str:
    """One `rules=` override that gives each group of sites its settings."""
    # A second `rules=` on a command line replaces the first, so it repeats those. Long lists come from files, and stay.
    given = simulation.config.rules
    written = [rule.to_dict() for rule in given] if len(given) <= _INLINE_RULES else []
    written += [{**chosen, **settings} for sites, settings in changes for chosen in _selections(simulation, sites)]
    return f"rules={_literal(written)}"


def activation_bits(simulation: Simulation, sites: Iterable[SitePlan], bits: int) -> str:
    """Widen the sites' activations. Their readers must take the wider grid too, or they would round again."""
    users, by_node = simulation.flow.users(), {site.node: site for site in simulation.plan.sites}
    widened, readers = list(sites), []
    nodes = {site.node for site in widened}
    for site in widened:  # grows by the ops that pass a grid on
        for user in (by_node[key] for key in users.get(site.node, ()) if key not in nodes):
            if user.keeps is not None or (
                site.fused_with is not None and user is simulation.plan.sites[site.fused_with]
            ):
                widened.append(user)
                nodes.add(user.node)
            elif user.float_reason is None:
                readers.append(user)
    config = simulation.config
    part = "input_activation" if config.input_activation and not config.output_activation else "activation"
    readers = [site for site in readers if site.node not in nodes]
    return rules(simulation, (widened, {part: {"bits": bits}}), (readers, {"input_activation": {"bits": bits}}))


def _selections(simulation: Simulation, sites: Iterable[SitePlan]) -> list[dict[str, Any]]:
    """A pattern also covers all below its module, so an op between submodules needs its kind as well."""
    modules = dict(scopes.named_scopes(simulation.model))
    leader_of = {
        site.node: leader for site, leader in zip(simulation.plan.sites, leaders(simulation.plan), strict=True)
    }
    groups: dict[str, dict[str, None]] = {}
    for site in (leader_of[site.node] for site in sites):
        path = module_of(simulation, site)
        is_leaf = path and next(modules[path].children(), None) is None
        # Any sign that means something to a pattern, to Hydra or to a shell becomes a wildcard.
        groups.setdefault("" if is_leaf else site.kind, {})[re.sub(r"[^\w.-]", "?", path)] = None
    selections = [{"match": [] if "" in paths else list(paths), "op": kind} for kind, paths in groups.items()]
    return [{key: value for key, value in selection.items() if value} for selection in selections]


def cost(simulation: Simulation, overrides: Sequence[str]) -> str:
    """A sentence to append to advice that would take layers from a CPU target's integer kernels."""
    changed = applied(simulation.config, overrides)
    if changed is None or not changed.target.kernels:
        return ""
    lost = integer_layers(simulation.plan) - integer_layers(make_plan(simulation.flow, changed))
    return f" That costs speed: on a CPU, {counted(len(lost), 'more layer')} would run in float." if lost else ""


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return (
            _literal(value[0])
            if len(value) == 1 and isinstance(value[0], str)
            else f"[{','.join(map(_literal, value))}]"
        )
    if isinstance(value, str):
        from hydra.core.override_parser.types import Quote, QuotedString

        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else str(value).lower()
