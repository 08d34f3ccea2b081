"""Notices, from a sample of a model's weights, that they have turned NaN or have changed under the ranges."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.quantizers.ranges import RangeTable

_WATCHED, _VALUES = 8, 64
_FAR = 0.3  # of a weight's norm. Fine-tuning and the usual averages stay well below; other weights are at 1 or more
_RARELY = 64


class WeightWatch:
    """A NaN loss, another checkpoint, an average and an optimizer all reach weights all over the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.has_trained = False  # a training pass has run since the last step
        self._places: list[tuple[nn.Module, str]] = []
        self._settled: tuple[Tensor, list[int]] | None = None  # the sample when the ranges last moved, and its parts
        self._versions: list[int] = []
        self._calls = 0  # since then
        self._total: Tensor | None = None  # on the host, where the device writes it once it gets there
        self._was_finite = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_total": None}  # a copy of pinned memory is not pinned

    def _weights(self) -> list[Tensor]:
        found: list[Any] = [torch_private.own_parameters(module).get(name) for module, name in self._places]
        if found and all(weight is not None for weight in found):
            return [weight.to_local() if torch_private.is_sharded(weight) else weight for weight in found]
        named = [
            (module, name, weight)
            for module in self.model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if not nn.parameter.is_lazy(weight) and weight.is_floating_point() and weight.layout == torch.strided
        ]
        named = [each for each in named if each[2].requires_grad] or named
        named = [each for each in named if each[2].ndim > 1] or named
        chosen = {round(i * (len(named) - 1) / (_WATCHED - 1)) for i in range(_WATCHED if named else 0)}
        self._places, self._settled = [named[index][:2] for index in sorted(chosen)], None
        return self._weights() if self._places else []

    @torch.no_grad()
    def _sample(self, tables: list[RangeTable]) -> tuple[Tensor, list[int]]:
        """A column of each watched weight, then the first scales of each table."""
        columns = [w[(slice(_VALUES), *[-1] * (w.ndim - 1))] if w.ndim else w[None] for w in self._weights()]
        parts = [*columns, *(table.scale[:_VALUES] for table in tables)] or [torch.zeros(0)]
        parts = [part if part.device == parts[-1].device else part[:0].to(parts[-1].device) for part in parts]
        return torch.cat(parts), [len(part) for part in parts]

    def settle(self, tables: list[RangeTable]) -> None:
        """The ranges suit the weights as they are now."""
        self._settled, self._calls = self._sample(tables), 0

    def forget(self) -> None:
        """The ranges will suit the weights as the next call finds them."""
        self._settled = None

    def is_due(self, tables: list[RangeTable], training: bool) -> bool:
        """Whether to look at this call. Looking waits for the device, so a loop that steps never does."""
        self._calls += 1
        if training:
            return self._calls % _RARELY == 0 and self._calls.bit_count() == 1
        tensors = [*self._weights(), *(table.scale for table in tables)]
        before, self._versions = self._versions, [torch_private.version(tensor) for tensor in tensors]
        # A write through `.data` counts no version.
        return before != self._versions or self._calls.bit_count() == 1 or self._calls % _RARELY == 0

    @torch.no_grad()
    def distance(self, tables: list[RangeTable]) -> float | None:
        """How far the weights have moved since the ranges did, if that is far. It is told once."""
        now, sizes = self._sample(tables)
        if self._settled is None or self._settled[1] != sizes or now.is_meta or self._settled[0].is_meta:
            self._settled = now, sizes
            return None
        count = len(self._places)
        new, old = (sample.cpu().float().split(sizes) for sample in (now, self._settled[0]))
        if not all(map(torch.equal, new[count:], old[count:])):  # averaged with the weights, through the state_dict
            for table in tables:
                table.offset.data.round_()
            self._settled = now, sizes
            return None
        norms = [float(part.norm()) for part in old[:count]]
        least = max(sum(norms) / max(count, 1) / 4, 1e-12)  # for a weight that starts at zero
        moves = [float((a - b).norm()) / max(norm, least) for a, b, norm in zip(new, old, norms, strict=False)]
        if not max(moves, default=0) > _FAR:
            return None
        self._settled = now, sizes
        return max(moves)

    def has_just_seen_nan(self) -> bool:
        """Call it after `settle`. On a GPU, the answer may be a step or two late."""
        if self._settled is None or self._settled[0].is_meta:
            return False
        sample = self._settled[0]
        if self._total is None:
            self._total = torch.zeros((), device="cpu", pin_memory=sample.is_cuda)
        self._total.copy_(sample.sum(dtype=torch.float32), non_blocking=True)
        was_finite, self._was_finite = self._was_finite, math.isfinite(self._total.numpy())
        return was_finite and not self._was_finite
