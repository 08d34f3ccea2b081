"""`get_config`: from names, files, mappings and overrides to a `QuantConfig`."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qat.config import files, specs, values
from qat.config.quant_config import KEYS, QuantConfig, Settings, build
from qat.config.target import PRECISION_NAME, Target
from qat.errors import ConfigError, QatWarning

Source = str | os.PathLike[str] | Mapping[Any, Any]

MAX_BASES = 8
_TRAINER_PRECISION = re.compile(r"(bf16|fp16|fp32|16|32|64)(-(mixed|true))?|transformer-engine.*")


def get_config(
    config: Source | QuantConfig,
    *,
    target: Source | Target | None = None,
    per_channel: bool | None = None,
    overrides: Iterable[str] = (),
) -> QuantConfig:
    """Make a checked, frozen config.

    Args:
        config: A preset's name or any `aNwM`, a `Precision`, a `QuantConfig`, a mapping or `DictConfig`, or the path
            of a YAML file.
        target: A target's name, the path of a YAML file, or a mapping. By default the config's own, or else `onnx`.
        per_channel: Whether weights get a range for each output channel, or one for the tensor.
        overrides: Settings in Hydra's syntax, such as `"activation.observer=histogram"`.

    Raises:
        ConfigError: The config cannot work, or the target cannot run a setting that was given explicitly.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    stack: list[Settings] = []
    document: dict[str, Any] = {}
    if isinstance(config, QuantConfig):
        if target is None and per_channel is None and not overrides:
            return config
        stored = config.to_dict()
        del stored["target"]
        stack = list(config._settings or [Settings(stored, explicit=True)])
    elif isinstance(config, Mapping):
        document = values.section(files.plain(config, "The config"), None, "")
    elif isinstance(config, str | os.PathLike):
        document = {"base": config} if files.is_path(config) else read_preset(config)
    else:
        raise ConfigError(
            f"A config is a name such as 'a8w8', a YAML path, a mapping or a QuantConfig, not {type(config).__name__}."
        )
    if per_channel is not None:
        document["per_channel"] = per_channel
    changes: dict[str, Any] = {}  # single keys of the target, whichever it turns out to be
    for keys, value in map(_read_override, overrides):
        if keys[0] == "target" and keys[1:] and not isinstance(document.get("target"), dict):
            _set(changes, keys[1:], value)
        else:
            _set(document, keys, value)
    stack += _stack(document, Path(), 0)

    named = [each.given.pop("target") for each in stack if "target" in each.given]
    chosen = get_target(target if target is not None else named[-1] if named else getattr(config, "target", "onnx"))
    if target is not None and named and (own := get_target(named[-1])) != chosen:
        message = f"The config names the target '{own.name}', but target={chosen.name} takes its place."
        warnings.warn(message, QatWarning, stacklevel=2)
    if changes:
        chosen = get_target(changes if "base" in changes else {**chosen.to_dict(), **changes})
    return build(stack, chosen)


def get_target(source: Source | Target) -> Target:
    return source if isinstance(source, Target) else Target.from_dict(_target_settings(source, Path(), 0))


def read_preset(written: object) -> dict[str, Any]:
    """The document of a shipped preset. Any other aNwM is the nearest of them, with its own bits."""
    name, presets = str(written).strip().lower(), files.shipped("precision")
    if name in presets:
        return files.read_yaml(presets[name])
    if _TRAINER_PRECISION.fullmatch(name):
        raise ConfigError(
            f"'{name}' is a float precision of Lightning's Trainer: use trainer.precision={name}. "
            "Here, precision chooses the grids, as in precision=a8w8 or precision=fp8."
        )
    wanted = _bits(name)
    if wanted is None:
        raise ConfigError(
            f"Unknown precision '{str(written)[:100]}'. {values.suggest(name, presets)} "
            "Any other aNwM, or the path of a YAML file, works too."
        )
    if not all(specs.MIN_BITS <= bits <= specs.MAX_BITS for bits in wanted):
        raise ConfigError(f"Precision '{name}': both bit widths must be from {specs.MIN_BITS} to {specs.MAX_BITS}.")
    known = {bits: path for preset, path in presets.items() if (bits := _bits(preset))}

    def distance(bits: tuple[int, ...]) -> list[tuple[bool, int]]:
        return [(own < asked, abs(own - asked)) for own, asked in zip(bits, wanted, strict=True)]

    document = files.read_yaml(known[min(known, key=distance)])
    _set(document, ["preset", "activation", "bits"], wanted[0])
    _set(document, ["preset", "weight", "bits"], wanted[1])
    return {**document, "name": name}


