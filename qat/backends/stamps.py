"""Tells whether a tensor has been written to, also through `.data` or another alias, which counts no version.

PyTorch's own memory is marked copy-on-write, which serves as a dirty bit. Other memory on the CPU, such as a NumPy
array's or a mapped file's, can be written without PyTorch's knowing, so there the values are read again each time.
On a GPU, fused optimizers and the `foreach` functions write past the mark, so there `Contents` reads them too.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends.fused import is_dense
from qat.backends.registry import selection

Stamp = tuple[Any, ...]

_generation = 0  # of the latest mark
_lock = threading.RLock()


def stamp(tensor: Tensor) -> Stamp | None:
    """Equal to an earlier stamp only if the tensor then had the same values. None if there is no telling."""
    storage: Any = tensor.untyped_storage()
    if torch_private.is_marked(tensor) and (generation := getattr(storage, "_qat_generation", None)) is not None:
        contents = generation, tensor.storage_offset()
    elif storage.resizable() and _mark_anew(tensor, storage):
        contents = storage._qat_generation, tensor.storage_offset()
    elif tensor.is_cpu and is_dense(tensor):
        from qat.backends.cpu.loops import checksum

        contents = None, checksum(tensor.data_ptr(), tensor.nbytes)
    else:
        return None
    return contents, tensor.shape, tensor.stride(), tensor.dtype, torch_private.version(tensor)


def _mark_anew(tensor: Tensor, storage: Any) -> bool:
    global _generation
    with _lock:
        storage._qat_generation = _generation = _generation + 1
        return torch_private.mark(tensor)


@contextmanager
def only_reading(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep these tensors' stamps. A kernel asks for a pointer to write through even to what it only reads."""
    with _lock:
        marked = list(filter(torch_private.is_marked, tensors))
        yield
        for tensor in marked:
            torch_private.mark(tensor)


class Watch:
    """Tells at a glance that the tensors of some modules, which have just been stamped, are as they were."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = [
            own(module) for module in modules for own in (torch_private.own_parameters, torch_private.own_buffers)
        ]
        self.generation = _generation
        self.places = [(table, name, tensor) for table in tables for name, tensor in table.items()]
        self.tensors = [tensor for _, _, tensor in self.places if tensor is not None]
        stamped = [tensor for tensor in self.tensors if hasattr(tensor.untyped_storage(), "_qat_generation")]
        self.marked = [(tensor, tensor.detach()) for tensor in stamped]
        self.is_useful = all(tensor.untyped_storage().resizable() for tensor in self.tensors)

    def sees_no_change(self) -> bool:
        """False also after any tensor in the process has been marked anew, which may have been one of these."""
        if self.generation != _generation or not self.is_useful:
            return False
        for table, name, tensor in self.places:
            if table.get(name) is not tensor:
                return False
        for tensor, alias in self.marked:  # noqa: SIM110 (a generator is slower)
            if not (torch_private.is_marked(tensor) and tensor.is_set_to(alias)):
                return False
        return True


class Contents(NamedTuple):
    """Checksums of tensors on one device."""

    tensors: list[Tensor]  # aliases, which keep the memory
    addresses: list[int]
    table: Tensor
    sums: Tensor

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Contents | None":
        """None where stamps are enough."""
        tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
        if not tensors or not (tensors[0].is_cuda or selection.name == "triton"):
            return None
        from qat.backends.triton.checksums import checksums, pieces

        addresses, rows = list(map(torch_private.storage_address, tensors)), []
        for tensor, address in zip(tensors, addresses, strict=True):
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            rows += pieces(address + int(tensor.storage_offset()) * tensor.itemsize, span * tensor.itemsize)
        table = torch.tensor(rows, device=tensors[0].device)
        return Contents(tensors, addresses, table, checksums(table))

    @staticmethod
    def joined(parts: "Sequence[Contents]") -> "list[Contents]":
        """One for each device."""
        found = []
        for device in {part.table.device for part in parts}:
            tensors, addresses, tables, sums = zip(
                *(part for part in parts if part.table.device == device), strict=True
            )
            found.append(Contents([*chain(*tensors)], [*chain(*addresses)], torch.cat(tables), torch.cat(sums)))
        return found

    def have_changed(self) -> bool:
        """One launch, for which it waits."""
        from qat.backends.triton.checksums import checksums

        has_moved = list(map(torch_private.storage_address, self.tensors)) != self.addresses  # a resized storage
        return has_moved or not torch.equal(checksums(self.table), self.sums)
