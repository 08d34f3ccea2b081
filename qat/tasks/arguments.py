"""From the command line as people type it to the one that Hydra accepts."""

import json
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from qat.config import command_line, files, values
from qat.errors import ConfigError

RECORD = "run.json"

# Their keys are arguments of a constructor, which names a wrong one better than Hydra can.
_OPEN_GROUPS = ("model.", "data.", "trainer.", "logger.")
_OVERRIDE = re.compile(r"[+~]*[\w./@]+=.*", re.DOTALL)
_PLUGIN = re.compile(r"hydra/(launcher|sweeper)=(joblib|submitit|optuna)\w*")


def rewrite(arguments: Sequence[str]) -> list[str]:
    """Flags first, since argparse takes overrides only in one unbroken run."""
    flags = [argument for argument in arguments if not _is_override(argument)]
    overrides = command_line.rewrite(filter(_is_override, arguments))
    # With folders of the user's own, only Hydra knows the options.
    own_folders = any(re.match(r"--config-|-c[dpn]|\+*hydra\.searchpath", argument) for argument in arguments)
    for override in overrides:
        _require_plugin(override)
        if not own_folders:
            _require_option(override)
    folders = [override.partition("=")[2].strip("'\"") for override in overrides if key_of(override) == "from_run"]
    if folders:
        overrides = _replay(Path(folders[-1]).expanduser(), overrides)
    return flags + [_quoted(f"++{item}" if item.startswith(_OPEN_GROUPS) else item) for item in overrides]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def mentions(overrides: Iterable[str], *groups: str) -> bool:
    """Whether any override chooses one of the groups or sets a key below it."""
    return any(key_of(override).partition(".")[0] in groups for override in overrides)


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or bool(_OVERRIDE.fullmatch(argument))


def _require_plugin(override: str) -> None:
    match = _PLUGIN.fullmatch("hydra/sweeper=optuna" if override == "experiment=optuna" else override)
    if match and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.hydra_{match[2]}_{match[1]}")):
        raise ConfigError(f"{override} needs Hydra's {match[2]} plugin: pip install 'lightning-qat[sweep]'")


def _require_option(override: str) -> None:
    group, _, value = override.lstrip("+").partition("=")
    if group in ("model", "data", "trainer", "logger", "experiment") and re.fullmatch(r"[\w,.-]+", value):
        known = files.shipped(group)
        if unknown := [name for name in value.split(",") if name.removesuffix(".yaml") not in known]:
            option = unknown[0]
            other = f" For others: model=torchvision model.name={option}, or model=timm." * (group == "model")
            raise ConfigError(f"Unknown {group} {option!r}. {values.suggest(option, known)}{other}")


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
    if checkpoint.is_file():
        earlier = [*(item for item in earlier if key_of(item) != "ckpt_path"), f"ckpt_path={checkpoint}"]
    replaced = {key_of(override) for override in overrides}
    # A group that is chosen anew takes none of the keys that were set for the old choice.
    kept = [item for item in earlier if not {key_of(item), key_of(item).partition(".")[0]} & replaced]
    # The run may have been one job of an experiment's sweep, and this is that job alone.
    return [*kept, *overrides, "hydra.mode=null"]
