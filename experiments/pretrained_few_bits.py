"""The second table of `pretrained.py`: 4-bit weights, scored in the simulation. A seed orders the training inputs."""

from __future__ import annotations

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from language import spread
from pretrained_models import PRETRAINED, Task, load
from pretrained_runs import BATCH, DEVICE, DISTIL, batches, calibrate, distil, divergence
from torch import Tensor, nn

import qat

CALIBRATIONS = {
    "GPTQ": ("methods.rounding=nearest", "methods.compensate=true", "methods.compensate_ranges=false"),
    "calibrated": (),
    "learned": ("methods.rounding=learned",),
}
WAYS = [*CALIBRATIONS, "trained"]
RATES = {"resnet18": 2e-4, "lite0": 2e-4, "distilbert": 1e-5, "vit": 1e-5}
ENDS = {"resnet18": ("conv1", "fc"), "lite0": ("conv_stem", "classifier")}  # which keep 8 bits at a4w4
TASKS: dict[str, Task] = {}  # that this worker has loaded


def config_of(name: str, precision: str, overrides: list[str], prefix: str = "") -> qat.QuantConfig:
    rules = []
    if precision == "a4w4":
        first, last = (prefix + path for path in ENDS[name])
        rules.append({"match": [first, last], "weight": {"bits": 8}, "input_activation": {"bits": 8}})
        rules.append({"match": last, "output_activation": {"bits": 8}})
    return qat.get_config({"base": precision, "rules": rules}, overrides=overrides)


@torch.no_grad()
def logits_of(net: nn.Module, task: Task) -> Tensor:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    net.to(DEVICE).eval()
    return torch.cat([net(*batch) for batch in batches(task.test, BATCH, device=DEVICE)]).cpu()


def measure(name: str, precision: str, way: str, seed: int, folder: Path, args: argparse.Namespace) -> list[float]:
    """Points of top-1 over float's, the share of float's predictions, KL, and seconds."""
    path = folder / name / f"{precision} {way} {seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    task = TASKS[name] = TASKS.get(name) or load(name, args)
    torch.manual_seed(seed)
    order, start = torch.randperm(len(task.train[0])), time.perf_counter()
    task = task._replace(train=tuple(part[order] for part in task.train))
    if way == "trained":
        config = config_of(name, precision, [*DISTIL, *args.set], "net.")
        net = distil(task, config, args.steps * (2 if name in ENDS else 1), args.rate or RATES[name])
    else:
        net = calibrate(task, config_of(name, precision, [*CALIBRATIONS[way], *args.set]))
    seconds = time.perf_counter() - start
    logits, exact = logits_of(net, task), logits_of(task.model, task)

    def share(scores: Tensor, classes: Tensor | None) -> float:
        return 0.0 if classes is None else 100 * (scores.argmax(1) == classes).float().mean().item()

    gain = share(logits, task.labels) - share(exact, task.labels)
    figures = [gain, share(logits, exact.argmax(1)), divergence(logits, exact).item(), seconds]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures))
    return figures


def main(args: argparse.Namespace, folder: Path) -> None:
    ways = [way for way in args.ways if way != "trained" or args.steps]
    models = [(name, "a8w4") for name in args.models if name in PRETRAINED]
    models += [(name, "a4w4") for name in args.models if name in ENDS]
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        jobs = {
            (*model, way): [pool.submit(measure, *model, way, seed, folder, args) for seed in range(args.seeds)]
            for model in models
            for way in ways
        }
        print(
            "\n| model | precision | way | top-1 over float's | same prediction | KL | seconds |\n" + "|---" * 7 + "|"
        )
        for row, runs in jobs.items():
            columns = zip(*(run.result() for run in runs), strict=True)
            print(f"| {' | '.join([*row, *map(spread, columns, (1, 1, 3, 0))])} |", flush=True)
