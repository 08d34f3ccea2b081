"""YAML files, the shipped ones and users' alike. Limits on reading are checked before anything is built."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from qat.errors import ConfigError
from qat.files import atomic_path

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # counted with every alias expanded

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds conf/ inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"holds more than the limit of {MAX_VALUES:,} values, with aliases expanded"


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Keeps scalars as text: YAML 1.1 would read the module `1.10` as 1.1, `010` as 8 and `1e-6` as no number."""

    yaml_implicit_resolvers: ClassVar = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"the key '{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def shipped(group: str) -> dict[str, Path]:
    """The files of `conf/precision` or `conf/target`, by name."""
    return {path.stem: path for path in sorted((CONF / group).glob("*.yaml"))}


def is_path(source: str | os.PathLike[str]) -> bool:
    text = os.fspath(source)
    return isinstance(source, os.PathLike) or text.lower().endswith((".yaml", ".yml", ".json")) or os.sep in text


def read_yaml(path: Path) -> dict[str, Any]:
    from bs4 import UnicodeDammit

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a config.")
    # Not a statistical detector: on a file this short, those take valid UTF-8 for Windows-1252.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    text = text.replace("\u00a0", " ")  # text pasted from a web page is indented with no-break spaces
    try:
        _check_events(text, str(path))
        documents = [document for document in yaml.load_all(text, _TextLoader) if document is not None]
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:  # the last two come from tags such as !!int
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "nesting depth" in problem:  # the parser has a limit too, and looks ahead
            raise ConfigError(f"{path} {_TOO_DEEP}.") from None
        hint = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        if "alias" in problem or re.search(r"[:\-\[,]\s+\*[.,\s]", text):
            hint += " A pattern that starts with * needs quotes."
        if "```" in text:
            hint += " Remove the lines with ``` that came along from Markdown."
        raise ConfigError(f"{path}{where} is not valid YAML: {problem}.{hint}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ConfigError(f"{path} must hold one mapping of keys, such as 'base: a8w8'.")
    return plain(documents[0], str(path))


def write_yaml(path: str | os.PathLike[str], document: dict[str, Any]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(yaml.safe_dump(document, sort_keys=False), encoding="utf-8")


def plain(value: object, origin: str) -> Any:
    """A copy as dicts and lists, under the limits of a file. Only a DictConfig has its interpolations resolved."""
    count = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ConfigError(f"{origin} {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}.")
        if type(item).__module__.startswith("omegaconf"):
            item = _resolved(item, origin)
        if isinstance(item, Mapping):
            return {key: copy(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner, depth + 1) for inner in item]
        return item

    return copy(value, 0)


def _resolved(node: Any, origin: str) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{origin}: {str(error).splitlines()[0]}") from None


def _check_events(text: str, origin: str) -> None:
    """Count on the parser's event stream, where neither nesting nor aliases have cost anything yet."""
    count = 0
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            if anchor:
                sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(open_collections) > MAX_DEPTH or count > MAX_VALUES:
            raise ConfigError(f"{origin} {_TOO_MANY if count > MAX_VALUES else _TOO_DEEP}.")
