"""Rules: changes to the parts of the ops that a module pattern or an op kind selects, or to named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from qat.config import specs, values
from qat.config.op_kinds import OP_KINDS
from qat.config.schema import Bias, OpSpecs, Spec
from qat.errors import ConfigError

PART_KEYS = ("activation", *specs.PARTS, "per_channel", "bias")

Changes = tuple[tuple[str, Any], ...]


def covers(patterns: Iterable[str], module_path: str) -> bool:
    """Whether a pattern names this module or one above it. The empty pattern is the model itself."""
    return any(not p or fnmatchcase(module_path, p) or fnmatchcase(module_path, f"{p}.*") for p in patterns)


def read_kinds(value: object, key: str) -> tuple[str, ...]:
    return tuple(values.choice(kind, OP_KINDS, key) for kind in values.as_list(value))


@dataclass(frozen=True)
class Rule:
    """Selects ops by `match` and `op` (empty selects all) and changes their parts. None turns a part to float."""

    match: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    parts: tuple[tuple[str, Changes | None], ...] = ()
    per_channel: bool | None = None
    bias: Bias | None = None
    optional: bool = False  # its patterns need not name a module
    tensor: tuple[str, ...] = ()  # in place of `match` and `op`; the planner finds these
    restores: bool = False  # `skip: false`: the parts that earlier rules have left in float are quantized again

    def selects(self, module_path: str, op_kind: str) -> bool:
        if self.tensor:
            return False
        return (not self.op or op_kind in self.op) and (not self.match or covers(self.match, module_path))

    @property
    def skips(self) -> bool:
        return [changes for _, changes in self.parts] == [None] * len(specs.PARTS)

    def to_dict(self) -> dict[str, Any]:
        selection = {"match": list(self.match), "op": list(self.op), "tensor": list(self.tensor)}
        options = {"per_channel": self.per_channel, "bias": self.bias, "optional": self.optional or None}
        options["skip"] = False if self.restores else None
        return {
            **{key: value for key, value in selection.items() if value},
            **{part: None if changes is None else dict(changes) for part, changes in self.parts},
            **{key: value for key, value in options.items() if value is not None},
        }


def read_parts(settings: Mapping[str, Any], prefix: str) -> Rule:
    """The `PART_KEYS` of a section, as a rule for all ops."""
    given = {
        name: None if values.is_null(settings[name]) else specs.read_changes(settings[name], values.join(prefix, name))
        for name in ("activation", *specs.PARTS)
        if name in settings
    }
    if "activation" in given:
        both = given.pop("activation")
        for part in specs.ACTIVATIONS:
            own = given.setdefault(part, both)
            if own is not None and both is not None:
                shared = {k: v for k, v in both.items() if not (specs.gives_grid(own) and specs.gives_grid({k: v}))}
                given[part] = {**shared, **own}
            elif own is not None and not specs.gives_grid(own):
                given[part] = None
    return Rule(
        parts=tuple((part, None if own is None else tuple(sorted(own.items()))) for part, own in sorted(given.items())),
        per_channel=values.convert(settings.get("per_channel"), bool | None, values.join(prefix, "per_channel")),
        bias=values.convert(settings.get("bias"), Bias | None, values.join(prefix, "bias")),
    )


def read_rules(value: object, key: str) -> tuple[Rule, ...]:
    return tuple(_read_rule(item, f"{key}[{i}]") for i, item in enumerate(values.as_list(value)))


def _read_rule(value: object, key: str) -> Rule:
    if isinstance(value, Rule):
        return value
    settings = values.section(value, ("match", "op", "tensor", "skip", "optional", *PART_KEYS), key)
    match = values.convert(settings.get("match"), tuple[str, ...], f"{key}.match")
    op = read_kinds(settings.get("op"), f"{key}.op")
    tensor = values.convert(settings.get("tensor"), tuple[str, ...], f"{key}.tensor")
    if not (match or op or tensor):
        raise ConfigError(
            f"{key} selects nothing. Give it 'match' (module patterns), 'op' (op kinds) or both, or else 'tensor'."
        )
    if tensor and (match or op or "bias" in settings):
        raise ConfigError(f"{key} selects either tensors or ops, so 'tensor' goes without 'match', 'op' and 'bias'.")
    rule = read_parts(settings, key)
    if values.convert(settings.get("skip", False), bool, f"{key}.skip"):
        if rule != Rule():
            raise ConfigError(f"{key} both skips and sets parts. To leave one part in float, set that part to null.")
        rule = Rule(parts=tuple((part, None) for part in specs.PARTS))
    elif "skip" in settings:
        rule = replace(rule, restores=True)
    elif rule == Rule():
        raise ConfigError(f"{key} changes nothing. Give it 'skip: true' or one of: {', '.join(PART_KEYS)}.")
    optional = values.convert(settings.get("optional", False), bool, f"{key}.optional")
    return replace(rule, match=match, op=op, tensor=tensor, optional=optional)


class Draft:
    """An op's specs while rules are applied in turn, and which of their keys were asked for explicitly."""

    def __init__(self, start: OpSpecs) -> None:
        # A part in float keeps a spec, for a later rule that turns it on again.
        self.specs: dict[str, Spec] = {part: getattr(start, part) or specs.DEFAULTS[part] for part in specs.PARTS}
        self.quantized = {part for part in specs.PARTS if getattr(start, part) is not None}
        self.skipped: set[str] = set()  # the parts that rules have turned off
        self.bias = start.bias
        self.explicit: set[str] = set()

    def apply(self, rule: Rule, *, explicit: bool = True) -> None:
        asked = set()
        if rule.restores:
            self.quantized |= self.skipped
        if rule.per_channel is not None and self.specs["weight"].granularity != "group":
            self.specs["weight"] = replace(
                self.specs["weight"], granularity="channel" if rule.per_channel else "tensor"
            )
            asked.add("weight.granularity")
        for part, pairs in rule.parts:
            if pairs is None:
                self.skipped |= self.quantized & {part}
                self.quantized.discard(part)
                continue
            changes = dict(pairs)
            self.specs[part] = specs.change(self.specs[part], changes)
            # Only a grid turns a part on, so a sweep over observers leaves a weight-only preset weight-only.
            if specs.gives_grid(changes):
                self.quantized.add(part)
            asked.update(f"{part}.{name}" for name in changes)
        if rule.bias is not None:
            self.bias = rule.bias
            asked.add("bias")
        if explicit:
            self.explicit |= asked

    def finish(self, prefix: str = "") -> OpSpecs:
        """The checked result."""
        first, last, weight = parts = [self.specs[part] if part in self.quantized else None for part in specs.PARTS]
        for part, spec in zip(specs.PARTS, parts, strict=True):
            if spec is not None:
                name = "activation" if part != "weight" and first == last else part
                specs.check(spec, part, values.join(prefix, name))
        activation = first or last
        # An int32 bias lives at input scale × weight scale, which must be one known number for each channel.
        has_scale = activation and not activation.dynamic and weight and weight.granularity != "group"
        is_integer = activation and weight and activation.format == weight.format == "int"
        return OpSpecs(first, last, weight, self.bias if has_scale and is_integer else "float")
