"""How much of the perplexity that rounding loses does QAT win back, and how much does torchao's?

    python experiments/language.py --model distilbert/distilgpt2 --text valid.txt --test test.txt

Every run starts from the pretrained model, and takes the same batches for the same steps. The learning rate is chosen
first, on the last tenth of --text, which no run trains on. Only the final runs see --test. Needs torchao, and a GPU
unless --steps, --batch-size and --scored are small.
"""

import argparse
import copy
import gc
import json
import logging
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from lightning import Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.pytorch_utils import Conv1D

import qat
from qat.tasks.language import CausalLM
from qat.tasks.text import TextData

Overrides = tuple[str, ...]
Scores = dict[str, float]  # perplexity, by what was measured

IN_TORCHAO = ("w4g32", "w4g128", "w3g32", "w3g128")  # it has neither the half-step shift nor symmetric tokens
RATES = (5e-5, 1e-4, 2e-4, 4e-4, 8e-4)
SEARCH_SEED, SEEDS = 0, (1, 2, 3)
LEAST_GAIN = 0.002  # the share of the perplexity that a method must save to be worth its cost

# Its scales are positive. Compensation is GPTQ alone.
LIKE_TORCHAO = ("weight.mapping=symmetric", "methods.compensate_ranges=false", "methods.rounding=nearest")

# Spelled out, so that the search does not depend on what the presets took from it.
PLAIN = (
    *LIKE_TORCHAO,
    "weight.observer=minmax",
    "weight.learned=false",
    "methods.range_lr_decay=0",
    "methods.oscillation=none",
    "methods.dampening=0.1",
    "methods.distill=0",
    "methods.compensate=false",
    "methods.quantized_share=1",
    "schedule.start=0",
    "schedule.compensate=null",
)
LEARNED = ("weight.observer=mse", "weight.learned=true")
RANGES = (
    (),
    ("weight.learned=true", "methods.range_lr=1e-3"),
    *((*LEARNED, f"methods.range_lr={rate}") for rate in ("3e-4", "1e-3", "3e-3", "1e-2")),
)
METHODS = (
    ("methods.oscillation=freeze",),
    ("methods.oscillation=dampen",),
    ("methods.quantized_share=0.5",),
    ("methods.distill=0.5",),
    ("schedule.start=0.5",),
    ("schedule.start=0.7", "methods.distill=3"),
    ("methods.compensate=true",),
    *((f"schedule.compensate={point}",) for point in (0.7, 0.85, 1.0)),
)
CALIBRATIONS = {
    "rounded to min-max ranges": (),
    "calibrated": ("weight.observer=mse",),
    "calibrated with compensation": ("weight.observer=mse", "methods.compensate=true"),
}


@dataclass(frozen=True)
class Setup:
    model: str
    text: str
    test: str
    steps: int
    batch_size: int
    sequence_length: int
    scored: int | None
    backend: str


@dataclass(frozen=True)
class Run:
    tool: str  # float, torchao, qat with the preset, or search, which is qat from PLAIN
    lr: float
    seed: int = SEARCH_SEED
    precision: str = "w4g32"
    overrides: Overrides = ()
    rounded_to: tuple[str, ...] = ()  # precisions that a float run is also measured at, in each way of CALIBRATIONS


@cache
def sequences(setup: Setup) -> dict[str, Tensor]:
    data = TextData(setup.text, setup.model, test=setup.test, sequence_length=setup.sequence_length, held_out=0.1)
    data.setup()
    return data.sequences


@torch.no_grad()
def perplexity(task: CausalLM, rows: Tensor) -> float:
    """What the task logs, without its metric's waits for the GPU, which are long where many runs share one."""
    total = torch.zeros((), dtype=torch.float64, device=task.device)
    for batch in rows.to(task.device).split(32 if task.device.type == "cuda" else 2):
        targets = F.pad(batch[:, 1:], (0, 1), value=-100)
        total += F.cross_entropy(task(batch).flatten(0, 1), targets.flatten(), reduction="sum")
    return (total / rows[:, 1:].numel()).exp().item()


