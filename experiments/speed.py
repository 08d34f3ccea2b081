"""Times a fit in float, under qat's callback, and with those of torchao, AIMET and ModelOpt that are installed.

    python experiments/speed.py --out speed        # everything that this machine can run
    python experiments/speed.py --rows ResNet-50   # one row

Each row is a process, and a compiled row one for each tool. All load or compile their kernels at once; then they
measure one at a time. `speed_steps.py` times captured steps and single kernels.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import platform
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import speed_report
import torch
from speed_fit import WINDOW, Length, changing_batches, fit, generation
from speed_models import PEERS, WORKLOADS
from speed_steps import interleaved, reason
from torch import Tensor, nn

import qat
from qat.files import atomic_path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The language presets train in float until `schedule.compensate`, which would leave nothing to time.
QUANTIZED_THROUGHOUT = ("schedule.compensate=null", "methods.rounding=nearest")
LEARNED = ("weight.learned=true", "activation.learned=true")

Figures = dict[str, Any]


class Row(NamedTuple):
    workload: str
    precision: str = "a8w8"
    overrides: tuple[str, ...] = ()
    length: Length = Length(12, 100)
    captures: bool = False
    compiles: bool = False
    generates: bool = False
    threads: int = 1
    has_peers: bool = True
    warms_up: bool = True  # with a short fit that compiles our kernels, while the other rows do the same


_COMPILED = Length(20, 0, stop=81)  # before the ranges freeze, which compiles once more
ROWS = {
    "ResNet-50": Row("ResNet-50", captures=True),
    "ResNet-50, a4w4": Row("ResNet-50", "a4w4", has_peers=False),
    "MobileNetV2": Row("MobileNetV2", captures=True),
    "ViT-S": Row("ViT-S", captures=True),
    "Decoder": Row("Decoder"),
    "GPT-2, w4g32": Row("GPT-2", "w4g32", QUANTIZED_THROUGHOUT, Length(10, 60), generates=True),
    "SmolLM2, w4g32": Row("SmolLM2", "w4g32", QUANTIZED_THROUGHOUT, Length(5, 40), captures=True, generates=True),
    "ViT-S, compiled": Row("ViT-S", length=_COMPILED, compiles=True),
    "Llama, a8w4g32, compiled": Row("Llama", "a8w4g32", QUANTIZED_THROUGHOUT, _COMPILED, compiles=True),
    "CPU SmolLM2, w4g32": Row(
        "CPU SmolLM2", "w4g32", QUANTIZED_THROUGHOUT, Length(1, 30), generates=True, threads=CORES, warms_up=False
    ),
}
for _net, _length in (("CPU depthwise net", Length(30, 100)), ("CPU ResNet-18", Length(5, 40))):
    for _threads, _name in ((1, _net), (CORES, f"{_net}, all threads")):
        ROWS[_name] = Row(_net, length=_length, threads=_threads)
        ROWS[f"{_name}, learned"] = Row(_net, overrides=LEARNED, length=_length, threads=_threads, has_peers=False)


def tools_of(row: Row, options: argparse.Namespace) -> list[str]:
    peers = list(PEERS) if options.peers and row.has_peers else []
    return ["float", "qat", *(["qat, capture"] if row.captures else []), *peers]


def build(row: Row, tool: str, x: Tensor) -> nn.Module:
    """A peer's model comes calibrated. Ours comes in float, since the callback does that within the fit."""
    net = WORKLOADS[row.workload].model()
    if tool in PEERS:
        net, sites = PEERS[tool](net, x[:4].clone(), row.precision)
        if not sites:
            raise RuntimeError("it quantizes nothing in this model")
    return net


def run_fit(row: Row, tool: str, net: nn.Module, pool: list[Tensor], after_first: Callable[[], Any] = tuple) -> Figures:
    callbacks, length = [], row.length
    if tool.startswith("qat"):
        config = qat.get_config(row.precision, overrides=list(row.overrides))
        callbacks.append(qat.QuantizationAwareTraining(config, capture=tool == "qat, capture"))
    elif tool in PEERS and not row.compiles:  # they have no phases, so a short fit shows as much
        length = Length(min(3, length.windows), min(15, length.eval_batches))
    net = torch.compile(net) if row.compiles else net
    figures = fit(net, WORKLOADS[row.workload], pool, length, callbacks, after_first)
    return figures | {"fit": None, "start": None} if tool in PEERS and not row.compiles else figures


