"""Turning what people write into typed values. The type of the field decides, so `"8"` and `1e-6` need no guess."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import re
import reprlib
import types
import typing
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

from qat.config.schema import Point
from qat.errors import ConfigError

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_POINT = re.compile(r"(?P<number>.+?)\s*(?:(?P<unit>step|epoch|fraction|%)s?)?")


def normalize(name: object) -> str:
    """The one spelling of a key or a choice: `Per-Channel` is `per_channel`."""
    text = str(name)
    if text.isascii() and text.isidentifier():  # nearly all are, and reading a config spells thousands
        return text.lower()
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", text).strip().lower())


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def suggest(name: str, choices: Collection[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, then all of them."""
    nearest = difflib.get_close_matches(name[:100], sorted(choices), n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Valid choices: {', '.join(sorted(choices))}."


def choice(value: object, choices: Collection[str], key: str) -> str:
    spelled = {normalize(name): name for name in choices}
    if not isinstance(value, str) or normalize(value) not in spelled:
        raise ConfigError(f"{key}: {reprlib.repr(value)} is not known. {suggest(normalize(value), choices)}")
    return spelled[normalize(value)]


def section(value: object, valid: Collection[str] | None, key: str) -> dict[str, Any]:
    """A mapping with its keys normalized and, if `valid` is given, checked."""
    if not isinstance(value, Mapping):
        keys = f" ({', '.join(sorted(valid))})" if valid else ""
        raise ConfigError(f"{key or 'A config'} must be a mapping of keys{keys}, not {reprlib.repr(value)}.")
    result = {}
    for written, item in value.items():
        name = normalize(written)
        if valid is not None and name not in valid:
            raise ConfigError(f"Unknown key '{join(key, str(written)[:100])}'. {suggest(name, valid)}")
        if name in result:
            raise ConfigError(f"The key '{join(key, name)}' is given twice. Keep one.")
        result[name] = item
    return result


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and normalize(value) in ("null", "none", "never"))


def as_list(value: object) -> list[Any]:
    """A single item stands for a list of one, and null for an empty one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def convert(value: object, kind: Any, key: str) -> Any:
    """`value` as the annotation `kind` asks, or a ConfigError that names `key`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, arguments, key)
    if value is None and origin is not tuple and "none" not in arguments:
        raise ConfigError(f"{key} has no value. Give it one, or leave the key out.")
    if origin is Literal:
        spelled = {str(argument).lower(): argument for argument in arguments}
        return spelled[choice(str(value), spelled, key)]
    if origin is tuple:
        return tuple(convert(item, arguments[0], f"{key}[{i}]") for i, item in enumerate(as_list(value)))
    if kind is Point:
        return _point(value, key)
    if dataclasses.is_dataclass(kind):
        return _construct(kind, value, key)
    if kind is bool:
        if normalize(value) not in _BOOLEANS:
            raise ConfigError(f"{key} must be true or false, not {reprlib.repr(value)}.")
        return _BOOLEANS[normalize(value)]
    if kind in (int, float):
        return _number(value, kind, key)
    # Hydra reads the name of a module such as `0` as a number.
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ConfigError(f"{key} must be text, not {reprlib.repr(value)}. Put it in quotes.")
    return str(value).strip()


def updated(instance: T, value: object, key: str) -> T:
    """A copy of a dataclass with the fields that the mapping `value` names replaced."""
    if isinstance(value, type(instance)):
        return value
    return _construct(type(instance), {} if value is None else value, key, vars(instance))


def _construct(cls: Any, value: object, key: str, current: Mapping[str, Any] | None = None) -> Any:
    if isinstance(value, cls):
        return value
    kinds, fields = field_types(cls), dict(current or {})
    for name, item in section(value, kinds, key).items():
        nested = fields.get(name)
        if dataclasses.is_dataclass(nested) and not isinstance(nested, Point) and isinstance(item, Mapping):
            fields[name] = updated(nested, item, join(key, name))
        else:
            fields[name] = convert(item, kinds[name], join(key, name))
    for field in dataclasses.fields(cls):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{join(key, field.name)} is missing.")
    try:
        return cls(**fields)
    except ValueError as error:
        raise ConfigError(str(error) if str(error).startswith(key) else f"{key}: {error}") from None


def _first_that_fits(value: object, kinds: tuple[Any, ...], key: str) -> Any:
    if type(None) in kinds and is_null(value):
        return None
    *others, last = (kind for kind in kinds if kind is not type(None))
    for kind in others:
        try:
            return convert(value, kind, key)
        except ConfigError:
            continue
    return convert(value, last, key)


def _number(value: Any, kind: type, key: str) -> Any:
    try:
        # Word processors and web pages write a typographic minus.
        number = float(value.replace("\u2212", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        wanted = "a whole number" if kind is int else "a finite number such as 0.5 or 1e-6"
        raise ConfigError(f"{key} must be {wanted}, not {reprlib.repr(value)}.")
    return kind(number)


def _point(value: object, key: str) -> Point:
    if isinstance(value, Mapping | Point):
        return _construct(Point, value, key)
    match = _POINT.fullmatch(str(value).strip().lower()[:100])
    try:
        number = _number(match["number"] if match else None, float, key)
    except ConfigError:
        raise ConfigError(
            f"{key}: {reprlib.repr(value)} is not a moment in a run. "
            "Write steps (500), epochs ('3 epochs') or a share of the run (0.25 or '25%')."
        ) from None
    assert match is not None
    unit = match["unit"]
    if unit == "%":
        number, unit = number / 100, "fraction"
    elif unit is None:
        # As in Lightning's val_check_interval, 1 is a step and 1.0 is the whole run.
        counted = match["number"].isdigit() or number == 0 or (number > 1 and number.is_integer())
        unit = "step" if counted else "fraction"
    return _construct(Point, {"value": number, "unit": unit}, key)