def add_torchao(network: nn.Module, precision: str) -> None:
    """torchao's QAT on the same grid and layers. It knows only nn.Linear, so GPT-2's layers become that first."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    for path, layer in list(network.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
            network.set_submodule(path, linear)
    spec = qat.get_config(precision).weight
    assert spec is not None
    grid = IntxFakeQuantizeConfig(getattr(torch, f"int{spec.bits}"), group_size=spec.group_size, is_symmetric=True)
    quantize_(
        network,
        QATConfig(weight_config=grid, step="prepare"),
        filter_fn=lambda module, path: isinstance(module, nn.Linear) and not path.endswith("lm_head"),
    )


def perform(setup: Setup, run: Run) -> Scores:
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", qat.QatWarning)
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("high")
    qat.set_backend(setup.backend)
    gc.collect()  # the worker's last model
    torch.cuda.empty_cache()
    rows = sequences(setup)

    seed_everything(run.seed, verbose=False)
    task = CausalLM(setup.model, lr=run.lr)
    if run.tool == "torchao":
        add_torchao(task.network, run.precision)
    overrides = [*PLAIN, *run.overrides] if run.tool == "search" else run.overrides
    config = None if run.tool in ("float", "torchao") else qat.get_config(run.precision, overrides=overrides)
    trainer = Trainer(
        max_steps=setup.steps,
        devices=1,
        callbacks=[qat.QuantizationAwareTraining(config)] if config else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    # The order is fixed beforehand, so that calibration, which also reads batches, cannot change it.
    order = torch.Generator().manual_seed(run.seed)
    epochs = setup.steps * setup.batch_size // len(rows["train"]) + 1
    shuffled: Any = torch.cat(
        [rows["train"][torch.randperm(len(rows["train"]), generator=order)] for _ in range(epochs)]
    )
    seed_everything(run.seed, verbose=False)
    trainer.fit(task, DataLoader(shuffled, setup.batch_size))

    task.to(trainer.strategy.root_device).eval().zero_grad()
    task.trainer = None  # or a copy of the task would take the optimizer along
    scored = rows["val" if run.seed == SEARCH_SEED else "test"]
    scored = scored[torch.randperm(len(scored), generator=order)[: setup.scored]]
    scores = {"trained": perplexity(task, scored)}
    batches = shuffled.to(task.device).split(setup.batch_size)
    for precision in run.rounded_to:
        for name, changes in CALIBRATIONS.items():
            config = qat.get_config(precision, overrides=[*PLAIN, *changes])
            count = config.schedule.calibration_batches if config.methods.compensate else 1
            twin = qat.prepare(copy.deepcopy(task), config, batches[0])
            scores[f"{name} {precision}"] = perplexity(qat.calibrate(twin, batches[:count]), scored)
    return scores


class Runner:
    """Runs in parallel, and keeps each result as it comes, so that a second call does only what is left."""

    def __init__(self, setup: Setup, file: Path, pool: ProcessPoolExecutor) -> None:
        self.setup, self.file, self.pool = setup, file, pool
        self.start = time.monotonic()
        lines = file.read_text().splitlines() if file.exists() else []
        self.done: dict[str, Scores] = {json.dumps(row["run"]): row["scores"] for row in map(json.loads, lines)}

    def key(self, run: Run) -> str:
        return json.dumps({**asdict(self.setup), **asdict(run)})

    def finish(self, runs: Iterable[Run]) -> None:
        left = [run for run in dict.fromkeys(runs) if self.key(run) not in self.done]
        futures = {self.pool.submit(perform, self.setup, run): run for run in left}
        for future in as_completed(futures):
            run = futures[future]
            if error := future.exception():
                logging.error("%s failed", run, exc_info=error)
                continue
            scores = self.done[self.key(run)] = future.result()
            with self.file.open("a") as file:
                print(json.dumps({"run": json.loads(self.key(run)), "scores": scores}), file=file)
            print(f"{time.monotonic() - self.start:4.0f} s  {describe(run)}: {self.held_out(run):.3f}", flush=True)

    def held_out(self, run: Run) -> float:
        """Infinite for a run that failed."""
        return self.done[self.key(run)]["trained"] if self.key(run) in self.done else torch.inf

    def tested(self, run: Run, measured: str = "trained") -> list[float]:
        """One value for each seed, or nothing if a seed's run failed."""
        keys = [self.key(replace(run, seed=seed)) for seed in SEEDS]
        return [self.done[key][measured] for key in keys] if all(key in self.done for key in keys) else []


