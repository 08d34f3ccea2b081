"""From a file of any usual kind to plain data."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qat.checkpoint import pretrained, state
from qat.errors import QatError

Source = str | os.PathLike[str] | Mapping[str, Any]

# Where training scripts commonly put the weights.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
# What `save_hyperparameters` leaves in real checkpoints. We need none of it, so each is read as a `_Skipped`.
_SKIPPED_PREFIXES = ("omegaconf.", "pathlib.", "argparse.Namespace", "typing.Any", "collections.defaultdict")
_SKIPPED_TYPES = ("builtins.dict", "builtins.list", "builtins.int", "builtins.str", "builtins.object")


def read(source: Source, *, lazy: bool = False) -> dict[str, Any]:
    """A checkpoint as a dict that has the key "state_dict". Nothing in a file is imported or executed.

    With `lazy`, the weights may have no more than a shape.
    """
    if not isinstance(source, str | os.PathLike | Mapping):
        raise QatError(f"A checkpoint is a path or a state_dict, not {type(source).__name__}.")
    content = source if isinstance(source, Mapping) else _read_path(Path(source).expanduser(), lazy)
    if isinstance(content, Mapping):
        key = next((key for key in _WEIGHT_KEYS if isinstance(content.get(key), Mapping)), None)
        weights = content if key is None else content[key]
        if all(isinstance(name, str) for name in weights) and any(map(torch.is_tensor, weights.values())):
            return {**(content if key else {}), "state_dict": weights}
    where = "The mapping" if content is source else str(source)
    raise QatError(f"{where} holds no weights: neither a state_dict, nor one under any of {_WEIGHT_KEYS}.")


class _Skipped:
    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _read_path(path: Path, lazy: bool) -> Any:
    if not path.exists():
        raise QatError(f"The checkpoint {path} does not exist.")
    try:
        if path.is_dir():
            return _read_folder(path, lazy)
        if path.name.endswith(".index.json"):
            shards = (read(shard, lazy=lazy)["state_dict"] for shard in pretrained.shards_of(path))
            return {key: tensor for shard in shards for key, tensor in shard.items()}
        with path.open("rb") as file:
            head = file.read(32)
        if head[8:9] == b"{":  # safetensors: the length of a JSON header, then the header
            from safetensors.torch import load_file

            return load_file(path)
        if head.startswith(b"version https://git-lfs"):
            raise QatError(f"{path} is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull`.")
        return _read_torch_file(path, lazy)
    except QatError:
        raise
    except PermissionError as error:
        raise QatError(f"{path} cannot be read: {error}") from error
    except BaseException as error:  # torch.distributed.checkpoint's errors are no Exceptions
        if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
            raise
        reason = "its contents are not plain data" if "eights only" in str(error) else str(error).split("\n")[0][:200]
        raise QatError(
            f"{path} is truncated or damaged, or is no checkpoint ({reason or type(error).__name__}). "
            "Use an earlier checkpoint, or copy this one again."
        ) from error


def _read_folder(folder: Path, lazy: bool) -> Any:
    from qat.checkpoint import sharded

    if (folder / sharded.INDEX).exists():
        return sharded.read(folder, state.is_ours) if lazy else sharded.read(folder)
    if (weights := pretrained.weights_in(folder)) is None:
        runs = sorted(folder.glob("checkpoint-*"), key=lambda run: (len(run.name), run.name))
        advice = f"Name one of its checkpoints, such as {runs[-1]}." if runs else "Name a file in it."
        raise QatError(
            f"{folder} is a folder, but no sharded checkpoint, and save_pretrained did not write it. {advice}"
        )
    stored = read(weights, lazy=lazy)["state_dict"]
    if not (folder / pretrained.QUANTIZERS).exists():
        return stored
    own = {key: value for key, value in stored.items() if not state.is_ours(key)}
    return {**own, **read(folder / pretrained.QUANTIZERS)["state_dict"]}


def _read_torch_file(path: Path, lazy: bool) -> Any:
    is_archive = zipfile.is_zipfile(path)
    plain_load = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=lazy and is_archive)
    try:
        return plain_load()
    except pickle.UnpicklingError:
        if not is_archive:
            raise
    names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if refused := [name for name in names if not (name.startswith(_SKIPPED_PREFIXES) or name in _SKIPPED_TYPES)]:
        raise QatError(
            f"{path} holds pickled objects ({', '.join(refused[:5])}), and loading those could run code. If you trust "
            "the file, read it with torch.load(path, weights_only=False) and pass its state_dict."
        )
    with torch.serialization.safe_globals([(type("Skipped", (_Skipped,), {}), name) for name in names]):
        return plain_load()
