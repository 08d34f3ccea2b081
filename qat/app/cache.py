"""Reusing float models and finished sweep jobs, under keys that cover whatever affects them."""

import hashlib
import inspect
import json
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule

from qat.app.job import Job
from qat.app.own_code import LIBRARIES
from qat.files import atomic_path

_PACKAGES = (
    "lightning-qat",
    "torch",
    "torchvision",
    "triton",
    "lightning",
    "torchmetrics",
    "hydra-core",
    "numpy",
    "pillow",
    "scikit-learn",
    "timm",
    "transformers",
    "datasets",
    "onnx",
    "onnxruntime",
    "executorch",
    "wandb",
)
# These change what a run shows or where it writes, and never what it computes.
_COSMETIC = {"logger", "cache_dir", "from_run", "checkpoint_every_n_steps"}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def float_key(job: Job, module: LightningModule, data: LightningDataModule) -> str:
    """Covers the settings, the files that they name, the initial weights, the user's code and the libraries."""
    settings = {key: job.settings[key] for key in ("seed", "float", "model", "data", "trainer")}
    weights = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
            weights.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    classes = {base for part in (data, *module.modules()) for base in type(part).__mro__}
    names = {base.__module__ for base in classes} | {text.rpartition(".")[0] for text in _texts(settings)}
    return _digest(settings, _file_stamps(settings), weights.hexdigest(), _sources(names), versions())


def job_key(job: Job, lineage: str) -> str:
    # The precision stands resolved, so that an edit to its YAML file counts and another spelling does not.
    settings = {key: job.settings[key] for key in job.settings.keys() - _COSMETIC - {"precision", "target"}}
    return _digest(lineage, settings, job.precision.to_dict(), _file_stamps(settings["ckpt_path"]))


def cache_path(job: Job, name: str) -> Path | None:
    folder = job.settings["cache_dir"]
    return Path(folder).expanduser().absolute() / name if folder else None


def link(source: Path, target: Path) -> None:
    """Give a file a second name. Files here are replaced and never rewritten, so that is as good as a copy."""
    if target.exists() and target.samefile(source):
        return
    with atomic_path(target) as scratch:
        try:
            os.link(source.resolve(), scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _file_stamps(settings: Any) -> list[tuple[str, int, int]]:
    """Name, size and time of every file in or below a path that a setting holds."""
    files: list[str] = []
    for text in map(os.path.expanduser, _texts(settings)):
        files += [text] if os.path.isfile(text) else _visible_files(text)
    return [(file, (stat := os.stat(file)).st_size, stat.st_mtime_ns) for file in sorted(files)]


def _visible_files(top: str) -> Iterator[str]:
    seen = set()
    for parent, children, names in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        # Runs write below these, and a data folder such as "." holds them.
        skipped = {"outputs", "multirun", "__pycache__"} if os.path.samefile(parent, ".") else {"__pycache__"}
        children[:] = [] if real in seen else [name for name in children if name[0] != "." and name not in skipped]
        seen.add(real)
        paths = (os.path.join(parent, name) for name in names if name[0] != ".")
        yield from filter(os.path.isfile, paths)


def _sources(names: set[str]) -> dict[str, str]:
    """Digests of the named modules and all that they import, as far as those are not installed libraries."""
    digests: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if name in digests or not file or not os.path.isfile(file) or file.startswith(LIBRARIES):
            continue
        digests[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()
        if name.partition(".")[0] == "qat":
            continue  # the quantizers have no part in a float model
        for value in list(vars(module).values()):
            if isinstance(value, ModuleType):
                waiting.append(value.__name__)
            elif inspect.isclass(value) or inspect.isfunction(value):
                waiting.append(value.__module__)
    return digests
