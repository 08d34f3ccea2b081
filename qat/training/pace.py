"""Finds out whether a GPU spends the training steps waiting for the host."""

import logging
import statistics
import time

import torch

log = logging.getLogger(__name__)

_SKIPPED, _TIMED = 16, 8  # steps. The first ones compile kernels.
_IDLE = 0.05  # a GPU that is less than this share of a pass behind the host has been waiting for it


class HostPace:
    """Times a few passes, each of which then waits for the GPU once."""

    def __init__(self) -> None:
        self.steps, self.start = 0, 0.0
        self.lags: list[float] = []

    def before_forward(self) -> None:
        self.steps += 1
        self.start = time.perf_counter() if self.steps > _SKIPPED else 0.0

    def after_backward(self) -> bool:
        """Says whether it has seen enough."""
        if self.start:
            launched = time.perf_counter()
            torch.cuda.current_stream().synchronize()
            self.lags.append((time.perf_counter() - launched) / (launched - self.start))
            self.start = 0.0
        if len(self.lags) == _TIMED and statistics.median(self.lags) < _IDLE:
            log.warning(
                "This run is bound by the host: the GPU waits for Python to launch its kernels. "
                "With capture=True, it would replay them as CUDA graphs, which is faster."
            )
        return len(self.lags) == _TIMED
