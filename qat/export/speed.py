"""Times an exported file against the float model, both in the file's runtime, and says why it is slower if it is."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from qat.planning.placement import missing_kernels
from qat.simulation.core import Simulation

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 200, 0.25
_NOISE, _LEAST_SECONDS = 1.1, 1e-4  # a smaller ratio or difference may be the machine's doing


def median_seconds(calls: Sequence[Callable[[], Any]], seconds: float = _SECONDS) -> list[float]:
    """The time of each call. They take turns, so that a busy machine slows all of them alike."""
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < _LEAST_ROUNDS or (len(times[0]) < _MOST_ROUNDS and time.perf_counter() < end):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def is_slower(seconds: float, float_seconds: float) -> bool:
    return seconds > max(_NOISE * float_seconds, float_seconds + _LEAST_SECONDS)


def why_slower(simulation: Simulation, float_layers: Sequence[str]) -> str:
    if reason := missing_kernels(simulation.config, simulation.plan):
        return reason
    if any(quantizer.spec.group_size for quantizer in simulation.quantizers.weights):
        return (
            "Weights in groups save memory traffic, which pays for a few tokens at a time. For many, use a8w8 or a8w4."
        )
    if float_layers:
        return "Some layers have no integer kernel there, or a rule has left them in float."
    if simulation.config.target.kernels and not simulation.config.follows_runtime:
        return "placement=every_op rounds around ops that the runtime computes in float. Use placement=runtime."
    return "Its layers run in integers, but are too small to win back the conversions around its float ops."
