"""llama.cpp's Q4_K: 4-bit codes q in groups of 32, each of which stands for d·sc·q − dmin·m.

A group has its own 6-bit sc and m. Eight groups in a row share the float16 d and dmin.
"""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from qat.backends.formats import NumberFormat, register
from qat.backends.grid import BlockSize, split_blocks
from qat.backends.torch_builtins import quantize_dequantize
from qat.config.schema import Spec

_GROUPS = 8
_TOP = 63
_HALF = torch.finfo(torch.float16)
_SLACK = 1 + 2.0**-20  # a minimum is held as offset × scale, which float32 may round down


class Q4K(NumberFormat):
    """Its scale is d·sc, and its offset −dmin·m / scale: no whole number, so zero is not on the grid."""

    elements = tuple(range(16))

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        return cls(0, 15, "affine", spec.scale_floor)

    @property
    def has_plain_scales(self) -> bool:
        return False

    def round(self, x: Tensor) -> Tensor:
        return x.round()

    def qparams(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        """A flat table has the groups in the file's order. Other shapes are a search's candidates, left as they are."""
        lo, hi = lo.float().clamp(max=0), hi.float().clamp(min=0)
        scale = self.storable((hi - lo) / self.span)
        scale, offset = self.storable_grid(scale, lo / scale) if scale.ndim == 1 else (scale, lo / scale)
        return scale, -offset

    def storable_grid(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        (d, sc), (dmin, m) = factors(scale, offset)
        return (d * sc).view_as(scale), (-(dmin * m) / (d * sc)).view_as(offset)

    def reference(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        blocks, scale, offset = split_blocks(x.float(), scale, offset, block_size)
        least = offset * scale
        above = quantize_dequantize(blocks - least, scale, torch.zeros_like(scale), self.lowest, self.highest)
        return (above + least).reshape(x.shape).to(x.dtype)


def factors(scale: Tensor, offset: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """(d, sc) and (dmin, m) of the nearest grids, with a row for each eight. A stored grid gives its own again."""
    return _factored(scale, 1), _factored(-offset * scale, 0)


def _factored(values: Tensor, least: int) -> tuple[Tensor, Tensor]:
    rows = values.reshape(-1, _GROUPS)
    wanted = (rows.amax(1, keepdim=True) * (_SLACK / _TOP)).clamp(_HALF.tiny * _HALF.eps, _HALF.max)
    nearest = wanted.half()
    # Rounded down, so that the largest multiple is 63 and tells the unit again.
    unit = (nearest.view(torch.int16) - (nearest > wanted).short()).view(torch.float16).float()
    return unit, (rows / unit).round().clamp(least, _TOP)


register("q4_k", Q4K)