def _bits(name: str) -> tuple[int, ...] | None:
    match = PRECISION_NAME.fullmatch(name)
    return tuple(map(int, match.groups())) if match else None


def _locate(source: Any, folder: Path, depth: int) -> Path | None:
    """The file that `source` means, relative to the file that names it; None for a name."""
    if depth > MAX_BASES:
        raise ConfigError(f"'base' leads through more than {MAX_BASES} files. Does {source} lead back to itself?")
    if isinstance(source, str | os.PathLike) and files.is_path(source):
        return folder / os.path.expanduser(source)
    return None


def _stack(document: object, folder: Path, depth: int) -> list[Settings]:
    """A document's base, then its `preset` section, then its own keys."""
    if "defaults" in values.section(document, None, ""):
        raise ConfigError("'defaults' is Hydra's key. To start a precision file from another, write 'base: a8w8'.")
    settings = values.section(document, (*KEYS, "base", "preset"), "")
    stack = []
    if (base := settings.pop("base", None)) is not None:
        if path := _locate(base, folder, depth):
            inner = values.section(files.read_yaml(path), None, "")
            stack = _stack({"name": path.stem, **inner}, path.parent, depth + 1)
        else:
            stack = _stack(read_preset(base), folder, depth + 1)
    stack.append(Settings(values.section(settings.pop("preset", None) or {}, KEYS, "preset"), explicit=False))
    if path := _locate(settings.get("target"), folder, depth):
        settings["target"] = path
    return [*stack, Settings(settings, explicit=True)]


def _target_settings(source: object, folder: Path, depth: int) -> dict[str, Any]:
    if path := _locate(source, folder, depth):
        settings, folder = {"name": path.stem, **values.section(files.read_yaml(path), None, "target")}, path.parent
    elif isinstance(source, Mapping):
        settings = values.section(files.plain(source, "The target"), None, "target")
    else:
        targets = files.shipped("target")
        settings = files.read_yaml(targets[values.choice(source, targets, "target")])
    base = settings.pop("base", None)
    return settings if base is None else {**_target_settings(base, folder, depth + 1), **settings}


def _read_override(text: str) -> tuple[list[str], object]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    if not isinstance(text, str) or len(text) > files.MAX_BYTES:
        raise ConfigError("An override is a short text such as 'weight.bits=4'.")
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(f"The override '{text[:200]}' is not KEY=VALUE in Hydra's syntax: {problem}") from None
    if override.is_sweep_override():
        raise ConfigError(f"The override '{text}' is a sweep. Give one value; a list is written [a,b].")
    keys = [values.normalize(key) for key in override.key_or_group.removeprefix("precision.").split(".")]
    return keys, None if override.is_delete() else files.plain(override.value(), f"The override of {keys[0]}")


def _set(document: dict[str, Any], keys: list[str], value: object) -> None:
    """Set a nested key as Hydra does: mappings merge, and anything else is replaced."""
    key, *rest = keys
    current = document.get(key)
    if not rest and not isinstance(value, dict):
        document[key] = value
        return
    document[key] = inner = values.section(current, None, key) if isinstance(current, dict) else {}
    if rest:
        _set(inner, rest, value)
    else:
        for name, item in values.section(value, None, key).items():
            _set(inner, [name], item)
