"""Observers that keep a histogram per range.

The bins are fixed and log-spaced: a value's bin is the leading bits of its float32 form. So memory is constant, no
outlier widens a bin, and histograms merge over steps and ranks by a sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from qat.backends import fused
from qat.backends.formats import Integers, NumberFormat
from qat.backends.grid import to_dtype
from qat.config.schema import Spec
from qat.errors import ConfigError
from qat.observers.base import Observer
from qat.observers.mapping import block_rows
from qat.observers.search import least_error_range

BINS = 2048  # in order of value; for each sign, 16 to an octave from 2^-32 to 2^32
_SIDE = BINS // 2
_DROPPED_BITS = 19
_FIRST_KEY = (127 - 32) << 4

_BULK = 0.999  # of the non-zero values
_SYMMETRIC_ROUNDS = ((36, 0.25), (17, 0.03))
_AFFINE_ROUNDS = ((14, 0.6), (9, 0.15), (9, 0.04))


def _bin_of(x: Tensor) -> Tensor:
    bits = x.float().view(torch.int32)
    magnitude = (((bits & 0x7FFFFFFF) >> _DROPPED_BITS) - _FIRST_KEY).clamp_(0, _SIDE - 1)
    return (magnitude ^ (bits >> 31)).add_(_SIDE).long()  # the xor turns m into -1 - m where the sign is set


def _bin_edges(device: torch.device) -> Tensor:
    """The BINS + 1 edges. The bins beside zero reach it, and the outermost have no end."""
    inner = ((torch.arange(1, _SIDE, dtype=torch.int32, device=device) + _FIRST_KEY) << _DROPPED_BITS).view(
        torch.float32
    )
    positive = torch.cat([inner, inner.new_full((1,), math.inf)])
    return torch.cat([-positive.flip(0), inner.new_zeros(1), positive]).double()


def _moments(count: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The sums of 1, x and x² over `count` values spread evenly on [left, right], along a new first axis."""
    return torch.stack([count, count * (left + right) / 2, count * (left * left + left * right + right * right) / 3])


class _Distribution:
    """n histograms, read as densities that are even within a bin, between the known extremes `lo` and `hi`."""

    def __init__(self, counts: Tensor, lo: Tensor, hi: Tensor) -> None:
        self.counts = counts
        self.edges = _bin_edges(counts.device).clamp(lo[:, None], hi[:, None])
        moments = _moments(counts, self.edges[:, :-1], self.edges[:, 1:])
        self.before = torch.nn.functional.pad(moments.cumsum(-1), (1, 0))
        self.total = self.before[..., -1:]

    def below(self, limit: Tensor) -> Tensor:
        """The moments of the values below each of [n, k] limits."""
        index = _bin_of(limit)
        left, right = self.edges.gather(1, index), self.edges.gather(1, index + 1)
        share = ((limit - left) / (right - left)).nan_to_num(0.0).clamp(0, 1)
        inside = _moments(self.counts.gather(1, index) * share, left, left.lerp(right, share))
        return self.before.gather(2, index.expand(3, -1, -1)) + inside


