"""Finding the user's own classes, and pointing at the line of theirs that failed."""

import importlib
import inspect
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qat.config.values import suggest
from qat.errors import ConfigError

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def check_target(target: Any, key: str) -> None:
    """Explain the usual slips in a `_target_`. Any other fault is left for the import itself to raise."""
    form = f"Write MODULE.CLASS, as in {key}=mine.Task for the class Task in mine.py."
    if not isinstance(target, str) or not re.fullmatch(r"\w+(\.\w+)+", target) or target.endswith(".py"):
        raise ConfigError(f"{key}: {target!r} is not the path of a class. {form}")
    top, name, *deeper = target.split(".")
    try:
        module = importlib.import_module(top)
    except ModuleNotFoundError as error:
        if error.name != top:
            raise
        raise ConfigError(f"{key}: there is no {top}.py in {Path.cwd()}, and no such package is installed.") from None
    own, found = Path(f"{top}.py"), getattr(module, "__file__", None)
    if own.is_file() and not (found and own.samefile(found)):
        raise ConfigError(f"{key}: Python has another module named {top}, which hides your {own}. Rename the file.")
    if not (deeper or hasattr(module, name)):
        defined = [item for item, value in inspect.getmembers(module, callable) if inspect.getmodule(value) is module]
        raise ConfigError(f"{key}: {top} has no {name!r}. {suggest(name, defined) if defined else form}")


def check_arguments(node: dict[str, Any], group: str, parameters: Mapping[str, inspect.Parameter]) -> None:
    """Name a surplus or missing constructor argument as the setting that it is on the command line."""
    if "_args_" in node or "_partial_" in node:
        return
    name = node["_target_"].rpartition(".")[2]
    named = {key: item for key, item in parameters.items() if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
    surplus = [key for key in node if key not in named and not (key.startswith("_") and key.endswith("_"))]
    if surplus and not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        others = suggest(surplus[0], named) if named else "It takes none."
        raise ConfigError(
            f"{group}.{surplus[0]}: {name} has no such argument. {others} {group}= chooses another class."
        )
    if missing := [
        f"{group}.{key}=..." for key, item in named.items() if item.default is item.empty and key not in node
    ]:
        raise ConfigError(f"{name} needs {' and '.join(missing)}")


def refuse_other_lightning(instance: object) -> None:
    """`pytorch_lightning` has the same classes as `lightning`, and neither package accepts the other's."""
    if any(base.__module__.startswith("pytorch_lightning.") for base in type(instance).__mro__):
        raise ConfigError(
            f"{type(instance).__name__} is built on pytorch_lightning, and qat on lightning. "
            "Replace `pytorch_lightning` by `lightning.pytorch` in your imports; nothing else changes."
        )


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own code that `error` passed through, or nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [index for index, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)]
    called = frames[ours[0] :] if ours else frames
    own = [frame for frame in called if frame.line and not frame.filename.startswith((*LIBRARIES, _PACKAGE))]
    return f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
