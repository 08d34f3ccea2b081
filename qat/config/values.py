"""Turning what people write into typed values. pydantic checks them; here are the spellings and the messages."""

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
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from qat.config.schema import Point
from qat.errors import ConfigError

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_POINT = re.compile(r"(?P<number>.+?)\s*(?:(?P<unit>step|epoch|fraction|%)s?)?")
_KEY = "<key>"  # a validator does not know where its value stands, so `convert` fills that in
_MESSAGES = {  # by pydantic's type of error
    "missing": "{key} is missing.",
    "bool_type": "{key} must be true or false, not {value}.",
    "int_type": "{key} must be a whole number, not {value}.",
    "string_type": "{key} must be text, not {value}. Put it in quotes.",
    **dict.fromkeys(("float_type", "finite_number"), "{key} must be a finite number such as 0.5 or 1e-6, not {value}."),
}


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
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    path = key + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    if error["input"] is None:
        raise ConfigError(f"{path} has no value. Give it one, or leave the key out.")
    if error["type"] in _MESSAGES:
        raise ConfigError(_MESSAGES[error["type"]].format(key=path, value=reprlib.repr(error["input"])))
    message = error["msg"].removeprefix("Value error, ").replace(_KEY, path, 1)
    raise ConfigError(message if path in message else f"{path}: {message}")


def updated(instance: T, value: object, key: str) -> T:
    """A copy of a dataclass with the fields that the mapping `value` names replaced."""
    cls: Any = type(instance)
    if not isinstance(value, cls):
        value = {**vars(instance), **section({} if value is None else value, field_types(cls), key)}
    return convert(value, cls, key)


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_as_written(kind))


def _as_written(kind: Any) -> Any:
    """`kind` for pydantic, taking each way to write it. The type decides, so `"8"` and `1e-6` need no guess."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    spell: Callable[[Any], Any]
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind)
    if origin in (typing.Union, types.UnionType):
        (inner,) = set(arguments) - {type(None)}
        kind, spell = _as_written(inner) | None, lambda value: None if is_null(value) else value
    elif origin is tuple:
        kind, spell = types.GenericAlias(tuple, (_as_written(arguments[0]), ...)), as_list
    elif origin is Literal:
        spell = lambda value: choice(str(value), arguments, _KEY)  # noqa: E731
    else:
        kind, spell = {
            bool: (pydantic.StrictBool, lambda value: _BOOLEANS.get(normalize(value), value)),
            int: (pydantic.StrictInt, _number),
            float: (Annotated[pydantic.FiniteFloat, pydantic.Strict()], _number),
            str: (pydantic.StrictStr, _text),
        }[kind]
    return Annotated[kind, pydantic.BeforeValidator(spell)]


def _dataclass(cls: Any) -> Any:
    kinds = field_types(cls)
    fields: dict[str, Any] = {name: (_as_written(kind), getattr(cls, name, ...)) for name, kind in kinds.items()}

    def construct(value: object, validate: Callable[[object], object]) -> Any:
        if isinstance(value, cls):
            return value
        if cls is Point and not isinstance(value, Mapping):
            value = _point(value)
        return cls(**vars(validate(section(value, kinds, _KEY))))

    return Annotated[pydantic.create_model(cls.__name__, **fields), pydantic.WrapValidator(construct)]


def _text(value: object) -> object:
    # Hydra reads the name of a module such as `0` as a number.
    return str(value).strip() if isinstance(value, str | int) and not isinstance(value, bool) else value


def _number(value: Any) -> Any:
    """The int or float that `value` spells, else `value` itself."""
    try:
        # Word processors and web pages write a typographic minus.
        number = float(value.replace("\u2212", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return value
    except OverflowError:
        return math.inf
    return value if isinstance(value, bool) else int(number) if number.is_integer() else number


def _point(value: object) -> dict[str, Any]:
    match = _POINT.fullmatch(str(value).strip().lower()[:100])
    if not match or isinstance(number := _number(match["number"]), str) or not math.isfinite(number):
        raise ConfigError(
            f"{reprlib.repr(value)} is not a moment in a run. "
            "Write steps (500), epochs ('3 epochs') or a share of the run (0.25 or '25%')."
        )
    if match["unit"] == "%":
        return {"value": number / 100, "unit": "fraction"}
    # As in Lightning's val_check_interval, 1 is a step and 1.0 is the whole run.
    counted = match["number"].isdigit() or number == 0 or (number > 1 and isinstance(number, int))
    return {"value": number, "unit": match["unit"] or ("step" if counted else "fraction")}
