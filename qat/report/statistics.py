"""What one quantizer does to the values that reach it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qat.backends.grid import split_blocks
from qat.quantizers.ranges import Parameters, Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.report.contents import INNER_BINS, MARGIN_BINS, Histogram
from qat.sqnr import sqnr_db

_BINS = INNER_BINS + 2 * MARGIN_BINS
_CHUNK = 2**22  # values; a language model's logits are too large to copy several times


class Statistics:
    """Sums over the finite values of all batches."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer
        self.count = self.nonfinite = self.clipped = 0
        self.zeroed = 0  # values that only their rounding makes zero
        self.signal = self.noise = self.clipping_noise = 0.0
        self.least, self.greatest = math.inf, -math.inf
        self.lost_channels = 0  # of a weight: those that only their rounding makes all zero
        self.bins = torch.zeros(_BINS, dtype=torch.int64)
        self.used = torch.zeros(quantizer.format.levels, dtype=torch.bool)

    def add(self, x: Tensor, parameters: Parameters, block: tuple[int, ...] | None) -> None:
        x = x.float()
        quantized = self.quantizer.format.quantize_dequantize(x, *parameters, block)
        if isinstance(self.quantizer, WeightQuantizer):
            before, after = ((values != 0).sum_to_size(self.quantizer.channels) for values in (x, quantized))
            self.lost_channels = int(((before > 0) & (after == 0)).sum())
        x, scale, offset = split_blocks(x, *self.quantizer.format.of_elements(x, *parameters, block))
        quantized = quantized.reshape(x.shape)
        if scale.ndim:
            self._add(x, quantized, scale, offset)
        else:
            for parts in zip(x.flatten().split(_CHUNK), quantized.flatten().split(_CHUNK), strict=True):
                self._add(parts[0], parts[1], scale, offset)

    def _add(self, x: Tensor, quantized: Tensor, scale: Tensor, offset: Tensor) -> None:
        numbers = self.quantizer.format
        finite = x.isfinite()
        if not finite.all():
            self.nonfinite += int((~finite).sum())
            x, quantized, scale, offset = (part.expand_as(finite)[finite] for part in (x, quantized, scale, offset))
        if not x.numel():
            return
        steps = x / scale - numbers.shift
        element = numbers.round(steps) - offset
        inside = element.clamp(numbers.lowest, numbers.highest)
        clipped, is_zero, error = inside != element, x == 0, (quantized - x).square()

        self.count += x.numel()
        self.clipped += int(clipped.count_nonzero())
        self.zeroed += int(((quantized == 0) & ~is_zero).count_nonzero())
        self.signal += float(x.square().sum())
        self.noise += float(error.sum())
        self.clipping_noise += float((error * clipped).sum())
        self.least, self.greatest = min(self.least, float(x.min())), max(self.greatest, float(x.max()))
        self.used |= numbers.index(inside).flatten().bincount(minlength=numbers.levels).bool().cpu()
        # Exact zeros, as after a ReLU, lose nothing and would dwarf the rest. They go to a bin that is dropped.
        place = (steps - (offset + numbers.lowest) + 0.5) * (INNER_BINS / (numbers.span + 1)) + MARGIN_BINS
        place.clamp_(0, _BINS - 1)
        self.bins += place.int().masked_fill_(is_zero, _BINS).flatten().bincount(minlength=_BINS)[:_BINS].cpu()

    @property
    def sqnr(self) -> float:
        return sqnr_db(self.signal, self.noise)

    @property
    def zeroed_share(self) -> float:
        return self.zeroed / max(int(self.bins.sum()), 1)

    def span(self, share: float) -> float:
        """How much of the range the central `share` of the non-zero values takes, rounded up to whole bins."""
        running = self.bins.cumsum(0)
        total = int(running[-1])
        if total == 0:
            return 1.0
        tail = total * (1 - share) / 2
        return (int((running < total - tail).sum()) - int((running <= tail).sum()) + 1) / INNER_BINS

    def histogram(self) -> Histogram:
        return Histogram(self.bins.tolist(), self.least, self.greatest)
