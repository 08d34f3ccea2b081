"""Checksums of many stretches of memory, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.triton.launch import kernel

_BLOCK, _WORDS = 4096, 2**16  # that a program takes at once, and in all


@triton.jit
def _checksums(table_ptr: tl.tensor, sums_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    piece = tl.program_id(0)
    words_ptr = tl.multiple_of(tl.load(table_ptr + 2 * piece).to(tl.pointer_type(tl.int32)), 16)
    count = tl.multiple_of(tl.load(table_ptr + 2 * piece + 1).to(tl.int32), 4)
    total, start = tl.zeros((BLOCK,), tl.int64), 0
    while start < count:
        places = start + tl.arange(0, BLOCK)
        # Each word is scrambled with its place, so that neither a swap nor opposite changes cancel.
        words = tl.load(words_ptr + places, places < count, 0) ^ (places * 0x1E3779B1)
        mixed = words.to(tl.int64) * 0x45EBCA6B
        total += mixed ^ (mixed >> 29)
        start += BLOCK
    tl.store(sums_ptr + piece, tl.sum(total))


def pieces(address: int, size: int) -> list[tuple[int, int]]:
    """The rows of a table for `size` bytes, widened to multiples of 16, which never leaves an allocation."""
    start, end = address // 16 * 16, -(-(address + size) // 16) * 16
    return [(at, min(_WORDS, (end - at) // 4)) for at in range(start, end, 4 * _WORDS)]


def checksums(table: Tensor) -> Tensor:
    sums = torch.empty(len(table), dtype=torch.int64, device=table.device)
    kernel(_checksums, 1, BLOCK=_BLOCK)(len(table), table, sums)
    return sums
