"""Kernels for observers: extrema, histograms, and moving all ranges of a table at once."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat.backends.operands import Ranges
from qat.backends.triton.arithmetic import cover, extend, fma, scale_constants
from qat.backends.triton.launch import INTERPRETED, kernel

_TILE = 4096
_BINS = tl.constexpr(2048)


@triton.jit
def _ptx(code: tl.constexpr, operand: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(code, "=r,r", [operand], tl.int32, is_pure=False, pack=1)


@triton.jit
def _bin_of(x: tl.tensor) -> tl.tensor:
    """The bins of `qat.observers.histogram`."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(tl.maximum(((bits & 0x7FFFFFFF) >> 19) - 1520, 0), _BINS // 2 - 1)
    return (magnitude ^ (bits >> 31)) + _BINS // 2


@triton.jit
def _observe(
    x_ptr: tl.tensor,
    size: tl.tensor,
    site: tl.tensor,
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if COUNT == "shared":
        # Triton has no atomics on shared memory, and those on global memory are ten times too slow. The word after
        # the last bin takes what must not be counted.
        bins = _ptx("{ .shared .align 4 .u32 bins[2049]; mov.u32 $0, bins; }", tl.program_id(0))
        _ptx("st.shared.u32 [$1], 0; mov.u32 $0, 0;", bins + 4 * tl.arange(0, _BINS))
        tl.debug_barrier()
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < size:
        index = tl.multiple_of(start, TILE) + tl.arange(0, TILE)
        x = tl.load(x_ptr + index, index < size, other=0).to(tl.float32)
        lo, hi = tl.load(min_ptr + site), tl.load(max_ptr + site)
        counted = (index < size) & (tl.abs(x) < float("inf"))
        if COUNT == "shared":
            _ptx("red.shared.add.u32 [$1], 1; mov.u32 $0, 0;", bins + 4 * tl.where(counted, _bin_of(x), _BINS))
        if COUNT == "global":
            tl.atomic_add(counts_ptr + site * _BINS + _bin_of(x), 1.0, counted, sem="relaxed")
        extend(min_ptr + site, max_ptr + site, nonfinite_ptr + site, x, index < size, lo, hi)
        start += tl.num_programs(0).to(tl.int64) * TILE
    if COUNT == "shared":
        tl.debug_barrier()
        counts = _ptx("ld.shared.u32 $0, [$1];", bins + 4 * tl.arange(0, _BINS))
        tl.atomic_add(counts_ptr + site * _BINS + tl.arange(0, _BINS), counts.to(tl.float32), counts > 0, sem="relaxed")


@functools.cache
def _resident_programs(device: torch.device) -> int:
    return 4 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def observe(x: Tensor, lo: Tensor, hi: Tensor, nonfinite: Tensor, site: int, counts: Tensor | None) -> None:
    size, tiles = x.numel(), -(-x.numel() // _TILE)
    if counts is None:
        kernel(_observe, 2, COUNT="", TILE=_TILE)(tiles, x, size, site, lo, hi, nonfinite, None)
    else:
        launch = kernel(_observe, 2, COUNT="global" if INTERPRETED or torch.version.hip else "shared", TILE=_TILE)
        launch(min(tiles, _resident_programs(x.device)), x, size, site, lo, hi, nonfinite, counts)


@triton.jit
def _toward(old: tl.tensor, new: tl.tensor, SHARE: tl.constexpr) -> tl.tensor:
    """`torch.lerp`, rounded as it is."""
    share = tl.full(old.shape, SHARE, tl.float32)
    return fma(share, new - old, old) if SHARE < 0.5 else fma(share - 1, new - old, new)


@triton.jit
def _commit(
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    pending_min_ptr: tl.tensor,
    pending_max_ptr: tl.tensor,
    nonfinite_ptr: tl.tensor,
    min_ptr: tl.tensor,
    max_ptr: tl.tensor,
    known_ptr: tl.tensor,
    events_ptr: tl.tensor,
    size: tl.tensor,
    MOMENTUM: tl.constexpr,
    RESTART: tl.constexpr,
    MAPPING: tl.constexpr,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SHIFT: tl.constexpr,
    FORMAT: tl.constexpr,
    FLOOR: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
    exists = index < size
    lo, hi = tl.load(pending_min_ptr + index, exists, other=1.0), tl.load(pending_max_ptr + index, exists, other=0.0)
    fresh, event = lo <= hi, tl.load(nonfinite_ptr + index, exists, other=0.0) > 0
    if not RESTART:
        old_lo, old_hi = tl.load(min_ptr + index, fresh, other=0.0), tl.load(max_ptr + index, fresh, other=0.0)
        if MOMENTUM is None:
            lo, hi = tl.minimum(lo, old_lo), tl.maximum(hi, old_hi)
        else:
            lo = tl.where(old_lo <= old_hi, _toward(old_lo, lo, MOMENTUM), lo)
            hi = tl.where(old_lo <= old_hi, _toward(old_hi, hi, MOMENTUM), hi)
    scale, offset = cover(lo, hi, MAPPING, QMIN, QMAX, SHIFT, FORMAT, FLOOR)
    events = tl.load(events_ptr + index, event, other=0.0)
    tl.debug_barrier()  # the thread that stores a value need not be the one that loaded it
    tl.store(min_ptr + index, lo, fresh)
    tl.store(max_ptr + index, hi, fresh)
    tl.store(scale_ptr + index, scale, fresh)
    tl.store(offset_ptr + index, offset, fresh)
    tl.store(known_ptr + index, 1, fresh)
    tl.store(pending_min_ptr + index, float("inf"), fresh)
    tl.store(pending_max_ptr + index, -float("inf"), fresh)
    tl.store(events_ptr + index, events + 1, event)
    tl.store(nonfinite_ptr + index, 0.0, event)


def commit(
    ranges: Ranges, lo: Tensor, hi: Tensor, known: Tensor, events: Tensor, momentum: float | None, restart: bool
) -> None:
    launch = kernel(_commit, 1, MOMENTUM=momentum, RESTART=restart, **scale_constants(ranges.spec))
    launch(-(-lo.numel() // 512), *ranges[1:6], lo, hi, known.view(torch.uint8), events, lo.numel())
