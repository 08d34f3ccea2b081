"""Notices, from a sample of a model's weights, that they have turned NaN or have changed under the ranges."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.quantizers.ranges import RangeTable

_WATCHED, _VALUES = 8, 64
_FAR = 0.3  # of a weight's norm; unrelated weights lie at 1 or more
_RARELY = 64


class _Sample(NamedTuple):
    values: Tensor  # a column of each watched weight
    sizes: list[int]
    shapes: list[torch.Size]  # of the weights, which sharding changes


def _column(weight: Tensor) -> Tensor:
    index: tuple[slice | int, ...] = (slice(_VALUES), *[-1] * (weight.ndim - 1))
    return weight[index] if weight.ndim else weight[None]


class WeightWatch:
    """A NaN loss, another checkpoint, an average and an optimizer all reach weights all over the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._places: list[tuple[nn.Module, str]] = []
        self._total: Tensor | None = None  # on the host, where the device writes it once it gets there
        self._was_finite = True
        self.forget()

    def forget(self) -> None:
        """The ranges suit the weights as the next look finds them."""
        self._settled: _Sample | None = None
        self._scales: Tensor | None = None  # as of the last look, unless a step has moved them since
        self._versions: list[int] = []
        self._trained_on: _Sample | None = None  # by a later training pass, with no step since the first
        self._calls = 0
        self._moved = 0.0  # at the last look
        self._has_trained = self._trains_in_eval = self._has_told = False
        self._was_loaded = False  # look at the next call, whatever its mode
        self.expects_weights = False

    def expect_weights(self) -> None:
        """The ranges have come in one file of several. Until the next call, the others bring the weights they suit."""
        self.forget()
        self.expects_weights = True

    def settle(self, tables: list[RangeTable]) -> None:
        """The ranges suit the weights as they are now."""
        self.forget()
        self.distance(tables)

    def after_loading(self) -> None:
        """Weights that came with their ranges suit them. Others are looked at when the model next runs."""
        self._was_loaded = self._settled is not None
        self._settled = self._settled or self._sample()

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
    def _sample(self) -> _Sample:
        weights = [weight for weight in self._weights() if weight.numel() and not weight.is_meta]
        parts = [_column(w) for w in weights]
        parts = [part for part in parts if part.device == parts[-1].device] or [torch.zeros(0, device="cpu")]
        return _Sample(torch.cat(parts), [len(part) for part in parts], [weight.shape for weight in weights])

    def after_step(self, ranges_follow: bool) -> bool:
        """Whether the weights have just turned NaN. This never waits, so on a GPU it may be a step or two late.

        Args:
            ranges_follow: They are as they should be, even if no training pass was seen to run.
        """
        sample = self._sample()
        if ranges_follow or self._has_trained:
            self.forget()
            self._settled = sample
        else:
            self._scales, self._trains_in_eval = None, True
        if self._total is None:
            self._total = torch.zeros((), device="cpu", pin_memory=sample.values.is_cuda)
        self._total.copy_(sample.values.sum(dtype=torch.float32), non_blocking=True)
        was_finite, self._was_finite = self._was_finite, math.isfinite(self._total.numpy())
        return was_finite and not self._was_finite

    def is_due(self, tables: list[RangeTable], training: bool) -> bool:
        """Whether to look at this call. Looking waits for the device, so a loop that steps never does."""
        self._calls, self.expects_weights = self._calls + 1, False
        if training and self._has_trained and self._calls.bit_count() == 1:
            self._trained_on = self._sample()  # not their versions, which fused optimizers leave as they are
        self._has_trained |= training
        if training:
            return self._was_loaded or (self._calls >= _RARELY and self._calls.bit_count() == 1)
        tensors = [*self._weights(), *(table.scale for table in tables)]
        before, self._versions = self._versions, [torch_private.version(tensor) for tensor in tensors]
        # A write through `.data` counts no version.
        return before != self._versions or self._calls.bit_count() == 1 or self._calls % _RARELY == 0

    @torch.no_grad()
    def distance(self, tables: list[RangeTable]) -> float | None:
        """How far the weights have moved since the ranges did, if they are far or train on. It is told once."""
        self._was_loaded = False
        now = self._sample()
        then, before = self._settled, self._scales
        firsts = [table.scale[:_VALUES].cpu() for table in tables if not table.scale.is_meta]
        self._scales = torch.cat([torch.zeros(0, device="cpu"), *firsts])
        # Scales that move outside a step are being averaged along with the weights, through the state_dict.
        if then is None or then[1:] != now[1:] or not (before is None or torch.equal(before, self._scales)):
            self._settled, self._moved = now, 0.0
            return None
        new, old = (sample.values.cpu().float().split(now.sizes) for sample in (now, then))
        norms = [float(part.norm()) for part in old]
        least = max(sum(norms) / len(norms) / 4, 1e-12)  # for a weight that starts at zero
        moved = max(float((a - b).norm()) / max(norm, least) for a, b, norm in zip(new, old, norms, strict=True))
        trains_on = (self._has_trained or self._trains_in_eval) and moved > self._moved > 0
        if (seen := self._trained_on) is not None and seen[1:] == then[1:]:
            trains_on |= moved > 0 and not torch.equal(seen.values.cpu().float(), then.values.cpu().float())
        self._moved = moved
        if self._has_told or not (moved > _FAR or trains_on):
            return None
        self._has_told = True
        return moved
