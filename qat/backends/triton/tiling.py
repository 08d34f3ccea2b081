"""Turns any block shape and memory order into one of the two forms that the blockwise kernels know."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tiling:
    """Dense memory seen as [outer, rows, columns].

    If the innermost elements share their parameters, `outer` is 1 and each row has its own. Otherwise each column of
    each outer slice has its own. Parameters that are shared further out as well are repeated.
    """

    per_row: bool
    outer: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    grid: tuple[int, ...]  # the number of blocks along each axis of the input
    order: tuple[int, ...]  # the input's axes, outermost in memory first
    compact: tuple[int, ...]  # the parameters' shape in memory order, with block axes of size 1
    repeated: tuple[int, ...]  # the same after repeating

    @property
    def row_tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def column_tiles(self) -> int:
        return -(-self.columns // self.tile_columns)

    @property
    def programs(self) -> int:
        return self.outer * self.row_tiles * self.column_tiles

    def spread(self, parameter: Tensor) -> Tensor:
        """A scale or offset, laid out as the kernels read it."""
        return parameter.expand(self.grid).permute(self.order).reshape(self.compact).expand(self.repeated).contiguous()

    def new_partial_sums(self, like: Tensor) -> Tensor:
        """Room for each tile's share of a parameter's gradient. Summing these, unlike atomics, is deterministic."""
        if self.per_row:
            return like.new_empty(1, self.column_tiles, self.rows)
        return like.new_empty(self.outer, self.row_tiles, self.columns)

    def collect(self, partial_sums: Tensor, shape: torch.Size) -> Tensor:
        """The gradient of a parameter of `shape`: the adjoint of `spread`."""
        total = partial_sums if partial_sums.shape[1] == 1 else partial_sums.sum(1)
        total = total.reshape(self.repeated).sum_to_size(self.compact).reshape([self.grid[a] for a in self.order])
        return total.permute([self.order.index(axis) for axis in range(len(self.order))]).sum_to_size(shape)


@functools.lru_cache(maxsize=4096)
def tile(shape: tuple[int, ...], strides: tuple[int, ...], blocks: tuple[int, ...], elements: int) -> Tiling:
    """The tiling of a dense, non-empty tensor into tiles of so many elements."""
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    grid = tuple(size // block for size, block in zip(shape, blocks, strict=True))
    # Each axis splits into one along which the parameters vary and one that shares them.
    split = [part for axis in order for part in ((grid[axis], True), (blocks[axis], False)) if part[0] > 1]
    sizes, varies = [size for size, _ in split], [vary for _, vary in split]
    compact = tuple(size if vary else 1 for size, vary in split)

    def run_start(end: int, kind: bool) -> int:
        return max((i + 1 for i in range(end) if varies[i] != kind), default=0)

    per_row = not split or not varies[-1]
    first_column = run_start(len(split), not per_row)
    first_row = 0 if per_row else run_start(first_column, False)
    outer, rows, columns = map(math.prod, (sizes[:first_row], sizes[first_row:first_column], sizes[first_column:]))
    leading = first_column if per_row else first_row
    width = _tile_width(rows, columns, per_row, elements)
    repeated = (*sizes[:leading], *compact[leading:])
    return Tiling(per_row, outer, rows, columns, elements // width, width, grid, order, compact, repeated)


def _tile_width(rows: int, columns: int, per_row: bool, elements: int) -> int:
    """The first of a few widths that wastes little on padding. A tile should be long where it shares parameters."""
    widths = (elements, 512, 128, 32, 8) if per_row else (128, 32, 512, elements, 8)
    tiles = {width: -(-columns // width) * -(-rows // (elements // width)) for width in widths}
    return next(width for width in widths if tiles[width] <= 1.2 * min(tiles.values()))
