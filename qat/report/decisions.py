"""Makes later passes of a model decide as its first did, so that their outputs can be compared place by place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import tensors_in


class Decisions(TorchFunctionMode):
    """A decision is an index or a flag that comes from float values, as from `topk`, `argmax`, `>` or `nms`.

    The least noise reorders a detector's boxes or changes a generated word, and all that follows with it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Any, list[Tensor]]] = []
        self._replay: Iterator[tuple[Any, list[Tensor]]] | None = None
        self._paused = False

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._replay = iter(self._made)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For ops that only some passes run, such as those that quantize."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        parts = list(result) if isinstance(result, tuple) else [result]
        if self._paused or not all(type(part) is Tensor for part in parts) or not any(map(_is_discrete, parts)):
            return result
        if all(map(_is_discrete, tensors_in([args, kwargs], 3))):
            return result
        if self._replay is None:
            self._made.append((func, [part.clone() for part in parts]))
            return result
        made_by, made = next(self._replay, (None, []))
        if made_by != func:  # Python has taken another branch.
            self._replay = iter(())
            return result
        parts = [old.clone() if _is_discrete(old) else new for old, new in zip(made, parts, strict=True)]
        return type(result)(parts) if isinstance(result, tuple) else parts[0]


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
