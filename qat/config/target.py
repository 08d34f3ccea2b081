"""Targets: what a chip or a runtime can run, as data, and how specs are fitted to that."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from qat.config import specs, values
from qat.config.files import plain
from qat.config.rules import Draft, Rule, read_kinds, read_rules
from qat.config.schema import BLOCK_SCALES, Attention, Bias, Granularity, Mapping, ScaleDtype, Spec
from qat.errors import ConfigError

PRECISION_NAME = re.compile(r"a(\d{1,3})w(\d{1,3})")
_DIMENSIONS = re.compile(r"[1-3]d$")


@dataclass(frozen=True)
class SupportedGrid:
    """One grid of a target. The first mapping replaces a preset's that is not listed."""

    qmin: int
    qmax: int
    mappings: tuple[Mapping, ...] = ("affine", "symmetric", "symmetric_no_clip")
    granularities: tuple[Granularity, ...] = ("tensor", "channel")
    scale_floor: float = 0.0
    dynamic: bool = False
    zero_point_shift: bool = False
    group_sizes: tuple[int, ...] = ()  # empty takes any
    scale_dtype: ScaleDtype | None = None  # None takes float32 and float16
    format: str = "int"

    def __post_init__(self) -> None:
        if self.qmin >= self.qmax:
            raise ConfigError(f"qmin ({self.qmin}) must be less than qmax ({self.qmax})")
        if not self.mappings or not self.granularities:
            raise ConfigError("mappings and granularities each need at least one entry")

    @property
    def bits(self) -> int:
        return Spec(self.qmin, self.qmax).bits


