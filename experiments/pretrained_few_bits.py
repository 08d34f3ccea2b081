"""The second table of `pretrained.py`: 4-bit weights, scored in the simulation."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from language import spread
from pretrained_models import PRETRAINED, Inputs, Task, load, reordered
from pretrained_runs import BATCH, CALIBRATION, DEVICE, DISTIL, Distillation, batches, distil, divergence
from torch import Tensor, nn
from torchvision.transforms import v2

import qat

INPUTS = 1000
WAYS = {
    "GPTQ": ("methods.rounding=nearest", "methods.compensate=true", "methods.compensate_ranges=false"),
    "qat": DISTIL,
    "learned": ("methods.rounding=learned",),
}
RATES = {"resnet18": 2e-4, "lite0": 2e-4, "distilbert": 5e-5, "vit": 5e-5}
ENDS = {"resnet18": ["net.conv1", "net.fc"], "lite0": ["net.conv_stem", "net.classifier"]}  # 8 bits at a4w4
TASKS: dict[str, tuple[Task, Tensor]] = {}  # that this worker has loaded

Rows = dict[str, list[float]]


def config_of(name: str, precision: str, overrides: list[str]) -> qat.QuantConfig:
    rules = []
    if precision == "a4w4":
        rules.append({"match": ENDS[name], "weight": {"bits": 8}, "input_activation": {"bits": 8}})
        rules.append({"match": ["net.global_pool", ENDS[name][1]], "output_activation": {"bits": 8}})
    return qat.get_config({"base": precision, "rules": rules}, overrides=overrides)


@torch.no_grad()
def logits_of(net: nn.Module, task: Task) -> Tensor:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    net.to(DEVICE).eval()
    return torch.cat([net(*batch) for batch in batches(task.test, BATCH, device=DEVICE)]).cpu()


def scores_of(net: nn.Module, task: Task, exact: Tensor) -> list[float]:
    """Points of top-1 over float's, the share of float's predictions, and KL."""

    def share(scores: Tensor, classes: Tensor | None) -> float:
        return 0.0 if classes is None else 100 * (scores.argmax(1) == classes).float().mean().item()

    logits = logits_of(net, task)
    gain = share(logits, task.labels) - share(exact, task.labels)
    return [gain, share(logits, exact.argmax(1)), divergence(logits, exact).item()]


def _shift_and_flip(batch: Inputs) -> Inputs:
    """Resizing would blur the photos, and so change the activations that the ranges learn from."""
    return (v2.RandomHorizontalFlip()(v2.RandomCrop(224, padding=24, padding_mode="reflect")(batch[0])),)


def loaded(name: str, args: argparse.Namespace) -> tuple[Task, Tensor]:
    """The task on the device, with only its first training inputs, and its float logits."""
    task = load(name, args)
    task.model.to(memory_format=torch.channels_last)
    train, test = tuple(part[:INPUTS].to(DEVICE) for part in task.train), tuple(part.to(DEVICE) for part in task.test)
    task = task._replace(train=train, test=test, augment=_shift_and_flip if train[0].ndim == 4 else task.augment)
    return task, logits_of(task.model, task)


def measure(name: str, precision: str, way: str, seed: int, folder: Path, args: argparse.Namespace) -> Rows:
    """The scores after each stage, and the seconds until then."""
    path = folder / name / f"{precision} {way} {seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    torch.set_num_threads(args.threads)
    task, exact = TASKS[name] = TASKS.get(name) or loaded(name, args)
    task, start = reordered(task, seed), time.perf_counter()
    steps = args.steps * (2 if name in ENDS else 1) if way == "qat" else 0
    config = config_of(name, precision, [*WAYS[way], *args.set])
    module, data = Distillation(task, steps, args.rate or RATES[name]), batches(task.train, BATCH, CALIBRATION, DEVICE)

    def after(stage: Callable[..., nn.Module], *arguments: Any) -> list[float]:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        stage(*arguments)
        seconds = time.perf_counter() - start
        return [*scores_of(module.net, task, exact), seconds]

    rows = {f"{way}, calibrated": after(qat.calibrate, qat.prepare(module, config, data[0]), data)}
    if steps:
        rows[f"{way}, trained"] = after(distil, module, task, config, "bf16-mixed" if DEVICE == "cuda" else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows))
    return rows


def main(args: argparse.Namespace, folder: Path) -> None:
    models = [(name, "a8w4") for name in args.models if name in PRETRAINED]
    models += [(name, "a4w4") for name in args.models if name in ENDS]
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        jobs = [
            (model, [pool.submit(measure, *model, way, seed, folder, args) for seed in range(args.seeds)])
            for model in models
            for way in args.ways
        ]
        print(
            "\n| model | precision | way | top-1 over float's | same prediction | KL | seconds |\n" + "|---" * 7 + "|"
        )
        for model, runs in jobs:
            for row in runs[0].result():
                columns = zip(*(run.result()[row] for run in runs), strict=True)
                print(f"| {' | '.join([*model, row, *map(spread, columns, (1, 1, 3, 0))])} |", flush=True)
