"""The built-in models and data that the files in `conf/` name."""

from importlib import import_module, util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Its modules need Lightning and optional packages, so each is imported when it is first named."""
    if util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