@dataclass(frozen=True)
class Target:
    """Where the model will run. An empty list of precisions, grids or ops, like None, sets no limit."""

    name: str = "custom"
    precisions: tuple[str, ...] = ()
    activation: tuple[SupportedGrid, ...] = ()
    weight: tuple[SupportedGrid, ...] = ()
    bias: Bias | None = None
    attention: Attention | None = None
    embedding: Literal["weight", "activation"] = "weight"  # the spec that embedding tables take
    ops: tuple[str, ...] = ()  # the kinds that get quantizers of their own
    fuse: tuple[tuple[str, str], ...] = ()  # (producer, activation): one quantizer after both
    fuse_symmetric: bool = True
    share: tuple[str, ...] = ()  # inputs and output use one range
    rules: tuple[Rule, ...] = ()  # applied after the config's
    delegate: Literal["xnnpack", "arm"] | None = None  # the ExecuTorch backend of a .pte file
    runtime: Literal["openvino", "qnn", "tensorrt", "litert"] | None = None  # whose rules its files follow
    residual_bits: int | None = None  # of a transformer's residual stream, where activations have fewer
    unsupported: tuple[str, ...] = ()  # the kinds that its files cannot hold; conv3d names only the 3-D conv
    kernels: tuple[str, ...] = ()  # the kinds that the runtime can compute in integers
    float_results: tuple[str, ...] = ()  # the layers among them that can give a float result
    float_results_dynamic: bool = False  # to do so, they find a range for each token of their input
    weight_mapping: Mapping | None = None  # replaces a preset's, where integer kernels read the weights
    weight_limit: int | None = None  # the largest code that its kernels can multiply by an 8-bit activation
    weights_only: bool = False  # its files hold no grid for an activation
    preset_rules: tuple[Rule, ...] = ()  # applied after a preset's rules, and before the user's
    joined: tuple[tuple[str, ...], ...] = ()  # names of sibling layers that it runs as one, and so on one spec
    packs_tied: bool = True  # its loader takes one packed weight for both an embedding and a head
    kv_cache: tuple[SupportedGrid, ...] = ()  # a target that lists other grids, and none here, has no such cache

    def __post_init__(self) -> None:
        if self.weight_limit is not None and not 1 <= self.weight_limit <= 127:
            raise ConfigError(f"target.weight_limit must be from 1 to 127, or null, not {self.weight_limit}.")
        widths = [grid.bits for grid in self.activation] or range(specs.MIN_BITS, specs.MAX_BITS + 1)
        if self.residual_bits is not None and self.residual_bits not in widths:
            raise self.refusal(f"target.residual_bits={self.residual_bits}", [*widths, "null"])

    def as_in_format_1(self) -> Target:
        """Without the keys and the grids that targets have gained since."""
        later: tuple[str, ...] = ("kernels", "float_results", "float_results_dynamic", "weight_mapping", "weight_limit")
        later += ("runtime", "residual_bits", "unsupported")
        later += ("weights_only", "preset_rules", "joined", "packs_tied", "kv_cache")
        grids = {
            part: tuple(grid for grid in getattr(self, part) if grid.granularities not in (("token",), ("group",)))
            for part in ("activation", "weight")
        }
        return replace(self, **{name: getattr(Target, name) for name in later}, **grids)  # type: ignore[arg-type]

    @classmethod
    def from_dict(cls, data: object) -> Target:
        kinds = values.field_types(Target)
        fields: dict[str, Any] = {}
        for name, value in values.section(data, kinds, "target").items():
            key = f"target.{name}"
            if name in ("ops", "share", "kernels", "float_results"):
                fields[name] = read_kinds(value, key)
            elif name == "unsupported":
                fields[name] = tuple(map(values.normalize, values.as_list(value)))
                read_kinds([_DIMENSIONS.sub("", entry) for entry in fields[name]], key)
            elif name in ("activation", "weight", "kv_cache"):
                grids = [_with_limits(grid, f"{key}[{i}]") for i, grid in enumerate(values.as_list(value))]
                fields[name] = values.convert(grids, kinds[name], key)
            elif name in ("rules", "preset_rules"):
                fields[name] = read_rules(value, key)
            else:
                reader = {"precisions": _read_precisions, "fuse": _read_fusions}.get(name)
                fields[name] = reader(value, key) if reader else values.convert(value, kinds[name], key)
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        fuse: dict[str, list[str]] = {}
        for producer, activation in self.fuse:
            fuse.setdefault(producer, []).append(activation)
        rules = {name: [rule.to_dict() for rule in getattr(self, name)] for name in ("rules", "preset_rules")}
        return plain({**asdict(self), "fuse": fuse, **rules}, "The target")

    def quantizes(self, op_kind: str) -> bool:
        """Whether an op of this kind gets quantizers when it is not fused into another."""
        return not self.ops or op_kind in self.ops

    def limited(self, weight: Spec, activation: Spec) -> Spec:
        """The weight's grid in a layer that sums products of the two, so that no sum saturates."""
        limit = self.weight_limit
        has_kernel = activation.bits <= 8 and weight.bits <= 8 and not (activation.dynamic or weight.group_size)
        has_kernel &= weight.format == activation.format == "int"
        is_symmetric = weight.mapping != "affine" and weight.qmin < 0 and not weight.zero_point_shift
        if limit is None or not (has_kernel and is_symmetric) or weight.scale is not None or weight.qmax <= limit:
            return weight
        return replace(weight, qmin=-limit, qmax=limit)

    def widened(self, spec: Spec) -> Spec:
        """An activation's grid in the residual stream. It has levels to spare, so nothing is clipped."""
        bits = self.residual_bits
        if bits is None or spec.bits >= bits or spec.dynamic or spec.scale is not None or spec.format != "int":
            return spec
        wide = replace(spec, qmin=-(2 ** (bits - 1)), qmax=2 ** (bits - 1) - 1, observer="minmax", learned=False)
        return self._fit_spec(wide, "activation", set(), "target.residual_bits")

    def fit(self, draft: Draft, prefix: str = "") -> list[str]:
        """Adapt the draft and return what changed. An explicit setting that would have to change is refused."""
        bits = {part: draft.specs[part].bits for part in draft.quantized}
        if self.weights_only and not bits.keys().isdisjoint(specs.ACTIVATIONS):
            raise self.refusal(f"quantized activations{prefix and f' ({prefix})'}", ["weights alone, as in w4g32"])
        if self.precisions and (others := {draft.specs[part].format for part in bits} - {"int"}):
            raise self.refusal(f"the number format {min(others)}{prefix and f' ({prefix})'}", self.precisions)
        if self.precisions and "weight" in bits:
            for name in {f"a{bits[part]}w{bits['weight']}" for part in specs.ACTIVATIONS if part in bits}:
                if name not in self.precisions:
                    raise self.refusal(f"{name} ({prefix})" if prefix else name, self.precisions)
        changed = []
        for part in (part for part in specs.PARTS if part in draft.quantized):
            before = draft.specs[part]
            explicit = {key.partition(".")[2] for key in draft.explicit if key.startswith(f"{part}.")}
            key = values.join(prefix, part)
            draft.specs[part] = after = self._fit_spec(before, part, explicit, key)
            changed += [
                f"{key}.{name} {old} -> {getattr(after, name)}"
                for name, old in vars(before).items()
                if old != getattr(after, name)
            ]
        operands = [draft.specs[part] for part in ("weight", "input_activation") if part in draft.quantized]
        if self.weight and self.activation and len(kinds := list(dict.fromkeys(map(_numbers, operands)))) > 1:
            setting = f"weights in {kinds[0]} on inputs in {kinds[1]}{prefix and f' ({prefix})'}"
            raise self.refusal(setting, ["both in one number format"])
        has_bias_scale = draft.specs["weight"].granularity != "group"
        if self.bias not in (None, draft.bias) and "weight" in draft.quantized and has_bias_scale:
            if "bias" in draft.explicit:
                raise self.refusal(f"{values.join(prefix, 'bias')}={draft.bias}", [self.bias])
            changed.append(f"{values.join(prefix, 'bias')} {draft.bias} -> {self.bias}")
            draft.bias = self.bias or draft.bias
        return changed

    def fit_cache(self, spec: Spec, explicit: set[str]) -> Spec:
        if not self.kv_cache and (self.weight or self.activation or self.weights_only):
            raise self.refusal("a quantized KV cache", ["kv_cache=null"])
        return self._fit_spec(spec, "kv_cache", explicit, "kv_cache")

    def refusal(self, setting: str, choices: Collection[object]) -> ConfigError:
        valid = ", ".join(dict.fromkeys(map(str, choices)))
        return ConfigError(f"The target '{self.name}' cannot run {setting}. It takes: {valid}.")

    def _fit_spec(self, spec: Spec, part: str, explicit: set[str], key: str) -> Spec:
        listed = {"weight": self.weight, "kv_cache": self.kv_cache}.get(part, self.activation)
        if not listed:
            return spec
        grids = [grid for grid in listed if _numbers(grid) == _numbers(spec)]
        if not grids:
            raise self.refusal(f"{key} in {_numbers(spec)}", [_numbers(grid) for grid in listed])
        # Bits and granularity are what a precision means, so not even a preset has them changed.
        wide_enough = [grid for grid in grids if grid.bits == spec.bits]
        if not wide_enough:
            raise self.refusal(f"{key}.bits={spec.bits}", [grid.bits for grid in grids])
        usable = [grid for grid in wide_enough if spec.granularity in grid.granularities]
        if not usable:
            choices = [granularity for grid in wide_enough for granularity in grid.granularities]
            raise self.refusal(f"{key}.granularity={spec.granularity}", choices)
        grid = max(usable, key=lambda g: ((g.qmin, g.qmax) == (spec.qmin, spec.qmax), spec.mapping in g.mappings))
        for name in ("dynamic", "zero_point_shift"):
            if getattr(spec, name) and not getattr(grid, name):
                raise self.refusal(f"{key}.{name}={getattr(spec, name)}", [getattr(Spec(), name)])
        if spec.group_size and grid.group_sizes and spec.group_size not in grid.group_sizes:
            raise self.refusal(f"{key}.group_size={spec.group_size}", grid.group_sizes)
        if spec.mapping == "symmetric_signed" and spec.mapping not in grid.mappings and "mapping" not in explicit:
            spec = replace(spec, mapping="symmetric")
        if spec.zero_point and "affine" not in grid.mappings:
            raise self.refusal(f"{key}.zero_point={spec.zero_point}", [0])
        fitted = replace(
            spec,
            qmin=grid.qmin,
            qmax=grid.qmax,
            mapping=spec.mapping if spec.mapping in grid.mappings else grid.mappings[0],
            scale_floor=max(spec.scale_floor, grid.scale_floor),
            scale_dtype=grid.scale_dtype or spec.scale_dtype,
        )
        limits = [f"[{each.qmin}, {each.qmax}]" for each in usable]
        floor = [f"{grid.scale_floor} or more"]
        for name, takes in (("mapping", grid.mappings), ("qmin", limits), ("qmax", limits), ("scale_floor", floor)):
            if name in explicit and getattr(spec, name) != getattr(fitted, name):
                raise self.refusal(f"{key}.{name}={getattr(spec, name)}", takes)
        if spec.scale is not None and spec.scale < grid.scale_floor:
            raise self.refusal(f"{key}.scale={spec.scale}", floor)
        return fitted


def _numbers(grid: Spec | SupportedGrid) -> str:
    name = "integers" if grid.format == "int" else grid.format
    return f"{name} with {grid.scale_dtype} scales" if grid.scale_dtype in BLOCK_SCALES else name


def _with_limits(grid: object, key: str) -> object:
    """A format other than integers implies them."""
    if not isinstance(grid, dict) or grid.get("format", "int") == "int":
        return grid
    implied = specs.change(Spec(), specs.read_changes({"format": grid["format"]}, key))
    return {**grid, "format": implied.format, "qmin": implied.qmin, "qmax": implied.qmax}


def _read_precisions(value: object, key: str) -> tuple[str, ...]:
    names = tuple(values.normalize(name) for name in values.as_list(value))
    for name in names:
        if not PRECISION_NAME.fullmatch(name):
            raise ConfigError(f"{key}: '{name[:100]}' is not a precision. Write aNwM, as in a8w4.")
    return names


def _read_fusions(value: object, key: str) -> tuple[tuple[str, str], ...]:
    return tuple(
        (read_kinds(producer, key)[0], activation)
        for producer, activations in sorted(values.section(value or {}, None, key).items())
        for activation in read_kinds(activations, f"{key}.{producer}")
    )
