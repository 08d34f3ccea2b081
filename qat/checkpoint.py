"""Reading checkpoints, and loading them into a model whole or not at all."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qat.config import QuantConfig
from qat.errors import QatError
from qat.graph import state
from qat.graph.runtime import Runtime, runtime_of, unwrapped
from qat.graph.scopes import module_path

Model = TypeVar("Model", bound=nn.Module)
Source = str | os.PathLike[str] | Mapping[str, Any]
StateDict = Mapping[str, Any]

# Where training scripts commonly put the weights.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
# What `save_hyperparameters` leaves in real checkpoints. We need none of it, so each is read as a `_Skipped`.
_SKIPPED_PREFIXES = ("omegaconf.", "pathlib.", "argparse.Namespace", "typing.Any", "collections.defaultdict")
_SKIPPED_TYPES = ("builtins.dict", "builtins.list", "builtins.int", "builtins.str", "builtins.object")


def load(model: Model, source: Source, *, quantized: bool = True, strict: bool = True) -> Model:
    """Give a model a checkpoint's weights, quantizers and ranges, and return it. It needs no config.

    If anything is wrong with the checkpoint, the model stays as it was. A float checkpoint gives a float model.

    Args:
        source: A Lightning checkpoint or a `state_dict`: in memory, or as a torch file, a safetensors file or the
            folder of a sharded checkpoint.
        quantized: False takes only the float weights, as when starting again at another precision.
        strict: Whether the names of the weights must all match, as in `load_state_dict`.
    """
    root = unwrapped(model)
    stored = _renamed(read(source)["state_dict"], root)
    _load(root, stored if quantized else _float_part(stored), partial(root.load_state_dict, strict=strict))
    return model


class QuantizedCheckpointMixin(nn.Module):
    """Makes `load_from_checkpoint` and `load_state_dict` rebuild the quantizers: `class Net(Mixin, LightningModule)`."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        load_weights = partial(super().load_state_dict, strict=strict, assign=assign)
        return _load(self, state_dict, load_weights) if _prefixes(state_dict) else load_weights(state_dict)


def stored_config(source: Source) -> QuantConfig | None:
    """The config that a checkpoint was quantized with, or None for a float checkpoint."""
    stored = read(source)["state_dict"]
    return next((state.stored_config(stored, prefix) for prefix in _prefixes(stored)), None)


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
            from qat.lightning import sharded

            if not (path / sharded.INDEX).exists():
                raise QatError(f"{path} is a folder, but no sharded checkpoint. Name a file in it.")
            return sharded.read(path, state.is_ours) if lazy else sharded.read(path)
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


def _prefixes(stored: StateDict) -> list[str]:
    """One for each prepared module: "" for the model itself, "student." for a submodule."""
    plans = [key for key in stored if state.is_ours(key) and key.endswith(state.PLAN_KEY)]
    return [key.removesuffix(state.PLAN_KEY) for key in plans]


def _float_part(stored: StateDict) -> StateDict:
    weights = OrderedDict((key, value) for key, value in stored.items() if not state.is_ours(key))
    vars(weights).update(getattr(stored, "__dict__", {}))  # the modules' versions, which load_state_dict reads
    return weights


def _renamed(stored: StateDict, model: nn.Module) -> StateDict:
    """Under the model's names, where the checkpoint's differ by the wrappers of DDP or `torch.compile`."""
    own = {module_path(key): key for key in model.state_dict()}
    wrapped = all(module_path(key).startswith("module.") for key in stored) and not hasattr(model, "module")
    paths = {key: module_path(key).removeprefix("module." if wrapped else "") for key in stored}
    names = {key: own.get(path, path) for key, path in paths.items()}
    if all(key == name for key, name in names.items()):
        return stored
    return {name: stored[key] for key, name in names.items()}


def _mismatch(model: nn.Module, stored: StateDict) -> str:
    """How the checkpoint's weights differ from the model's in name or shape; empty if they do not."""

    def shapes(tensors: StateDict) -> dict[str, tuple[int, ...] | None]:
        return {
            module_path(key): tuple(value.shape) if torch.is_tensor(value) and not nn.parameter.is_lazy(value) else None
            for key, value in tensors.items()
            if not state.is_ours(key)
        }

    own, theirs = shapes(model.state_dict()), shapes(stored)
    groups = [
        [f"it lacks {key}" for key in own if key not in theirs],
        [f"the model has no {key}" for key in theirs if key not in own],
        [
            f"its {key} has the shape {theirs[key]}, not {own[key]}"
            for key in own
            if theirs.get(key, own[key]) != own[key]
        ],
    ]
    return "; ".join(group[0] + (f" (and {len(group) - 1} more)" if group[1:] else "") for group in groups if group)


def _runtimes(model: nn.Module, stored: StateDict) -> list[Runtime]:
    """Built and checked, but not attached."""
    prefixes = _prefixes(stored)
    if not prefixes and any(map(state.is_ours, stored)):
        raise QatError(f"The checkpoint has ranges but no plan: its key {state.PLAN_KEY} has been dropped.")
    modules = {module_path(name): unwrapped(module) for name, module in model.named_modules()}
    runtimes = []
    for prefix in prefixes:
        path = module_path(prefix.removesuffix("."))
        if path not in modules:
            raise QatError(f"The checkpoint is from another model: this one has no submodule {path!r}.")
        runtimes.append(state.build(modules[path], stored, prefix))
    return runtimes


def _replace_runtimes(model: nn.Module, runtimes: list[Runtime]) -> None:
    for module in model.modules():
        if (old := runtime_of(module)) is not None:
            old.detach()
    for runtime in runtimes:
        state.install(runtime)
        runtime.follow()


def _load(model: nn.Module, stored: StateDict, load_weights: Callable[[StateDict], Any]) -> Any:
    """Make `model` what `stored` describes, with `load_weights` doing the float part. Returns what that returns."""
    weights = _float_part(stored)
    mismatch = _mismatch(model, weights)
    if not mismatch:
        runtimes = _runtimes(model, stored)
        result = load_weights(weights)
    else:
        # Loading may still succeed (strict=False, hooks that rename keys, lazy layers), but it can fail half-way.
        own = [value for value in _float_part(model.state_dict()).values() if isinstance(value, Tensor)]
        backup = [(value, value.to("cpu", copy=True)) for value in own if not nn.parameter.is_lazy(value)]
        try:
            result = load_weights(weights)
            runtimes = _runtimes(model, stored)
        except RuntimeError as error:
            for value, before in backup:
                value.copy_(before)
            if isinstance(error, QatError):
                raise
            raise QatError(
                f"The checkpoint is from another model than this {type(model).__name__}: {mismatch}."
            ) from error
    _replace_runtimes(model, runtimes)
    return result
