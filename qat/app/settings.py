"""Refusing settings that cannot work, before any time is spent on them."""

from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, FiniteFloat

from qat.errors import ConfigError
from qat.tasks.checks import require

_Count = Annotated[int, Field(ge=0, lt=2**32)]
_Positive = Annotated[int, Field(ge=1, lt=2**32)]
# A type, that type in words, and the keys that have it.
_TYPES = (
    (_Count, "a whole number from 0 to 2^32 - 1", ("seed", "float.epochs", "qat.epochs")),
    (_Count | None, "a whole number from 0 to 2^32 - 1", ("float.steps", "qat.steps")),
    (_Positive, "a whole number from 1 to 2^32 - 1", ("report_batches",)),
    (_Positive | None, "a whole number from 1 to 2^32 - 1", ("checkpoint_every_n_steps",)),
    (Annotated[FiniteFloat, Field(gt=0)] | None, "a number above 0", ("float.lr", "qat.lr")),
    (Literal[True, False, 1, 0], "true or false", ("export_options.verify", "distill_only")),
    (Literal[True, False, 1, 0, "auto"], "true or false, or auto", ("capture",)),
    (Annotated[FiniteFloat, Field(ge=0)] | None, "a number of 0 or more", ("search.max_loss",)),
    (Literal["max", "min"] | None, "max or min", ("metric.mode",)),
    (str | None, "a name or null", ("float.checkpoint", "metric.name", "export", "ckpt_path", "cache_dir")),
    (str | None, "a file or null", ("teacher.checkpoint",)),
)
_RESERVED = {"logger": "logger=", "enable_checkpointing": "checkpoint_every_n_steps="}


def read_settings(cfg: DictConfig) -> dict[str, Any]:
    """Hydra's config as checked, plain data."""
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise ConfigError(f"Give a value for {' and '.join(missing)}, as in {missing[0]}=...")
        settings: Any = OmegaConf.to_container(cfg, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    for section in (
        "model",
        "data",
        "trainer",
        "logger",
        "float",
        "qat",
        "metric",
        "export_options",
        "teacher",
        "search",
    ):
        if not isinstance(settings.get(section), dict):
            raise ConfigError(f"{section} is a section: set a key in it, as in {section}.KEY=VALUE. See --help.")
    for kind, wanted, keys in _TYPES:
        for key in keys:
            require(key, OmegaConf.select(cfg, key), kind, wanted)
    for key, instead in _RESERVED.items():
        if key in settings["trainer"]:
            raise ConfigError(f"trainer.{key} is set by the run itself. Use {instead} instead.")
    return settings
