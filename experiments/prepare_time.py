"""What `prepare` costs: `python experiments/prepare_time.py`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import qat


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def prepare_cost(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """The median time of `prepare`, in seconds and in float forward passes."""
    times = []
    for _ in range(5):
        forward = seconds(partial(model, x))
        times.append((seconds(partial(qat.prepare, model, "a16w8", x)), forward))
        qat.remove(model)
    return statistics.median(t for t, _ in times), statistics.median(t / forward for t, forward in times)


@torch.no_grad()
def main() -> None:
    for depth in (4, 40, 400):
        layers = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(depth)]
        total, cost = prepare_cost(nn.Sequential(*layers).eval(), torch.randn(16, 32, 32, 32))
        print(f"{depth} blocks: prepare takes {1000 * total / depth:.1f} ms a block, {cost:.1f} forward passes")


if __name__ == "__main__":
    main()
