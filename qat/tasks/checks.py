"""Refusing settings that cannot work, before any time is spent on them."""

import math
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qat.errors import ConfigError

# key: (whole numbers only, least value, whether null is allowed)
_NUMBERS = {
    "seed": (True, 0, False),
    "float.epochs": (True, 0, False),
    "float.steps": (True, 0, True),
    "float.lr": (False, 0, True),
    "qat.epochs": (True, 0, False),
    "qat.steps": (True, 0, True),
    "qat.lr": (False, 0, True),
    "report_batches": (True, 1, False),
    "checkpoint_every_n_steps": (True, 1, True),
}
_CHOICES = {"capture": (True, False), "export_options.verify": (True, False), "metric.mode": (None, "max", "min")}
_TEXTS = ("float.checkpoint", "metric.name", "export", "ckpt_path", "cache_dir")
_RESERVED = {"logger": "logger=", "enable_checkpointing": "checkpoint_every_n_steps="}


def require_whole(key: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(f"{key} must be a whole number of at least {least}, not {value!r}.")


def read_settings(cfg: DictConfig) -> dict[str, Any]:
    """Hydra's config as checked, plain data."""
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise ConfigError(f"Give a value for {' and '.join(missing)}, as in {missing[0]}=...")
        settings: Any = OmegaConf.to_container(cfg, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    for section in ("model", "data", "trainer", "logger", "float", "qat", "metric", "export_options"):
        if not isinstance(settings.get(section), dict):
            raise ConfigError(f"{section} is a section: set a key in it, as in {section}.KEY=VALUE. See --help.")
    for key, (whole, least, optional) in _NUMBERS.items():
        value = OmegaConf.select(cfg, key)
        if value is None and optional:
            continue
        if whole and not (type(value) is int and least <= value < 2**32):
            raise ConfigError(f"{key} must be a whole number from {least} to 2^32 - 1, not {value!r}.")
        if not whole and not (type(value) in (int, float) and least < value < math.inf):
            raise ConfigError(f"{key} must be a number above {least}, not {value!r}.")
    for key, choices in _CHOICES.items():
        if (value := OmegaConf.select(cfg, key)) not in choices:
            listed = " or ".join(str(choice).lower() for choice in choices if choice is not None)
            raise ConfigError(f"{key} must be {listed}, not {value!r}.")
    for key in _TEXTS:
        if not isinstance(value := OmegaConf.select(cfg, key), str | None):
            raise ConfigError(f"{key} must be a name or null, not {value!r}.")
    for key, instead in _RESERVED.items():
        if key in settings["trainer"]:
            raise ConfigError(f"trainer.{key} is set by the run itself. Use {instead} instead.")
    return settings