def _integer_error(values: _Distribution, format: NumberFormat, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The squared error of each of [n, candidates] evenly spaced grids.

    It is exact for the levels where values pile up: both ends, which take all that is clipped, and the one at zero.
    Elsewhere rounding costs scale² / 12 a value.
    """

    def about(moments: Tensor, level: Tensor) -> Tensor:
        return moments[2] - 2 * level * moments[1] + level * level * moments[0]

    scale, origin = scale.double(), zero_point.double() - format.shift
    code = format.nearest(origin)
    first, central, last = ((q - origin) * scale for q in (format.lowest, code, format.highest))
    half = scale / 2
    limits = torch.cat([first + half, central - half, central + half, last - half], 1)
    low, before_central, through_central, before_high = values.below(limits).chunk(4, 2)
    middle = (through_central - before_central) * ((code > format.lowest) & (code < format.highest))
    elsewhere = before_high[0] - low[0] - middle[0]
    ends = about(low, first) + about(values.total - before_high, last)
    return ends + about(middle, central) + elsewhere * scale * scale / 12


def _error_at_centres(values: _Distribution, format: NumberFormat, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The same for any other format, with all values of a bin at its centre."""
    centres = ((values.edges[:, :-1] + values.edges[:, 1:]) / 2)[:, None]
    rounded = format.quantize_dequantize(
        centres.expand(-1, scale.shape[1], -1), scale[..., None], -zero_point[..., None]
    )
    return ((rounded - centres).square() * values.counts[:, None]).sum(2)


def _quantile(counts: Tensor, edges: Tensor, share: float) -> Tensor:
    """The value below which `share` of each histogram lies."""
    running = counts.cumsum(1)
    wanted = running[:, -1:] * share
    index = torch.searchsorted(running, wanted).clamp(max=counts.shape[1] - 1)
    beyond = ((running.gather(1, index) - wanted) / counts.gather(1, index)).nan_to_num(0.0)
    return edges.gather(1, index + 1).lerp(edges.gather(1, index), beyond)[:, 0]


def _magnitudes(counts: Tensor) -> Tensor:
    return counts[:, _SIDE:] + counts[:, :_SIDE].flip(1)


class HistogramObserver(Observer):
    """The range with the least squared error over all values seen, at 8 kB of state per range.

    Squared error alone would spend the whole grid on a single absurd value. So values are left out that lie more than
    max(64, levels / 4) times beyond the magnitude that 99.9% of the non-zero values stay under.
    """

    counts: Tensor
    pending_counts: Tensor
    seen_min: Tensor
    seen_max: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", "sum", (BINS,))
        self.add_state("seen_min", "min")
        self.add_state("seen_max", "max")
        self.add_state("pending_counts", "sum", (BINS,), pending=True)

    def accumulate(self, x: Tensor, block_size: Sequence[int] | None = None, start: int = 0) -> None:
        extrema = self.pending_min, self.pending_max, self.nonfinite
        if x.numel() == 0 or (block_size is None and fused.observe(x, *extrema, start, self.pending_counts)):
            return
        super().accumulate(x, block_size, start)
        rows = block_rows(x.detach(), block_size).float()
        # Counted in integers: a float32 stops growing by ones at 2^24.
        counts = torch.zeros(len(rows), BINS, dtype=torch.int64, device=x.device)
        counts.scatter_add_(1, _bin_of(rows), rows.isfinite().long())
        self.pending_counts[start : start + len(rows)].add_(counts)

    def fold(self) -> None:
        self.counts.add_(self.pending_counts)
        self.seen_min.clamp_(max=self.pending_min)
        self.seen_max.clamp_(min=self.pending_max)
        known, fresh = self.seen_min <= self.seen_max, self.pending_min <= self.pending_max
        # At 16 bits, errors differ by less than float32 resolves.
        counts, lo, hi = (
            to_dtype(state, torch.float64)
            for state in (self.counts, self.seen_min.where(known, 0), self.seen_max.where(known, 0))
        )
        for state, chosen in zip((self.min_val, self.max_val), self._choose(counts, lo, hi), strict=True):
            state.copy_(torch.where(fresh, chosen.float().to(state.device), state))

    def _choose(self, counts: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        counts, lo, hi = self._without_outliers(counts, lo, hi)
        measure = _integer_error if isinstance(self.format, Integers) else _error_at_centres
        error = functools.partial(measure, _Distribution(counts, lo, hi), self.format)
        rounds = _AFFINE_ROUNDS if self.format.mapping == "affine" else _SYMMETRIC_ROUNDS
        return least_error_range(lo, hi, self.format, error, rounds)

    def _without_outliers(self, counts: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        edges = _bin_edges(counts.device)
        running = _magnitudes(counts)[:, 1:].cumsum(1)
        bulk = edges[_SIDE + 2 :].take(torch.searchsorted(running, running[:, -1:] * _BULK))
        limit = bulk * max(64, self.format.levels / 4)
        counts = counts * ((edges[:-1] < limit) & (edges[1:] > -limit))
        empty = counts == 0
        kept_lo = edges[:-1].masked_fill(empty, math.inf).amin(1)
        kept_hi = edges[1:].masked_fill(empty, -math.inf).amax(1)
        return counts, kept_lo.clamp(lo, hi), kept_hi.clamp(lo, hi)


class PercentileObserver(HistogramObserver):
    """Each end of the range leaves out (100 - `percentile`)% of all values; a symmetric range, that share in all."""

    def __init__(self, *, percentile: float = 99.99, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 50 < percentile <= 100:
            raise ConfigError(f"percentile is {percentile!r}; it must be above 50 and at most 100.")
        self.percentile = percentile

    @classmethod
    def from_spec(cls, spec: Spec, **kwargs: Any) -> Self:
        return super().from_spec(spec, percentile=spec.percentile, **kwargs)

    def _choose(self, counts: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        share, edges = self.percentile / 100, _bin_edges(counts.device)
        if self.format.mapping != "affine":
            bound = _quantile(_magnitudes(counts), edges[_SIDE:].minimum(torch.maximum(-lo, hi)[:, None]), share)
            return lo.clamp(-bound, bound), hi.clamp(-bound, bound)
        edges = edges.clamp(lo[:, None], hi[:, None])
        return -_quantile(counts.flip(1), -edges.flip(1), share), _quantile(counts, edges, share)
