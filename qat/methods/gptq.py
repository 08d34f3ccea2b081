"""Rounding whose errors cancel in a layer's outputs, after GPTQ (Frantar et al., 2023).

A layer's inputs are correlated, so the weights that are rounded later can make up for those rounded earlier. All
tensors here are [group, input, output], where a group is one of a convolution's, or another layer of the same shape.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qat.backends.formats import NumberFormat

_COLUMNS = 128  # whose corrections are found in one matrix product
_MOVES_PER_WAIT = 16  # for the device, to learn whether any weight still moves


class Grid(NamedTuple):
    format: NumberFormat
    scale: Tensor
    offset: Tensor

    def nearest(self, x: Tensor) -> Tensor:
        origin = self.offset + self.format.shift
        return self.format.nearest((x / self.scale).sub_(origin)).add_(origin).mul_(self.scale)


class Curvature:
    """What errors e in the weights cost in the outputs: eᵀ·gram·e, with the strongest input first.

    With gram = U·D·Uᵀ and U unit upper triangular, that is Σⱼ Dⱼ (eⱼ + Σᵢ₍ᵢ<ⱼ₎ Uᵢⱼ eᵢ)². So each term is least where
    weight j is rounded with the correction Σᵢ Uᵢⱼ eᵢ added, and the error of that rounding costs Dⱼ.
    """

    def __init__(self, gram: Tensor) -> None:
        self.order = gram.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)[:, :, None]
        self.gram = self.ordered(gram).take_along_dim(self.order.mT, 2)
        factor = torch.linalg.cholesky(self.gram.flip(1, 2)).flip(1, 2)
        roots = factor.diagonal(dim1=1, dim2=2)
        self.shares, self.costs = (factor / roots[:, None]).mT.contiguous(), roots[:, :, None].square()

    def ordered(self, x: Tensor) -> Tensor:
        return x.take_along_dim(self.order, 1)

    def unordered(self, x: Tensor) -> Tensor:
        return x.take_along_dim(self.order.argsort(1), 1)

    def solve(self, x: Tensor) -> Tensor:
        """gram⁻¹·x"""
        x = torch.linalg.solve_triangular(self.shares.mT, x, upper=True, unitriangular=True)
        return torch.linalg.solve_triangular(self.shares, x / self.costs, upper=False, unitriangular=True)


def round_in_turn(weight: Tensor, grid: Grid, curvature: Curvature) -> tuple[Tensor, Tensor]:
    """Round one input's weights after the other's, each with its share of the earlier errors.

    Returns:
        The rounded weights, and the cost of their errors in each output.
    """
    wanted, rounded, errors, shares = (
        weight.clone(),
        torch.empty_like(weight),
        torch.zeros_like(weight),
        curvature.shares,
    )
    scales, origins = grid.scale.unbind(1), (grid.offset + grid.format.shift).unbind(1)
    for start in range(0, weight.shape[1], _COLUMNS):
        block = slice(start, start + _COLUMNS)
        wanted[:, block] += shares[:, block, :start] @ errors[:, :start]
        for j, own in enumerate(wanted[:, block].unbind(1), start):
            own += (shares[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            elements = grid.format.nearest((own / scales[j]).sub_(origins[j]))
            value = torch.mul(elements.add_(origins[j]), scales[j], out=rounded[:, j])
            torch.sub(weight[:, j], value, out=errors[:, j])
    return rounded, wanted.sub_(rounded).square_().mul_(curvature.costs).sum(1, keepdim=True)


def descend(weight: Tensor, rounded: Tensor, grid: Grid, curvature: Curvature, count: int) -> tuple[Tensor, Tensor]:
    """In each output, move the one weight that gains most to another code, up to `count` times.

    Returns:
        The rounded weights, and the remainders: how far each would move if it alone could leave the grid.
    """
    gram, rounded = curvature.gram, rounded.clone()
    power = gram.diagonal(dim1=1, dim2=2)[:, :, None]
    remainders = gram @ (weight - rounded) / power
    for step in range(count):
        moves = grid.nearest(rounded + remainders).sub_(rounded)
        gain, best = (2 * remainders).sub_(moves).mul_(moves).mul_(power).max(1, keepdim=True)
        move = moves.gather(1, best) * (gain > 0)
        if step % _MOVES_PER_WAIT == 0 and not move.any():
            break
        rounded.scatter_add_(1, best, move)
        remainders.sub_(gram.take_along_dim(best, 2).mul_(move).div_(power))
    return grid.nearest(rounded), remainders
