"""An exported file as a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat.errors import QatError

Shape = Sequence[int | range | None]  # None where any size will do


class Runner:
    """A file in its real runtime: tensors by position in, a list of tensors out."""

    finds_lengths = False  # whether the values decide how long some output is, as with a detector's boxes

    def __init__(self, name: str, run: Callable[[list[Tensor]], Sequence[Tensor]], shapes: Sequence[Shape]) -> None:
        self.name = name
        self.shapes = shapes
        self._run = run

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        tensors = [tensor.detach().cpu().contiguous() for tensor in inputs]
        tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
        given = [tuple(tensor.shape) for tensor in tensors]
        if self._fits(given):
            return list(self._run(tensors))
        batch = self.shapes[0][0] if self.shapes and self.shapes[0] else None
        count = given[0][0] if given and given[0] else 0
        if not (isinstance(batch, int) and batch and count and self._fits([(batch, *shape[1:]) for shape in given])):
            expected = [tuple(map(_shown, shape)) for shape in self.shapes]
            raise QatError(
                f"The file takes inputs of the shapes {expected}, not {given}. See dynamic_axes of qat.export."
            )
        # The file has a fixed batch size: run in pieces, and fill up the last one.
        rows = torch.arange(count + -count % batch).clamp(max=count - 1).split(batch)
        pieces = [self._run([tensor[index] for tensor in tensors]) for index in rows]
        if any(output.shape[:1] != (batch,) for output in pieces[0]):
            raise QatError(
                f"The file takes batches of {batch}, not {count}, and not all its outputs have a batch axis."
            )
        return [torch.cat(parts)[:count] for parts in zip(*pieces, strict=True)]

    def _fits(self, given: Sequence[Sequence[int]]) -> bool:
        return len(given) == len(self.shapes) and all(
            len(shape) == len(sizes) and all(map(_allows, shape, sizes))
            for shape, sizes in zip(self.shapes, given, strict=True)
        )


def _allows(wanted: int | range | None, size: int) -> bool:
    return size in wanted if isinstance(wanted, range) else wanted in (None, size)


def _shown(size: int | range | None) -> int | str:
    return "any" if size is None else f"up to {size[-1]}" if isinstance(size, range) else size
