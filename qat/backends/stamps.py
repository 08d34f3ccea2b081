"""Tells whether a tensor has been written to, also through `.data` or another alias, which counts no version.

PyTorch's own memory is marked copy-on-write, which serves as a dirty bit. Other memory on the CPU, such as a NumPy
array's or a mapped file's, can be written without PyTorch's knowing, so there the values are read again each time.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import Tensor

from qat import torch_private
from qat.backends.fused import is_dense

Stamp = tuple[Any, ...]

_generations = count()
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
    with _lock:
        storage._qat_generation = next(_generations)
        return torch_private.mark(tensor)


@contextmanager
def only_reading(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep these tensors' stamps. A kernel asks for a pointer to write through even to what it only reads."""
    with _lock:
        marked = list(filter(torch_private.is_marked, tensors))
        yield
        for tensor in marked:
            torch_private.mark(tensor)
