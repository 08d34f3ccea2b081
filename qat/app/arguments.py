"""From the command line as people type it to the one that Hydra accepts."""

import json
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from qat.config import command_line, files, values
from qat.errors import ConfigError

RECORD = "run.json"

# Their keys are arguments of a constructor, which names a wrong one better than Hydra can.
_OPEN_GROUPS = ("model", "data", "trainer", "logger")
_OPEN_SECTIONS = (*_OPEN_GROUPS, "teacher")
_GROUPS = (*_OPEN_SECTIONS, "precision", "target", "experiment")
_OVERRIDE = re.compile(r"[+~]*[\w./@]+=.*", re.DOTALL)
_PLUGIN = re.compile(r"hydra/(launcher|sweeper)=(joblib|submitit|optuna)\w*")


def rewrite(arguments: Sequence[str]) -> list[str]:
    """Flags first, since argparse takes overrides only in one unbroken run."""
    flags = [argument for argument in arguments if not _is_override(argument)]
    _refuse_other_syntax(arguments)
    overrides = command_line.rewrite(filter(_is_override, arguments))
    # With folders of the user's own, only Hydra knows the options.
    own_folders = any(re.match(r"--config-|-c[dpn]|\+*hydra\.searchpath", argument) for argument in arguments)
    for override in overrides:
        _require_plugin(override)
        if not own_folders:
            _require_option(override)
            # A key of the user's own making has a use only if another value refers to it.
            if not any(f"${{{key_of(override)}" in other for other in overrides):
                _require_key(key_of(override))
    folders = [override.partition("=")[2].strip("'\"") for override in overrides if key_of(override) == "from_run"]
    if folders:
        overrides = _replay(Path(folders[-1]).expanduser(), overrides)
    opened = tuple(f"{group}." for group in _OPEN_SECTIONS)
    return flags + [_quoted(f"++{item}" if item.startswith(opened) else item) for item in overrides]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def mentions(overrides: Iterable[str], *groups: str) -> bool:
    """Whether any override chooses one of the groups or sets a key below it."""
    return any(key_of(override).partition(".")[0] in groups for override in overrides)


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or bool(_OVERRIDE.fullmatch(argument))


def _refuse_other_syntax(arguments: Sequence[str]) -> None:
    """Habits from other command lines, to which argparse and Hydra answer with a page of usage or of grammar."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        key, _, value = argument.removeprefix("--").partition("=")
        if argument.startswith("--") and (meant := _meant(key.replace("-", "_"))):
            raise ConfigError(f"Settings take no dashes. Write {meant[0]}={value or following or 'VALUE'}.")
        if argument == "=" or (_is_override(argument) and argument.endswith(",")):
            raise ConfigError("Write KEY=VALUE, or KEY=FIRST,SECOND with -m, without spaces.")


@cache
def _keys() -> list[str]:
    """The groups, and every key that the app's own config files set."""
    keys = list(_GROUPS)
    sections = {"": "config", "data.": "data/folder", "trainer.": "trainer/default"}
    for prefix, file in sections.items():
        for key, value in files.read_yaml(files.CONF / f"{file}.yaml").items():
            if key not in ("defaults", "hydra"):
                below = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else []
                keys += [prefix + name for name in (key, *below)]
    return [*keys, "trainer.max_epochs", "trainer.max_steps"]


def _meant(key: str) -> list[str]:
    """The key itself, or those that end in it."""
    return [known for known in _keys() if f".{known}".endswith(f".{key}")]


def _require_key(key: str) -> None:
    """Hydra advises a `+` for an unknown key. With that the run would accept the key, and ignore it."""
    if re.split(r"[./@]", key)[0] in (*_GROUPS, "hydra") or key in _keys():
        return
    if key.startswith("export_options.dynamic_axes."):
        return
    nearest = _meant(key) or get_close_matches(key, _keys(), n=2)
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "--help lists them."
    raise ConfigError(f"There is no setting {key!r}. {hint}")


def _require_plugin(override: str) -> None:
    match = _PLUGIN.fullmatch("hydra/sweeper=optuna" if override == "experiment=optuna" else override)
    if match and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.hydra_{match[2]}_{match[1]}")):
        raise ConfigError(f"{override} needs Hydra's {match[2]} plugin: pip install 'lightning-qat[sweep]'")


def _require_option(override: str) -> None:
    group, _, value = override.lstrip("+").partition("=")
    if group in (*_OPEN_GROUPS, "experiment") and re.fullmatch(r"[\w,./~:-]+", value):
        known = files.shipped(group)
        if unknown := [name for name in value.split(",") if name.removesuffix(".yaml") not in known]:
            option = unknown[0]
            raise ConfigError(f"Unknown {group} {option!r}. {values.suggest(option, known)}{_other_way(group, option)}")


def _other_way(group: str, option: str) -> str:
    if group == "data" and Path(option).expanduser().is_dir():
        return f" For a folder of images: data=folder data.root={option}"
    if group in ("model", "data") and re.search(r"[.:]", option):
        return f" For a class of your own: {group}._target_=MODULE.CLASS"
    return f" For others: model=torchvision model.name={option}, or model=timm." if group == "model" else ""


def _quoted(override: str) -> str:
    """Hydra's grammar wants quotes around ordinary paths, such as `epoch=3-step=90.ckpt` or `Fotos (März)`."""
    key, _, value = override.partition("=")
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        # A broken list or sweep is a mistake, which Hydra reports.
        if not re.match(r"[\[{'\"]|(choice|range|interval|glob|tag|int|float)\(", value):
            return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def _replay(folder: Path, overrides: list[str]) -> list[str]:
    """The arguments of the run in `folder` and its newest checkpoint, under those that are given now."""
    try:
        earlier = json.loads((folder / RECORD).read_text(encoding="utf-8"))["arguments"]
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"from_run: {folder} is not the folder of a run: it has no readable {RECORD}.") from error
    checkpoint = folder / "checkpoints" / "last.ckpt"
    if any(checkpoint.with_stem(name).is_file() for name in ("last", "float", "calibrated", "qat")):
        earlier = [*(item for item in earlier if key_of(item) != "ckpt_path"), f"ckpt_path={checkpoint}"]
    replaced = {key_of(override) for override in overrides}
    # A group that is chosen anew takes none of the keys that were set for the old choice.
    kept = [item for item in earlier if not {key_of(item), key_of(item).partition(".")[0]} & replaced]
    # The run may have been one job of an experiment's sweep, and this is that job alone.
    return [*kept, *overrides, "hydra.mode=null"]
