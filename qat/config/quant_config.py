"""The complete, checked configuration, and how settings from several sources become one."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from qat.config import specs, values
from qat.config.files import plain
from qat.config.methods import Methods
from qat.config.rules import PART_KEYS, Draft, Rule, covers, read_parts, read_rules
from qat.config.schema import Attention, Bias, OpSpecs, Placement, Schedule, Spec
from qat.config.target import Target
from qat.errors import ConfigError

log = logging.getLogger("qat.config")

_OPTIONS = ("name", "enabled", "mode", "attention", "placement", "strict", "include")
KEYS = (*_OPTIONS, *PART_KEYS, "kv_cache", "rules", "schedule", "methods", "target")
_FIELDS = (*_OPTIONS, *specs.PARTS, "kv_cache", "bias", "schedule", "methods")
_SYSTEMATIC_NAME = re.compile(r"(a\d+)?(w\d+)?(g\d+)?(-e\dm\d)*|kv\d+|(fp8|mxfp[48]|nvfp4)(a16)?")
_FLOAT_PRESETS = {
    ("e4m3", None, "float32"): "fp8",
    ("e4m3", 32, "e8m0"): "mxfp8",
    ("e2m1", 32, "e8m0"): "mxfp4",
    ("e2m1", 16, "e4m3"): "nvfp4",
}
_FLOAT = OpSpecs(None, None, None, "float")
_FORMER = ("*lm_head", "*.experts")  # what the presets for language models skipped in format 1


class Settings(NamedTuple):
    """What one source gives, under normalized keys. A target may adapt what is not explicit."""

    given: dict[str, Any]
    explicit: bool


@dataclass(frozen=True)
class QuantConfig:
    """What to quantize, how, and when. `qat.get_config` makes one from a name, a file or a mapping."""

    name: str = field(default="custom", compare=False)
    input_activation: Spec | None = None
    output_activation: Spec | None = None
    weight: Spec | None = None
    bias: Bias = "int32"
    rules: tuple[Rule, ...] = ()
    target: Target = field(default_factory=Target, repr=False)
    attention: Attention = "around"
    strict: bool = False
    include: tuple[str, ...] = ()
    mode: Literal["qat", "calibrate"] = "qat"
    schedule: Schedule = field(default_factory=Schedule)
    methods: Methods = field(default_factory=Methods)
    enabled: bool = True
    placement: Placement = "runtime"
    kv_cache: Spec | None = None  # of the keys and values that attention reads
    # What the config was made from, so that another target can adapt it afresh. `dataclasses.replace` drops it.
    _settings: tuple[Settings, ...] = field(default=(), init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        kinds = values.field_types(QuantConfig)
        for name in _FIELDS:
            object.__setattr__(self, name, values.convert(getattr(self, name), kinds[name], name))
        object.__setattr__(self, "rules", read_rules(self.rules, "rules"))
        if not isinstance(self.target, Target):
            raise ConfigError("Choose a target with qat.get_config(config, target=...), which adapts the config to it.")
        if self.enabled:
            self._check()

    def resolve(self, module_path: str, op_kind: str, named: Iterable[Rule] = ()) -> OpSpecs:
        """The specs of one op, after `include`, the rules for ops, those `named` for a tensor, and the target."""
        included = not self.include or covers(self.include, module_path)
        if not (self.enabled and included and self.target.quantizes(op_kind)):
            return _FLOAT
        draft = self._draft()
        for rule in [*(rule for rule in self.rules if rule.selects(module_path, op_kind)), *named]:
            draft.apply(rule, explicit=not rule.optional)
        wanted = set(draft.quantized)
        for rule in self.target.rules:
            if rule.selects(module_path, op_kind):
                draft.apply(rule)
        draft.quantized &= wanted  # a target fixes or skips parts, but never turns on what the user left in float
        where = f"{module_path or 'the model'} ({op_kind})"
        self.target.fit(draft, where)
        resolved = draft.finish(where)
        activation = resolved.output_activation or resolved.input_activation
        if op_kind == "embedding" and self.target.embedding == "activation" and resolved.weight and activation:
            return replace(resolved, weight=replace(activation, observer=resolved.weight.observer))
        return resolved

    def cache_spec(self, module_path: str) -> Spec | None:
        """`kv_cache`, unless `include` or a rule's `skip` leaves this module's attention alone."""
        rules = [
            rule for rule in self.rules if (rule.skips or rule.restores) and rule.selects(module_path, "attention")
        ]
        included = not self.include or covers(self.include, module_path)
        return self.kv_cache if self.enabled and included and not (rules and rules[-1].skips) else None

    @property
    def follows_runtime(self) -> bool:
        """Whether ops that the target's runtime computes in float are left without quantizers."""
        return self.placement == "runtime" and bool(self.target.kernels)

    def pins(self, module_path: str, op_kind: str, is_layer: bool) -> bool:
        """Whether a rule asks for this op's output by itself or, between layers, for the op by its kind."""
        for rule in self.rules:
            first, last = (dict(rule.parts).get(part) for part in specs.ACTIVATIONS)
            names_kind = rule.op and not is_layer and (first or last)
            if (names_kind or (last and last != first)) and rule.selects(module_path, op_kind):
                return True
        return False

    def as_begun(self, stored: QuantConfig) -> QuantConfig:
        """This config for going on with a run that began under the presets and targets of format 1."""
        changes: dict[str, Any] = {}
        for part in specs.ACTIVATIONS:
            own, old = getattr(self, part), getattr(stored, part)
            if own and old and (own.observer, old.observer) == ("histogram_average", "moving_average"):
                changes[part] = replace(own, observer=old.observer)
                changes["methods"] = replace(self.methods, correct_bias=stored.methods.correct_bias)
        if _systematic_name(self) == _systematic_name(stored) and any(rule.match == _FORMER for rule in stored.rules):
            asked = (rule for rule in self.rules if not rule.optional)
            changes["rules"] = (*(rule for rule in stored.rules if rule.optional), *asked)
            changes["methods"] = replace(changes.get("methods", self.methods), compensate_ranges=False)
            if self.weight and stored.weight and self.weight.mapping == "symmetric_signed":
                changes["weight"] = replace(self.weight, mapping=stored.weight.mapping)
        if self.target != stored.target == self.target.as_in_format_1():
            changes.update(target=stored.target, placement=stored.placement)
            if self.weight and stored.weight and self.weight.mapping == self.target.weight_mapping:
                changes["weight"] = replace(self.weight, mapping=stored.weight.mapping)
        return replace(self, **changes) if changes else self

    def variants(self) -> list[OpSpecs]:
        """The specs of an op that no rule selects, then those of an op that each rule alone does."""
        drafts = [self._draft() for _ in range(len(self.rules) + 1)]
        for draft, rule in zip(drafts[1:], self.rules, strict=True):
            draft.apply(rule)
        return [draft.finish() for draft in drafts] if self.enabled else []

    def unmatched(self, module_paths: Iterable[str]) -> list[str]:
        """The patterns of `include` and the rules that name none of these modules, which is most often a typo."""
        paths = list(module_paths)
        patterns = dict.fromkeys([*self.include, *(p for rule in self.rules if not rule.optional for p in rule.match)])
        return [pattern for pattern in patterns if not any(covers([pattern], path) for path in paths)]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data that needs no other file. Saved as YAML, it is an ordinary precision file."""
        data = {name: getattr(self, name) for name in _FIELDS}
        data = {name: asdict(v) if isinstance(v, Spec | Schedule | Methods) else v for name, v in data.items()}
        rules = [rule.to_dict() for rule in self.rules]
        return plain({**data, "rules": rules, "target": self.target.to_dict()}, "The config")

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> QuantConfig:
        """The inverse of `to_dict`. It checks everything, and opens, imports and interpolates nothing."""
        if not isinstance(data, dict):
            raise ConfigError(f"A stored config must be a dict, not {type(data).__name__}.")
        settings = values.section(plain(data, "The stored config"), KEYS, "")
        return build([Settings(settings, explicit=True)], Target.from_dict(settings.pop("target", {})))

    def _draft(self) -> Draft:
        return Draft(OpSpecs(self.input_activation, self.output_activation, self.weight, self.bias))

    def _fitted(self, rule: Rule, key: str) -> Draft:
        draft = self._draft()
        draft.apply(rule, explicit=not rule.optional)
        draft.finish(key)
        self.target.fit(draft, key)
        return draft

    def _check(self) -> None:
        draft, target = self._draft(), self.target
        for part in draft.quantized:
            specs.read_changes(draft.specs[part], part)
        draft.finish()
        draft.explicit = {"bias", *(f"{part}.{name}" for part in specs.PARTS for name in vars(draft.specs[part]))}
        target.fit(draft)
        if target.attention not in (None, self.attention):
            raise target.refusal(f"attention={self.attention}", [target.attention])
        quantized = set(draft.quantized)
        for bits in () if self.methods.average_bits is None else self.methods.bit_choices:
            self._fitted(read_parts({"weight": {"bits": bits}}, ""), "methods.bit_choices")
        for i, rule in enumerate(self.rules):
            draft = self._fitted(rule, f"rules[{i}]")
            quantized |= draft.quantized
            missing = [kind for kind in rule.op if not target.quantizes(kind)]
            if missing and any(changes is not None for _, changes in rule.parts):
                raise target.refusal(f"rules[{i}], which quantizes {missing[0]}", target.ops)
        if self.kv_cache is not None:
            specs.check(self.kv_cache, "kv_cache", "kv_cache")
            target.fit_cache(self.kv_cache, set(specs.read_changes(self.kv_cache, "kv_cache")))
        elif not quantized:
            raise ConfigError(
                "The config quantizes nothing. Start from a preset ('base: a8w8'), give activation.bits or "
                "weight.bits, or use the precision 'float'."
            )
        if target.precisions and ("weight" not in quantized or len(quantized) == 1):
            raise target.refusal(f"float {'activations' if 'weight' in quantized else 'weights'}", target.precisions)


def build(stack: Sequence[Settings], target: Target) -> QuantConfig:
    """Apply the settings in order, then fit the result to the target."""
    kinds = values.field_types(QuantConfig)
    draft = Draft(replace(_FLOAT, bias="int32"))
    fields: dict[str, Any] = {"rules": (), "schedule": Schedule(), "methods": Methods()}
    undecided: dict[str, bool] = {}  # for each part that is named: whether nothing gave it a grid or null
    presets = [layer for layer in stack if layer.given and not layer.explicit]
    for layer in stack:
        settings, explicit = layer
        rule = read_parts(settings, "")
        draft.apply(rule, explicit=explicit)
        for part, changes in rule.parts:
            undecided[part] = undecided.get(part, True) and changes is not None and part not in draft.quantized
        # A preset is written for many models, so its rules need not apply to each.
        rules = read_rules(settings.get("rules"), "rules")
        rules += target.preset_rules if presets and layer is presets[-1] else ()
        fields["rules"] += rules if explicit else tuple(replace(each, optional=True) for each in rules)
        for name in ("schedule", "methods"):
            fields[name] = values.updated(fields[name], settings.get(name), name)
        fields.update(
            {name: values.convert(settings[name], kinds[name], name) for name in _OPTIONS if name in settings}
        )
        if explicit and "attention" in settings:
            draft.explicit.add("attention")
    if not fields.get("enabled", True):
        draft.quantized.clear()
    elif missing := [part for part, lacks_grid in undecided.items() if lacks_grid]:
        raise ConfigError(f"{missing[0]}.bits is missing. Give it, or start from a preset, as in 'base: a8w8'.")

    draft.finish()  # what can work nowhere is said first, and without blaming the target
    _prefer_mapping(draft, target)
    changed = target.fit(draft)
    attention = fields.get("attention", "around")
    if target.attention not in (None, attention) and "attention" not in draft.explicit:
        changed.append(f"attention {attention} -> {target.attention}")
        fields["attention"] = target.attention
    fields["kv_cache"] = _cache(stack, target) if fields.get("enabled", True) else None
    config = QuantConfig(**fields, **{**vars(draft.finish()), "bias": draft.bias}, target=target)
    if "name" not in fields or _SYSTEMATIC_NAME.fullmatch(config.name.lower()):
        object.__setattr__(config, "name", _systematic_name(config))
    object.__setattr__(config, "_settings", tuple(stack))
    if changed and config.enabled:
        log.info("The target '%s' adapted %s: %s.", target.name, config.name, "; ".join(changed))
    return config


def _cache(stack: Sequence[Settings], target: Target) -> Spec | None:
    spec, asked = None, set[str]()
    for settings, explicit in (layer for layer in stack if "kv_cache" in layer.given):
        if values.is_null(settings["kv_cache"]):
            spec = None
            continue
        changes = specs.read_changes(settings["kv_cache"], "kv_cache")
        if spec is None and not specs.gives_grid(changes):
            raise ConfigError("kv_cache has no grid. Give kv_cache.format=e4m3 or kv_cache.bits=8.")
        spec = specs.change(spec or specs.DEFAULTS["kv_cache"], changes)
        asked.update(changes if explicit else ())
    return spec and target.fit_cache(spec, asked)


def _prefer_mapping(draft: Draft, target: Target) -> None:
    """Weights in groups, and those beside float activations, reach no kernel that minds a zero point."""
    weight = draft.specs["weight"]
    is_free = weight.mapping == "affine" and weight.qmin < 0 and not weight.zero_point
    meets_integers = not draft.quantized.isdisjoint(specs.ACTIVATIONS) and weight.granularity != "group"
    if target.weight_mapping and is_free and meets_integers and "weight.mapping" not in draft.explicit:
        draft.specs["weight"] = replace(weight, mapping=target.weight_mapping)


def _systematic_name(config: QuantConfig) -> str:
    """A name such as a8w4g32 follows overrides, so that no table shows 4-bit results as a8w8."""
    variants = config.variants()
    activation = next((spec for v in variants if (spec := v.input_activation or v.output_activation)), None)
    weight = next((v.weight for v in variants if v.weight), None)
    kinds = {(spec.format, spec.group_size, spec.scale_dtype) for spec in (activation, weight) if spec}
    if weight and len(kinds) == 1 and (preset := _FLOAT_PRESETS.get(kinds.pop())):
        return preset if activation else f"{preset}a16"
    parts = {"a": activation and activation.bits, "w": weight and weight.bits, "g": weight and weight.group_size}
    name = "".join(f"{letter}{number}" for letter, number in parts.items() if number)
    formats = dict.fromkeys(spec.format for spec in (activation, weight) if spec and spec.format != "int")
    return "-".join([name, *formats]) if name else f"kv{config.kv_cache.bits}" if config.kv_cache else "float"