@contextmanager
def peers_may_fail(tool: str, results: dict[str, Figures]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if tool not in PEERS:
            raise
        results[tool] = reason(error)


def measure(row: Row, tools: list[str], take_turn: Callable[[], Any]) -> dict[str, Figures]:
    workload, results, nets, generators = WORKLOADS[row.workload], {}, {}, {}
    pool = changing_batches(workload)
    if row.compiles:
        return {tools[0]: run_fit(row, tools[0], build(row, tools[0], pool[0]), pool, take_turn)}
    for tool in tools:
        with peers_may_fail(tool, results):
            nets[tool] = build(row, tool, pool[0])
    short = row._replace(overrides=(*row.overrides, "schedule.calibration_batches=2"), length=Length(2, 2))
    if row.warms_up:
        run_fit(short, "qat", copy.deepcopy(nets["float"]), [x[: max(1, len(x) // 8)] for x in pool])
    take_turn()
    torch.set_num_threads(row.threads)
    run_fit(short._replace(length=Length(1, 1)), "float", copy.deepcopy(nets["float"]), pool)
    for tool in list(nets):
        with peers_may_fail(tool, results):
            net = nets.pop(tool)
            results[tool] = run_fit(row, tool, net, pool)
            if row.generates and tool != "qat, capture":
                generators[tool] = generation(net, workload.device)
    for tool, times in (interleaved(generators, 3, workload.device, repeats=1) if generators else {}).items():
        results[tool]["generate"] = times["ms"] / 1e3
    return results


def _give_up(*_: Any) -> None:
    raise SystemExit("it had not compiled in time")  # which the compiler does not catch


def run_job(name: str, tools: list[str], ready: Any, turns: list[Any], patience: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    waited = []
    if ROWS[name].compiles and tools[0] in PEERS:
        signal.signal(signal.SIGALRM, _give_up)
        signal.alarm(patience)
    with ExitStack() as held:
        cache = held.enter_context(tempfile.TemporaryDirectory())
        if ROWS[name].compiles:  # from nothing
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")

        def take_turn() -> None:
            waited.append(True)
            signal.alarm(0)
            gc.collect()
            torch.cuda.empty_cache()
            print(f"{name} ({', '.join(tools)}): ready", flush=True)
            ready.wait()
            for turn in turns:
                held.enter_context(turn)

        try:
            return measure(ROWS[name], tools, take_turn)
        except BaseException as error:
            traceback.print_exc()
            return dict.fromkeys(tools, reason(error))
        finally:
            signal.alarm(0)
            gc.collect()
            torch.cuda.empty_cache()
            if not waited:
                ready.wait()


def main() -> None:
    gpu = torch.cuda.is_available()
    on_cpu = [name for name, row in ROWS.items() if WORKLOADS[row.workload].device == "cpu"]
    names = list(ROWS) if gpu else on_cpu
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--patience", type=int, default=300, help="seconds for a peer to get through its compiling")
    parser.add_argument("--out", type=Path, default=Path("outputs/speed"), help="for speed.json, .md and .png")
    options = parser.parse_args()

    machine = {
        "gpu": torch.cuda.get_device_name() if gpu else None,
        "cores": CORES,
        "python": platform.python_version(),
    }
    machine |= {name: version(name) for name in ("torch", "numba")}
    results: dict[str, Any] = {"machine": machine, "window": WINDOW, "rows": {name: {} for name in options.rows}}
    jobs = []
    for name in options.rows:
        tools = tools_of(ROWS[name], options)
        jobs += [(name, [tool]) for tool in tools] if ROWS[name].compiles else [(name, tools)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, card, core = manager.Barrier(len(jobs)), manager.Lock(), manager.Lock()

        def turns(name: str) -> list[Any]:
            return [card] if name not in on_cpu else [core] if ROWS[name].threads == 1 else [core, card]

        running = {
            pool.submit(run_job, name, tools, ready, turns(name), options.patience): name for name, tools in jobs
        }
        for job in as_completed(running):  # saved after each, so that an interrupted run keeps what it has
            results["rows"][running[job]] |= job.result()
            with atomic_path(options.out / "speed.json") as path:
                path.write_text(json.dumps(results, indent=1))
    print(speed_report.write(results, options.out))


if __name__ == "__main__":
    main()
