"""Runs a compiled loop in parts, on PyTorch's own threads.

A pool of our own would fight OpenMP's for the cores, whose workers spin between ops. The parts do not depend on the
number of threads, and their results are merged in order, so neither do the values.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

PART = 2**15  # elements; with fewer, waking a thread costs more than it saves
NOTHING, EXTREMA, ONE_SUM, TWO_SUMS = -1, 0, 1, 2  # what a job's parts return, and `first` and `second` take

_INTEGERS = (
    "loop parts claimed results "  # set by `run`
    "gathers x y z size first second nonfinite scale offset site "
    "width range_step multipliers rows_per_channel across run option"
)
_FLOATS = "qmin qmax shift lift least low high floor"
JOB = np.dtype([(name, np.int64) for name in _INTEGERS.split()] + [(name, np.float32) for name in _FLOATS.split()])
_pack = struct.Struct(f"={len(_INTEGERS.split())}q{len(_FLOATS.split())}f").pack  # far quicker than NumPy

Loop = Callable[[], int]  # gives the address of a compiled `loop(job, part)`
_intrinsic: Callable[..., Any] = intrinsic  # its first parameter is not one that callers pass
inlined: Callable[..., Any] = numba.njit(inline="always", error_model="numpy")


def _cached(compile: Callable[..., Any]) -> Any:
    try:
        return compile(cache=True, error_model="numpy")
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return compile(error_model="numpy")


def compiled(function: Callable[..., Any]) -> Any:
    return _cached(functools.partial(numba.njit, function, nogil=True))


def loop(function: Callable[..., Any]) -> Loop:
    """Compiles on first use. It takes the addresses of a job and of three floats for its results, and its part."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    built = functools.cache(lambda: _cached(lambda **options: numba.cfunc(signature, **options)(function)))
    return lambda: built().address


@_intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@_intrinsic
def _call(typing_context: Any, address: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = [builder.extract_value(arguments[1], i) for i in range(len(values))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), given)
        return context.get_dummy_value()

    return types.void(types.int64, values), generate


@_intrinsic
def _count_up(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(types.int64), generate


@inlined
def floats(address: int, size: int) -> Any:
    return carray(pointer(address), size, np.float32)


@inlined
def job_at(address: int) -> Any:
    return carray(pointer(address), 1, JOB)[0]


@inlined
def merge(job: Any, site: int, first: Any, second: Any, events: Any) -> None:
    """Add extrema to a pending range, or sums to its gradients."""
    firsts, seconds = floats(job.first, site + 1), floats(job.second, site + 1)
    if job.gathers == EXTREMA:
        firsts[site], seconds[site] = min(firsts[site], first), max(seconds[site], second)
        if events:
            floats(job.nonfinite, site + 1)[site] = 1
    if job.gathers >= ONE_SUM:
        firsts[site] += first
    if job.gathers == TWO_SUMS:
        seconds[site] += second


_CLAIMED = JOB.fields["claimed"][1]  # type: ignore[index]


@loop
def _work(address: int) -> None:
    job = job_at(address)
    part = _count_up(address + _CLAIMED)
    while part < job.parts:
        _call(job.loop, (address, job.results + 12 * part, part))
        part = _count_up(address + _CLAIMED)


@compiled
def _run(jobs: Any, work: int, parallel: int, threads: int) -> None:
    job, address = jobs[0], np.int64(jobs.ctypes.data)
    results = np.empty((job.parts, 3), np.float32)
    job.results = results.ctypes.data
    if parallel and threads > 1 and job.parts > 1:
        _call(parallel, (work, address, np.int32(threads), np.int32(0)))
    else:
        _call(work, (address,))
    first, second, events = np.float64(results[0, 0]), np.float64(results[0, 1]), results[0, 2]
    for a, b, c in results[1:]:
        first, second = (min(first, a), max(second, b)) if job.gathers == EXTREMA else (first + a, second + b)
        events += c
    if job.range_step == 0:
        merge(job, job.site, first, second, events)


@functools.cache
def _parallel() -> int:
    """The address of `GOMP_parallel`, which GNU's, LLVM's and Intel's OpenMP all have, except on Windows."""
    found = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if found is None else ctypes.cast(found, ctypes.c_void_p).value or 0


def run(body: Loop, parts: int, *fields: float) -> None:
    """`fields` are those of `JOB`, from `gathers` on."""
    job = np.frombuffer(bytearray(_pack(body(), parts, 0, 0, *fields)), JOB)
    _run(job, _work(), _parallel(), torch.get_num_threads())
