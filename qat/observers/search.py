"""Ranges by least squared error: a coarse-to-fine search over all ranges at once, and its direct use on data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat.backends.formats import NumberFormat
from qat.observers.base import Observer
from qat.observers.mapping import block_extrema, block_nonfinite, block_rows
from qat.observers.minmax import MinMaxObserver

Rounds = Sequence[tuple[int, float]]  # per round: candidates for each end of the range, and octaves between them

_SYMMETRIC_ROUNDS = ((14, 0.25), (7, 0.07), (5, 0.02))
_SIGNED_ROUNDS = ((11, 0.33), (13, 0.035), (5, 0.012))
_AFFINE_ROUNDS = ((7, 0.45), (5, 0.15), (5, 0.05))
_ELEMENTS_AT_ONCE = 2**22  # small tensors try many candidates in one launch; large ones stay within memory


def least_error_range(
    lo: Tensor,
    hi: Tensor,
    format: NumberFormat,
    error: Callable[[Tensor, Tensor], Tensor],
    rounds: Rounds,
    widens: bool = False,
) -> tuple[Tensor, Tensor]:
    """The part of each range [lo, hi] with the least `error(scale, zero_point)`, a function on [n, candidates].

    The first round starts at the whole range, and later rounds are centred on the best so far. So the result is never
    worse than min-max. With `widens`, it may also reach beyond [lo, hi].
    """
    lo, hi = lo[:, None], hi[:, None]
    symmetric = format.mapping != "affine"
    anchor = torch.zeros_like(lo)
    if not symmetric and not format.preserve_zero:
        anchor = torch.where((lo > 0) | (hi < 0), lo / 2 + hi / 2, anchor)

    def shrunk(end: Tensor, octaves: Tensor) -> Tensor:
        return torch.where(octaves == 0, end, anchor + (end - anchor) * torch.exp2(-octaves))

    best_lo = best_hi = torch.zeros_like(lo)
    widest = -1.0 if widens else 0.0
    for index, (points, spacing) in enumerate(rounds):
        moves = (torch.arange(points, device=lo.device, dtype=lo.dtype) - (points // 2 if index else 0)) * spacing
        moves_lo, moves_hi = (moves, moves) if symmetric else torch.cartesian_prod(moves, moves).unbind(1)
        tried_lo, tried_hi = (best_lo + moves_lo).clamp(min=widest), (best_hi + moves_hi).clamp(min=widest)
        best = error(*format.qparams(shrunk(lo, tried_lo), shrunk(hi, tried_hi))).argmin(1, keepdim=True)
        best_lo, best_hi = tried_lo.gather(1, best), tried_hi.gather(1, best)
    return shrunk(lo, best_lo)[:, 0], shrunk(hi, best_hi)[:, 0]


def _rounds(format: NumberFormat) -> Rounds:
    if format.scale_step:  # Every scale within about an octave. A wider one may put the extreme on another element.
        return (1, 0.0), (2 * round(0.8 / format.scale_step) + 1, format.scale_step)
    return {"affine": _AFFINE_ROUNDS, "symmetric_signed": _SIGNED_ROUNDS}.get(format.mapping, _SYMMETRIC_ROUNDS)


class MSEObserver(MinMaxObserver):
    """Searches each block's own values for the range with the least squared error.

    It keeps two numbers per range, which suits weights per channel or per group. Shown several tensors, it covers the
    best range of each.
    """

    def accumulate(self, x: Tensor, block_size: Sequence[int] | None = None, start: int = 0) -> None:
        self.search(x, None, block_size, start)

    def search(self, x: Tensor, costs: Tensor | None, block_size: Sequence[int] | None, start: int) -> None:
        search(self, x, costs, block_size, start)


def search(observer: Observer, x: Tensor, costs: Tensor | None, block_size: Sequence[int] | None, start: int) -> None:
    """Show an observer the best range of each block. `costs`, in the shape of `x`, multiply the squared errors."""
    if x.numel() == 0:
        return
    costs = None if costs is None else block_rows(costs, block_size)[:, None]
    lo, hi = (end.flatten() for end in block_extrema(x, block_size))
    rows = block_rows(x.detach(), block_size).float()[:, None]
    rows = rows.nan_to_num(torch.nan, torch.nan, torch.nan)  # nansum then leaves out all that is not finite

    def error(scale: Tensor, zero_point: Tensor) -> Tensor:
        at_once = max(1, _ELEMENTS_AT_ONCE // rows.numel())
        errors = []
        for s, z in zip(scale[..., None].split(at_once, 1), zero_point[..., None].split(at_once, 1), strict=True):
            codes = (rows / s).add_(z - observer.format.shift)
            squares = codes.sub_(observer.format.nearest(codes)).square_()
            errors.append((squares if costs is None else squares.mul_(costs)).nansum(-1))
        return torch.cat(errors, 1) * (scale / scale[:, :1]).square()  # relative, so that it cannot overflow

    # Min-max leaves one extreme up to a step beyond the grid. With a signed scale or a high cost, that matters.
    widens = observer.format.is_signed or costs is not None or observer.format.scale_step > 0
    best_lo, best_hi = least_error_range(lo, hi, observer.format, error, _rounds(observer.format), widens)
    seen = lo <= hi
    observer._extend(best_lo.where(seen, lo), best_hi.where(seen, hi), block_nonfinite(x, block_size), start)
