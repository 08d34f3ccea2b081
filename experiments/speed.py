"""Times a training step in float, with qat, and with whichever of torchao, AIMET and ModelOpt are installed.

    python experiments/speed.py --out speed                 # everything that this machine can run
    python experiments/speed.py --rows ResNet-50 --profile  # one row, and where its time goes
    python experiments/speed.py --ownership                 # with and without zeroing gradients in place

Each row is a process. All set up at once, which takes longer than measuring; then they measure one at a time.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import platform
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import speed_kernels
import speed_report
import torch
from speed_models import PEERS, SCALING, WORKLOADS, Quantized, Workload, loss_of, ours, ours_at_layers

import qat
from qat import capture
from qat.backends import ownership
from qat.files import atomic_path

STEPS_PER_SAMPLE = 3  # without waiting in between, so that the host can run ahead as it does in training
LATER_STEP = 1000  # of a run, from which qat is timed
KERNELS = "kernels"
CONTRASTS = (1.0, 0.8, 1.25, 0.9, 1.1, 0.7, 1.4, 1.0)  # of the changing batches, so that the ranges clamp some values


class Contender:
    """One tool's model and optimizer. A step includes observing, the optimizer and `qat.step`."""

    def __init__(self, workload: Workload, tool: Callable[..., Quantized] | None, x: torch.Tensor) -> None:
        gc.collect()
        before = _allocated(workload)
        model, sample = workload.model(), x[:4].clone()
        self.model, self.sites = Quantized(model, 0) if tool is None else tool(model, sample)
        self.is_ours = (simulation := qat.simulation.core.simulation_of(self.model)) is not None
        self.workload, self.optimizer = workload, torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self.first_norm = self.norm()
        del model
        for _ in range(2):  # compiles kernels
            self.step(sample if x.ndim == 4 else sample[:, :64])
        if simulation is not None:  # the report's history notes each of the first 64 steps, and ever fewer after that
            simulation.state.methods["history"].steps = LATER_STEP
        gc.collect()
        self.resident = _allocated(workload) - before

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

    def require_sound(self, tool: str) -> None:
        """Our kernels take a slower way for values that are not finite, so a diverged model's time means nothing."""
        if self.is_ours and not self.norm() < 2 * self.first_norm:
            raise RuntimeError(f"the model of {tool!r} has diverged")

    def peak_memory(self, x: torch.Tensor) -> int:
        """As if the model were alone in its process."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(x)
        return torch.cuda.max_memory_allocated() - before + self.resident + x.nbytes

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


def _allocated(workload: Workload) -> int:
    return torch.cuda.memory_allocated() if workload.device == "cuda" else 0


def _reason(error: Exception) -> dict[str, str]:
    return {"error": f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"}


def interleaved(
    steps: dict[str, Callable[[], Any]], rounds: int, device: str, clock: Callable[[], float] = time.perf_counter
) -> dict[str, dict[str, Any]]:
    """Each step's time, and its ratio to the first one's in the same round: medians, and the ratio's quartiles."""
    wait = torch.cuda.synchronize if device == "cuda" else tuple
    total: dict[str, list[float]] = {name: [] for name in steps}
    host: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            wait()
            start = clock()
            step()
            host[name].append((clock() - start) * 1e3)
            for _ in range(STEPS_PER_SAMPLE - 1):
                step()
            wait()
            total[name].append((clock() - start) * 1e3 / STEPS_PER_SAMPLE)
    results, first = {}, next(iter(total.values()))
    for name in steps:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(total[name], first, strict=True)][1:])
        times = {"ms": statistics.median(total[name][1:]), "host_ms": statistics.median(host[name][1:])}
        results[name] = {**times, "ratio": ratio, "quartiles": [low, high]}
    return results


