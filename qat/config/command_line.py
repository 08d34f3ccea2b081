"""Letting `precision=` and `target=` take more on a Hydra command line than the files of their groups."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from qat.config import files
from qat.config.loading import get_target, read_preset
from qat.errors import ConfigError

_GROUPS = ("precision", "target")


def rewrite(arguments: Iterable[str]) -> list[str]:
    """The same command line as Hydra needs it. Names that cannot work are refused here, before any job starts."""
    rewritten = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        group, dot, _ = key.lstrip("+").partition(".")
        if not equals or group not in _GROUPS:
            rewritten.append(argument)
        elif dot:
            # A preset lists few keys, and Hydra wants ++ for the rest. `get_config` catches the typos instead.
            rewritten.append(f"++{argument.lstrip('+')}")
        else:
            rewritten += _choose(group, value)
    return rewritten


def _choose(group: str, value: str) -> list[str]:
    if value.startswith(("glob(", "choice(")):
        return [f"{group}={value}"]
    choices = [choice.strip().strip("'\"") for choice in value.split(",")]
    choices = [choice if files.is_path(choice) else choice.lower() for choice in choices]
    if set(choices) <= files.shipped(group).keys():
        return [f"{group}={','.join(choices)}"]
    for choice in choices:
        if group == "target":
            get_target(choice)
        elif not files.is_path(choice):
            read_preset(choice)
    # Absolute, since a job may run in another folder.
    choices = [_quoted_path(choice) if files.is_path(choice) else choice for choice in choices]
    return [f"~{group}", f"++{group}.base={','.join(choices)}"]


def _quoted_path(written: str) -> str:
    from hydra.core.override_parser.types import Quote, QuotedString

    path = Path(written).expanduser().absolute()
    if not path.is_file():
        raise ConfigError(f"Cannot read {written}: there is no such file.")
    return QuotedString(str(path), Quote.single).with_quotes()
