"""Reading, changing and checking the spec of one part: the input activation, the output activation or the weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qat.config import values
from qat.config.schema import BLOCK_SCALES, FLOATS, FORMATS, OBSERVERS, Spec
from qat.errors import ConfigError

MIN_BITS, MAX_BITS = 2, 16
ACTIVATIONS = ("input_activation", "output_activation")
PARTS = (*ACTIVATIONS, "weight")
DEFAULTS = {
    "input_activation": Spec(observer="moving_average"),
    "output_activation": Spec(observer="moving_average"),
    "weight": Spec(granularity="channel"),
    "kv_cache": Spec(mapping="symmetric"),
}

_DTYPES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)},
}
_OF_EXTREMES = ("minmax", "moving_average")
_KEYS = {**values.field_types(Spec), "bits": int, "dtype": str}


def read_changes(value: object, key: str) -> dict[str, Any]:
    """The typed settings that one section, such as `weight:`, gives."""
    written = values.section(vars(value) if isinstance(value, Spec) else value, _KEYS, key)
    changes = {name: values.convert(item, _KEYS[name], f"{key}.{name}") for name, item in written.items()}
    if "observer" in changes:
        changes["observer"] = values.choice(changes["observer"], OBSERVERS, f"{key}.observer")
    if "format" in changes:
        changes["format"] = values.choice(changes["format"], ["int", *FORMATS], f"{key}.format")
    if "dtype" in changes:
        low, high = _DTYPES[values.choice(changes.pop("dtype"), _DTYPES, f"{key}.dtype")]
        changes = {"qmin": low, "qmax": high, **changes}
        if changes["qmin"] < low or changes["qmax"] > high:
            raise ConfigError(f"{key}: qmin and qmax must lie within the dtype's [{low}, {high}].")
    if "bits" in changes:
        bits = changes["bits"]
        if not MIN_BITS <= bits <= MAX_BITS:
            raise ConfigError(
                f"{key}.bits must be from {MIN_BITS} to {MAX_BITS}, not {bits}. For float, set {key}=null."
            )
        grid = change(Spec(), changes)
        if grid.format != "int" and grid.bits != bits:
            raise ConfigError(f"{key}: the format '{grid.format}' has {grid.bits} bits, not {bits}. Leave bits out.")
        if grid.qmin < grid.qmax and grid.bits > bits:
            raise ConfigError(f"{key}: [{grid.qmin}, {grid.qmax}] does not fit {bits} bits. Give bits or the limits.")
    return changes


def gives_grid(changes: Mapping[str, Any]) -> bool:
    return not changes.keys().isdisjoint(("bits", "qmin", "qmax")) or changes.get("format") in FORMATS


def _fixed_by(format: str | None) -> dict[str, Any]:
    """The keys whose values follow from a number format. Integers leave them all free."""
    if format not in FORMATS:
        return {}
    if format == "q4_k":
        grid = {"qmin": 0, "qmax": 15, "mapping": "affine", "zero_point_shift": 0.0, "scale_dtype": "float16"}
        return grid | {"granularity": "group", "group_size": 32, "learned": False, "dynamic": False}
    half = FORMATS[format] // 2
    fixed = {"qmin": -half, "qmax": half, "mapping": "symmetric", "zero_point_shift": 0.0, "zero_point": 0}
    return fixed | {"scale_floor": Spec.scale_floor} if format in FLOATS else fixed


def change(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """`spec` with `changes`, and with what they imply for the keys that they leave out."""
    implied = _fixed_by(changes.get("format"))
    if changes.get("format") == "int" and spec.format != "int":
        spec = replace(spec, qmin=-(2 ** (spec.bits - 1)), qmax=2 ** (spec.bits - 1) - 1)
    if "bits" in changes and not implied:
        half = 2 ** (changes["bits"] - 1)
        if changes.get("qmin", spec.qmin) == 0:
            implied.update(qmin=0, qmax=2 * half - 1)
        else:
            implied.update(qmin=1 - half if spec.qmin == -spec.qmax else -half, qmax=half - 1)
    if changes.get("group_size") is not None:
        implied["granularity"] = "group"
    elif changes.get("granularity", "group") != "group":
        implied["group_size"] = None
    elif "group_size" in changes and spec.granularity == "group":
        implied["granularity"] = "token" if spec.dynamic and spec.format in FLOATS else "channel"
    if changes.get("granularity") == "token" or changes.get("dynamic"):
        implied.update(dynamic=True, learned=False, scale=None, zero_point=0)
    elif changes.get("scale") is not None:
        implied.update(dynamic=False, learned=False, granularity="tensor", group_size=None)
    elif "scale" in changes:
        implied["zero_point"] = 0
    if changes.get("zero_point"):
        implied["mapping"] = "affine"
    if changes.get("zero_point_shift") and spec.mapping == "affine":
        implied["mapping"] = "symmetric"
    given = {name: value for name, value in changes.items() if name != "bits"}
    spec = replace(spec, **{**implied, **given})
    return replace(spec, **{**_implied_by_scales(spec), **given})


def _implied_by_scales(spec: Spec) -> dict[str, Any]:
    if spec.scale_dtype not in BLOCK_SCALES:
        return {}
    if spec.format not in FLOATS or spec.granularity != "group":
        return {"scale_dtype": "float32"}
    is_searched = spec.is_two_level and spec.observer not in _OF_EXTREMES
    return {"learned": False, "observer": "minmax" if is_searched else spec.observer}


def check(spec: Spec, part: str, key: str) -> None:
    """Refuse a spec that cannot work as this part."""
    problem = (
        _grid_problem(spec) or _scale_problem(spec, part) or _granularity_problem(spec, part) or _range_problem(spec)
    )
    if problem:
        raise ConfigError(f"{key}.{problem}.")


def _grid_problem(spec: Spec) -> str | None:
    for name, value in _fixed_by(spec.format).items():
        if getattr(spec, name) != value:
            return (
                f"format '{spec.format}' has {name}={value}, but another setting or the target asks for "
                f"{getattr(spec, name)}. Leave that out, or set format=int"
            )
    limits = f"[{spec.qmin}, {spec.qmax}]"
    if spec.qmin >= spec.qmax:
        return f"qmin ({spec.qmin}) must be less than qmax ({spec.qmax})"
    if spec.bits < MIN_BITS or not any(low <= spec.qmin and spec.qmax <= high for low, high in _DTYPES.values()):
        return f"qmin and qmax must span {MIN_BITS} to {MAX_BITS} bits within int16 or uint16, unlike {limits}"
    if spec.zero_point_shift not in (0, 0.5):
        return f"zero_point_shift must be 0 or 0.5, not {spec.zero_point_shift:g}"
    if spec.zero_point_shift and spec.mapping == "affine":
        return "zero_point_shift needs mapping=symmetric or symmetric_no_clip"
    return None


def _scale_problem(spec: Spec, part: str) -> str | None:
    if spec.scale_dtype == "float16" and spec.format in FLOATS:
        return f"scale_dtype cannot be float16 for the format '{spec.format}'. Valid choices: float32, e8m0, e4m3"
    if spec.scale_dtype not in BLOCK_SCALES:
        return None
    kind = f"scale_dtype '{spec.scale_dtype}'"
    if spec.format not in FLOATS or spec.granularity != "group" or spec.indivisible != "error":
        return f"{kind} needs a group_size, indivisible=error, and one of the formats {', '.join(FLOATS)}"
    if spec.learned:
        return f"learned cannot be combined with {kind}, whose steps are far coarser than those of learning"
    if spec.is_two_level and part == "weight":
        return f"dynamic is for activations under {kind}. A weight's stored scales follow it at each step"
    if spec.is_two_level and spec.observer not in _OF_EXTREMES:
        return f"observer must be {' or '.join(_OF_EXTREMES)} under {kind}: the blocks' own scales keep the resolution"
    return None


def _granularity_problem(spec: Spec, part: str) -> str | None:
    if part == "kv_cache" and (spec.granularity != "tensor" or spec.dynamic or spec.mapping == "affine"):
        return "granularity must be 'tensor', with a stored symmetric range: a cache keeps no scale of its own"
    if part != "weight" and spec.granularity == "group" and spec.format in FLOATS:
        if part != "input_activation" or not spec.dynamic:
            return "group_size is for an input_activation with dynamic=true, since groups lie along a summed axis"
    elif part != "weight" and spec.granularity not in ("tensor", "token"):
        return (
            f"granularity cannot be '{spec.granularity}': an integer kernel sums over an activation's channels, so "
            "they need one scale. Valid choices: tensor, token (dynamic)"
        )
    if part != "weight" and (spec.mapping == "symmetric_signed" or spec.scale_dtype == "float16"):
        return "mapping 'symmetric_signed' and scale_dtype are for weights. An activation's scale is a positive float32"
    if part == "weight" and spec.granularity == "token":
        return "granularity cannot be 'token' for a weight. Valid choices: tensor, channel, group"
    if spec.granularity == "token" and not spec.dynamic:
        return "granularity 'token' needs dynamic=true, since no range can be stored for a token yet to come"
    if spec.granularity == "group" and (spec.group_size is None or spec.group_size < 1):
        return f"group_size must be 1 or more for granularity 'group', not {spec.group_size}"
    if spec.granularity != "group" and spec.group_size is not None:
        return f"group_size needs granularity 'group', not '{spec.granularity}'"
    return None


def _range_problem(spec: Spec) -> str | None:
    if not 0 < spec.momentum <= 1:
        return f"momentum must be above 0 and at most 1, not {spec.momentum:g}"
    if not 50 < spec.percentile <= 100:
        return f"percentile must be above 50 and at most 100, as in 99.99, not {spec.percentile:g}"
    for name, scale in (("scale_floor", spec.scale_floor), ("scale", spec.scale)):
        if scale is not None and not 1e-37 <= scale <= 1e37:
            return f"{name} must be positive and fit float32, unlike {scale:g}"
    if spec.dynamic and spec.learned:
        return "learned cannot be combined with dynamic, which stores no range"
    if spec.scale is None:
        return "zero_point fixes a parameter, so it needs a scale too" if spec.zero_point else None
    if spec.dynamic or spec.learned or spec.granularity != "tensor":
        return "scale fixes one range for the tensor, so it cannot be dynamic, learned or of another granularity"
    if not spec.qmin <= spec.zero_point <= spec.qmax:
        return f"zero_point must lie within [{spec.qmin}, {spec.qmax}], unlike {spec.zero_point}"
    return None