def _device_profile(step: Callable[[], Any]) -> dict[str, tuple[int, float]]:
    """The launches and milliseconds of each kernel in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    return {f"{i} {e.key[:150]}": (e.count, e.self_device_time_total / 1e3) for i, e in enumerate(events[:60])}


def set_up_row(name: str, options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    workload = (WORKLOADS | SCALING)[name]
    x, on_gpu = workload.batch(), workload.device == "cuda"
    captures = on_gpu and workload.bf16 and name in WORKLOADS and name != "Llama"
    tools: dict[str, Any] = {"float": None, "qat": ours}
    if name in WORKLOADS:
        tools |= {"qat, learned": partial(ours, learned=True)} | (PEERS if options.peers else {})
    if name == "ViT-S":
        tools["qat, layers only"] = ours_at_layers
    Contender(workload, None, x)  # pays for what a process allocates once, such as cuBLAS's workspaces
    contenders, failures = {}, {}
    for tool, quantize in tools.items():
        try:
            contenders[tool] = Contender(workload, quantize, x)
        except Exception as error:
            if tool not in PEERS:
                raise
            failures[tool] = _reason(error)
    switched = Contender(workload, ours, x) if captures else None
    if on_gpu:
        torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        for tool in [tool for tool in contenders if tool in PEERS]:
            try:
                contenders[tool].step(x)
            except Exception as error:
                failures[tool] = _reason(error)
                del contenders[tool]
        steps = {tool: partial(contender.step, x) for tool, contender in contenders.items()}
        eager = interleaved(steps, options.rounds * (1 if on_gpu else 2), workload.device)
        for tool, contender in contenders.items():
            eager[tool] |= {"sites": contender.sites, "memory": contender.peak_memory(x) if on_gpu else None}
        result = {"eager": eager | failures}
        if options.profile and on_gpu:
            result["profile"] = {
                tool: _device_profile(steps[tool]) for tool in ("float", "qat", "qat, learned") if tool in steps
            }
        if switched is not None:
            capture.enable(switched.model)
            for _ in range(3):
                switched.step(x)
            graphs = {
                tool: contenders[tool].captured(x)
                for tool in ("float", "qat", "qat, layers only")
                if tool in contenders
            }
            result["captured"] = interleaved(
                graphs | {"qat, switch": partial(switched.step, x)}, options.rounds, "cuda"
            )
            capture.disable(switched.model)
            for tool in (tool for tool in contenders if tool in PEERS):
                try:
                    pair = {"float": graphs["float"], tool: contenders[tool].captured(x)}
                    result["captured"][tool] = interleaved(pair, options.rounds, "cuda")[tool]
                except Exception as error:
                    result["captured"][tool] = _reason(error)
                pair = {}
            switched.require_sound("qat, switch")
        for tool, contender in contenders.items():
            contender.require_sound(tool)
        return result

    return measure


def set_up_ownership(name: str, options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    """One model's step on changing batches, with `qat.backends.ownership` and as if it were not there."""
    workload = WORKLOADS[name]
    x, on_gpu = workload.batch(), workload.device == "cuda"
    contender, is_unshared = Contender(workload, ours, x), ownership.is_unshared
    batches = [workload.batch() * (contrast if x.is_floating_point() else 1) for contrast in CONTRASTS]
    ways = {"in place": is_unshared, "copying": lambda *counts: False}

    def deciding_by(way: Any, function: Callable[..., Any]) -> Any:
        ownership.is_unshared = way
        try:
            return function(x)
        finally:
            ownership.is_unshared = is_unshared

    def on_new_batches(step: Callable[[], Any]) -> Callable[[], Any]:
        coming = itertools.cycle(batches)
        return lambda: (x.copy_(next(coming)), step())

    def measure() -> dict[str, Any]:
        steps = {label: on_new_batches(partial(deciding_by, way, contender.step)) for label, way in ways.items()}
        for _ in range(4 * len(batches)):  # lets the ranges settle
            steps["in place"]()
        clock = time.perf_counter if on_gpu else time.process_time
        result = {"eager": interleaved(steps, options.rounds, workload.device, clock)}
        if on_gpu and workload.bf16 and name != "Llama":
            graphs = {label: on_new_batches(deciding_by(way, contender.captured)) for label, way in ways.items()}
            result["captured"] = interleaved(graphs, options.rounds, "cuda")
        contender.require_sound("qat")
        return result

    return measure


def set_up_kernels(options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    speed_kernels.kernel_shares(2**22, 1, options.peers)  # compiles them
    commit = speed_kernels.histogram_commit()
    return lambda: speed_kernels.kernel_shares(2**29, options.rounds, options.peers) | {"histogram ranges ms": commit()}


def run_row(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> dict[str, Any]:
    torch.set_num_threads(1)
    try:
        try:
            set_up = set_up_ownership if options.ownership else set_up_row
            measure = set_up_kernels(options) if name == KERNELS else set_up(name, options)
        finally:
            print(f"{name}: set up", flush=True)
            ready.wait()
        with turn:
            try:
                return measure()
            finally:
                del measure
                gc.collect()
                torch.cuda.empty_cache()
                print(f"{name}: measured", flush=True)
    except Exception as error:
        traceback.print_exc()
        return _reason(error)


def _ownership_lines(rows: dict[str, dict[str, Any]]) -> str:
    lines = []
    for name, row in rows.items():
        if "error" in row:
            lines.append(f"{name}: {row['error']}")
            continue
        for mode, run in row.items():
            ratio = "{:.3f} ({:.3f}–{:.3f})".format(run["copying"]["ratio"], *run["copying"]["quartiles"])
            lines.append(f"{name}, {mode}: {run['in place']['ms']:.1f} ms in place; copying takes {ratio} times that")
    return "\n".join(lines)


def main() -> None:
    gpu = torch.cuda.is_available()
    on_cpu = [name for name, workload in (WORKLOADS | SCALING).items() if workload.device == "cpu"]
    names = [*WORKLOADS, *SCALING, KERNELS] if gpu else on_cpu
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--profile", action="store_true", help="add each GPU kernel's time to speed.json")
    parser.add_argument("--out", type=Path, default=Path("outputs/speed"), help="for speed.json, .md and .png")
    parser.add_argument("--ownership", action="store_true", help="time only what zeroing gradients in place saves")
    options = parser.parse_args()
    if options.ownership:
        options.rows = [name for name in options.rows if name in WORKLOADS]
        if not options.rows:
            parser.error(f"--ownership takes the rows {', '.join(WORKLOADS)}")

    machine = {"gpu": torch.cuda.get_device_name() if gpu else None, "python": platform.python_version()}
    results: dict[str, Any] = {"machine": machine | {name: version(name) for name in ("torch", "numba")}, "rows": {}}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(options.rows), context) as pool:
        ready, turns = manager.Barrier(len(options.rows)), (manager.Lock(), manager.Lock())  # the GPU's and a core's
        rows = {name: pool.submit(run_row, name, options, ready, turns[name in on_cpu]) for name in options.rows}
        for _ in as_completed(rows.values()):  # saved after each, so that an interrupted run keeps what it has
            results["rows"] = {name: row.result() for name, row in rows.items() if row.done()}
            with atomic_path(options.out / ("ownership.json" if options.ownership else "speed.json")) as path:
                path.write_text(json.dumps(results, indent=1))
    print(_ownership_lines(results["rows"]) if options.ownership else speed_report.write(results, options.out))


if __name__ == "__main__":
    main()
