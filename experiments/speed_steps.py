"""Times what a fit does not show: a whole step as one CUDA graph, how a step grows, and single kernels.

    python experiments/speed_steps.py                            # everything that this machine can run
    python experiments/speed_steps.py --rows ViT-S --profile     # one row, and where the GPU's time goes

Each row is a process. All set up at once, which takes longer than measuring; then they measure one at a time.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import speed_kernels
import torch
from speed_fit import changing_batches
from speed_models import PEERS, SCALING, WORKLOADS, Quantized, Workload, loss_of, ours

import qat
from qat.backends import ownership

CAPTURED, KERNELS = ("ResNet-50", "MobileNetV2", "ViT-S"), "kernels"
COPYING = "qat, copying gradients"  # as if `qat.backends.ownership` were not there

Measure = Callable[[], Iterator[str]]


class Contender:
    """One tool's model and optimizer. A step includes observing, the optimizer and `qat.step`."""

    def __init__(self, workload: Workload, tool: Callable[..., Quantized] | None, x: torch.Tensor) -> None:
        model, sample = workload.model(), x[:4].clone()
        self.model, self.is_ours = model if tool is None else tool(model, sample, "a8w8").model, tool is ours
        self.workload, self.optimizer = workload, torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self.first_norm = self.norm()
        for _ in range(2):  # compiles kernels
            self.step(sample)

    def step(self, x: torch.Tensor) -> None:
        with torch.autocast(x.device.type, torch.bfloat16, self.workload.bf16):
            loss = loss_of(self.model(x), x)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.is_ours:
            qat.step(self.model)

    def norm(self) -> float:
        return torch.nn.utils.get_total_norm(self.model.parameters()).item()

    def require_sound(self) -> None:
        """Our kernels take a slower way for values that are not finite, so a diverged model's time means nothing."""
        if not self.norm() < 2 * self.first_norm:
            raise RuntimeError("the model has diverged")

    def step_memory(self, x: torch.Tensor) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(x)
        return torch.cuda.max_memory_allocated() - before

    def captured(self, x: torch.Tensor) -> Callable[[], None]:
        """The whole step as one CUDA graph."""
        try:
            torch.cuda.set_sync_debug_mode("error")  # a plain error now is better than a broken capture
            self.step(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step(x)
        return graph.replay


def reason(error: Exception) -> dict[str, str]:
    return {"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"}


def interleaved(
    steps: dict[str, Callable[[], Any]], rounds: int, device: str, repeats: int = 3
) -> dict[str, dict[str, Any]]:
    """Each step's time, and its ratio to the first one's in the same round: medians, and the ratio's quartiles.

    Nothing waits between the `repeats`, so that the host can run ahead as it does in training.
    """
    wait = torch.cuda.synchronize if device == "cuda" else tuple
    total: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            wait()
            total[name].append((time.perf_counter() - start) * 1e3 / repeats)
    results, first = {}, next(iter(total.values()))
    for name in steps:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(total[name], first, strict=True)][1:])
        results[name] = {"ms": statistics.median(total[name][1:]), "ratio": ratio, "quartiles": [low, high]}
    return results


def _lines(title: str, results: dict[str, dict[str, Any]]) -> Iterator[str]:
    for tool, own in results.items():
        yield "{}, {}: {:.1f} ms, {:.3f} ({:.3f}–{:.3f})".format(
            title, tool, own["ms"], own["ratio"], *own["quartiles"]
        )


def _device_profile(step: Callable[[], Any]) -> Iterator[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    for event in sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)[:20]:
        yield f"  {event.self_device_time_total / 1e3:6.2f} ms in {event.count:4} of {event.key[:100]}"


def set_up_captured(name: str, options: argparse.Namespace) -> Measure:
    workload = WORKLOADS[name]
    x, pool = workload.batch(), changing_batches(workload)
    tools = {"float": None, "qat": ours} | {tool: PEERS[tool] for tool in PEERS.keys() & {"ModelOpt"} if options.peers}
    contenders = {tool: Contender(workload, quantize, x) for tool, quantize in tools.items()}

    def on_new_batches(step: Callable[[], Any]) -> Callable[[], Any]:
        coming = itertools.cycle(pool)
        return lambda: (x.copy_(next(coming)), step())

    def measure() -> Iterator[str]:
        graphs = {tool: on_new_batches(contender.captured(x)) for tool, contender in contenders.items()}
        with mock.patch.object(ownership, "is_unshared", lambda *counts: False):
            graphs[COPYING] = on_new_batches(contenders["qat"].captured(x))
        for _ in range(4 * len(pool)):  # lets the ranges settle
            graphs["qat"]()
        yield from _lines(f"{name}, captured", interleaved(graphs, options.rounds, "cuda"))
        contenders["qat"].require_sound()
        for tool in ("float", "qat") if options.profile else ():
            yield f"{name}, {tool}:"
            yield from _device_profile(graphs[tool])

    return measure


def set_up_scaling(name: str, options: argparse.Namespace) -> Measure:
    workload = SCALING[name]
    x = workload.batch()
    contenders = {"float": Contender(workload, None, x), "qat": Contender(workload, ours, x)}

    def measure() -> Iterator[str]:
        steps = {tool: partial(contender.step, x) for tool, contender in contenders.items()}
        yield from _lines(name, interleaved(steps, options.rounds, workload.device))
        for tool, contender in contenders.items() if x.is_cuda else ():
            yield f"{name}, {tool}: a step takes {contender.step_memory(x) / 2**30:.2f} GiB"
        contenders["qat"].require_sound()

    return measure


def set_up_kernels(name: str, options: argparse.Namespace) -> Measure:
    speed_kernels.kernel_shares(2**22, 1, options.peers)  # compiles them
    commit = speed_kernels.histogram_commit()

    def measure() -> Iterator[str]:
        shares = speed_kernels.kernel_shares(2**29, options.rounds, options.peers)
        yield speed_kernels.report(shares | {"histogram ranges ms": commit()})

    return measure


def run_row(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> None:
    torch.set_num_threads(1)
    try:
        measure = (set_up_kernels if name == KERNELS else set_up_scaling if name in SCALING else set_up_captured)(
            name, options
        )
    finally:
        ready.wait()
    with turn:
        print("\n".join(measure()), flush=True)
        del measure
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    names = [*CAPTURED, *SCALING, KERNELS] if torch.cuda.is_available() else list(SCALING)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--profile", action="store_true", help="list the GPU kernels that take most of a step")
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(options.rows), context) as pool:
        ready, turn = manager.Barrier(len(options.rows)), manager.Lock()
        for row in [pool.submit(run_row, name, options, ready, turn) for name in options.rows]:
            row.result()


if __name__ == "__main__":
    main()
