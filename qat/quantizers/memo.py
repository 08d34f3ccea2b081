"""What eval mode has computed from weights and ranges, kept for as long as those stay as they are."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.backends import stamps
from qat.errors import ConfigError

LIMIT = "QAT_EVAL_CACHE_MB"
_DEFAULT_MB = "1024"


class _Entry(NamedTuple):
    stamps: list[stamps.Stamp | None]
    results: tuple[Tensor, ...]
    version: int  # of the first result, which an op may write to
    size: int
    contents: stamps.Contents | None


class ReadyMade(NamedTuple):
    """All that one module computes with, behind a check that is quicker than stamps."""

    results: Sequence[Any]
    watch: stamps.Watch


def _limit() -> float:
    text = os.environ.get(LIMIT, _DEFAULT_MB)
    try:
        return float(text) * 2**20
    except ValueError:
        raise ConfigError(f"{LIMIT} is {text!r}. Give a number of megabytes, or inf.") from None


class Memo:
    def __init__(self) -> None:
        self.is_blind = False  # a CUDA graph holds a step, and its replays write where no stamp shows it
        self.ready_made: dict[Hashable, ReadyMade] = {}
        self._entries: dict[Hashable, _Entry] = {}
        self._kept: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # the entries' results, by id
        self._ranges: Any = None
        self._room = 0.0
        self._joined: tuple[list[_Entry], list[stamps.Contents]] = [], []  # entries, and all their contents

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def clear(self) -> None:
        self._entries, self._ranges, self._joined, self.ready_made = {}, None, ([], []), {}

    def begin(self, ranges: Any) -> None:
        """Start a call. `ranges` differs from the last call's if any range, or anything else of ours, has changed."""
        if ranges != self._ranges or self._contents_have_changed():
            self.clear()
            self._ranges, self._room = ranges, _limit()

    def _contents_have_changed(self) -> bool:
        entries, (known, contents) = list(self._entries.values()), self._joined
        if len(entries) != len(known) or not all(map(operator.is_, entries, known)):
            contents = stamps.Contents.joined([entry.contents for entry in entries if entry.contents is not None])
            self._joined = entries, contents
        return any(part.have_changed() for part in contents)

    def make_ready(self, key: Hashable, modules: Iterable[nn.Module], results: Sequence[Tensor | None]) -> None:
        """`results` have just been recalled, or are tensors of `modules`, which hold all that they depend on."""
        watch = stamps.Watch(modules)
        own = {id(tensor) for tensor in watch.tensors}
        if all(result is None or id(result) in own or self._kept.get(id(result)) is result for result in results):
            self.ready_made[key] = ReadyMade(results, watch)

    def recall(
        self, key: Hashable, sources: Sequence[Tensor], size: int, compute: Callable[[], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...] | None:
        """What `compute` makes of the model's tensors `sources`. None if its `size` bytes cannot be kept."""
        entry = self._entries.get(key)
        if entry is None and size > self._room:
            return None
        now = list(map(stamps.stamp, sources))
        if entry is not None and entry.stamps == now and entry.version == torch_private.version(entry.results[0]):
            return entry.results
        if None in now:
            return None
        with stamps.only_reading(sources), torch.inference_mode(False), torch.no_grad():
            results, contents = compute(), stamps.Contents.of(sources)
            if sources[0].is_cuda:  # the next call may come on another stream
                torch.cuda.current_stream(sources[0].device).synchronize()
            replaced = self._entries.get(key)
            self._entries[key] = _Entry(now, results, torch_private.version(results[0]), size, contents)
            self._kept.update((id(result), result) for result in results)
            self._room -= size - (0 if replaced is None else replaced.size)
        return results
