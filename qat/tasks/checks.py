"""Refusing an argument that cannot work, under the name that the user gave it by."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from qat.errors import ConfigError


def require(key: str, value: object, kind: Any, wanted: str) -> None:
    """`wanted` is the type `kind` in words. Nothing is converted, so "8" is no number."""
    try:
        TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError:
        raise ConfigError(f"{key} must be {wanted}, not {value!r}.") from None


def require_whole(key: str, value: object, least: int) -> None:
    require(key, value, Annotated[int, Field(ge=least)], f"a whole number of at least {least}")
