"""Reading the folders that `torch.distributed.checkpoint` writes, in one process and without running their pickles."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

INDEX = ".metadata"

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath  # where the folder was written; nothing reads it
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self.values = values

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.values[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


def read(folder: Path, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
    """The checkpoint in Lightning's usual form. Tensors that are not `wanted` have a shape, but take no memory."""
    reader = _Reader(folder)
    index = reader.read_metadata()
    flat: dict[str, Any] = {}
    skipped: dict[str, Any] = {}
    for key, entry in index.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            flat[key] = None
        elif wanted(key):
            flat[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        else:
            skipped[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
    objects: dict[str, Any] = {}
    dcp.load(flat, storage_reader=reader, planner=_Planner(objects), no_dist=True)

    nested: dict[Any, Any] = {}
    for key, value in {**flat, **objects, **skipped}.items():
        *parents, leaf = (index.planner_data or {}).get(key, (key,))
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[leaf] = value
    if "state_dict" not in nested:
        return nested if isinstance(nested.get("model"), dict) else {"state_dict": nested}

    rest = folder / "meta.pt"  # Lightning's counters and callbacks
    checkpoint = torch.load(rest, map_location="cpu", weights_only=True) if rest.exists() else {}
    checkpoint["state_dict"] = nested.pop("state_dict")
    checkpoint["optimizer_states"] = []
    while optimizer := nested.get(f"optimizer_{len(checkpoint['optimizer_states'])}"):
        groups = [group for _, group in sorted(optimizer["param_groups"].items())]
        checkpoint["optimizer_states"].append({"state": optimizer.get("state", {}), "param_groups": groups})
    return checkpoint