def describe(run: Run) -> str:
    parts = [run.tool, *([] if run.tool == "float" else [run.precision]), f"lr={run.lr:g}", *run.overrides]
    return " ".join(parts)


def best_float(runner: Runner, rates: Sequence[float]) -> Run:
    floats = [Run("float", rate) for rate in rates]
    if len(floats) > 1:
        runner.finish(floats)
        show(runner, floats)
    return min(floats, key=runner.held_out)


def show(runner: Runner, runs: Iterable[Run]) -> None:
    print("\n| run | held-out perplexity |\n|---|---|")
    for run in runs:
        print(f"| {describe(run)} | {runner.held_out(run):.2f} |")


def search(runner: Runner, control: Run) -> None:
    """What the presets' settings come from. The second round builds on the first one's best."""
    ranges = [Run("search", control.lr, overrides=overrides) for overrides in RANGES]
    runner.finish(ranges)
    base = min(ranges, key=runner.held_out)

    methods = [replace(base, overrides=(*base.overrides, *overrides)) for overrides in METHODS]
    runner.finish(methods)
    best = min(methods, key=runner.held_out)
    ours = best if runner.held_out(best) < (1 - LEAST_GAIN) * runner.held_out(base) else base

    show(runner, (*ranges, *methods))
    print(f"\nBest: {describe(ours)}\n", flush=True)


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}" if values else ""


def compare(runner: Runner, control: Run, precisions: Sequence[str], overrides: Overrides) -> None:
    control = replace(control, rounded_to=tuple(precisions))
    tables: dict[str, dict[str, Run]] = {name: {} for name in precisions}
    for name, rows in tables.items():
        preset = Run("qat", control.lr, precision=name, overrides=overrides)
        if name in IN_TORCHAO:
            rows["torchao"] = Run("torchao", control.lr, precision=name)
        if qat.get_config(name, overrides=overrides).schedule.compensate is not None:
            rows["qat, quantized in every step"] = replace(preset, overrides=(*overrides, "schedule.compensate=null"))
        rows["qat"] = preset
    runs = [control, *(run for rows in tables.values() for run in rows.values())]
    runner.finish(replace(run, seed=seed) for run in runs for seed in SEEDS)

    for name, rows in tables.items():
        results = {f"that model, {way}": runner.tested(control, f"{way} {name}") for way in CALIBRATIONS}
        floats, rounded = runner.tested(control), next(iter(results.values()))
        print(f"\n| {name} | test perplexity | won back, % |\n|---|---|---|\n| float | {spread(floats)} | |")
        for row, values in (results | {row: runner.tested(run) for row, run in rows.items()}).items():
            shares = [100 * (r - q) / (r - f) for f, r, q in zip(floats, rounded, values, strict=False)]
            print(f"| {row} | {spread(values)} | {spread(shares, 0)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", required=True, help="the text file to train and to choose settings on")
    parser.add_argument("--test", required=True, help="the text file to measure on")
    parser.add_argument("--precisions", nargs="+", default=["w4g32"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--sequence-length", type=int, default=256)
    parser.add_argument("--scored", type=int, help="score each seed on so many random sequences, not on all")
    parser.add_argument("--rates", "--lr", type=float, nargs="+", default=RATES, help="all take float's best one")
    parser.add_argument("--search", action="store_true", help="also try other settings of qat, on held-out text")
    parser.add_argument("--overrides", nargs="*", default=LIKE_TORCHAO, help="of the presets")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--workers", type=int, default=8, help="runs at once; each takes about 7 GB with distilgpt2")
    parser.add_argument("--results", type=Path, default=Path("outputs/language.jsonl"))
    arguments = vars(parser.parse_args())
    results, workers, precisions = map(arguments.pop, ("results", "workers", "precisions"))
    rates, searches, overrides = map(arguments.pop, ("rates", "search", "overrides"))
    for text in (arguments["text"], arguments["test"]):
        if not Path(text).is_file():
            parser.error(f"there is no file {text}")
    results.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        runner = Runner(Setup(**arguments), results, pool)
        control = best_float(runner, rates)
        if searches:
            search(runner, control)
        compare(runner, control, precisions, tuple(overrides))


if __name__ == "__main__":
    main()
