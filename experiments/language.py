"""How much of the perplexity that rounding loses does qat win back, and how much do GPTQ and torchao's QAT?

    python experiments/language.py --wikitext FOLDER --precisions w4g32 nvfp4 'nvfp4 methods.rotate=true'

FOLDER has `valid.txt`, to train on, and `test.txt`. Every run starts from the pretrained model, and takes the same
batches for the same steps. The seed 0 is scored on the last tenth of `valid.txt`, which no run trains on: choose
settings with that. Needs torchao, and a GPU unless --steps, --batch-size and --scored are small.
"""

import argparse
import copy
import gc
import json
import logging
import multiprocessing
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from lightning import Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader

import qat
from qat.tasks.language import CausalLM
from qat.tasks.text import TextData

Scores = dict[str, float]  # perplexity, by what was measured

HELD_OUT_SEED = 0
PRECISIONS = ("w4g32", "w3g32", "w2g32")
_PLAIN = (
    "weight.mapping=symmetric",
    "methods.compensate_ranges=false",
    "methods.rounding=nearest",
    "methods.smooth=false",
)
# Of the float model after its fine-tuning. The first is what the others win back from.
CALIBRATIONS = {
    "min-max rounding": (*_PLAIN, "weight.observer=minmax", "weight.learned=false"),
    "GPTQ": (*_PLAIN, "methods.compensate=true"),
    "qat, calibration alone": (),
}


@dataclass(frozen=True)
class Setup:
    wikitext: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 125
    batch_size: int = 8
    sequence_length: int = 256
    scored: int = 400
    lr: float = 1e-4


@dataclass(frozen=True)
class Run:
    tool: str  # float, torchao or qat
    precision: str  # a preset and any overrides. A float run is measured at it too, in each way of CALIBRATIONS
    seed: int = HELD_OUT_SEED


def config_of(precision: str, *overrides: str) -> qat.QuantConfig:
    name, *own = precision.split()
    return qat.get_config(name, overrides=[*own, *overrides])


@cache
def sequences(setup: Setup) -> dict[str, Tensor]:
    train, test = (f"{setup.wikitext}/{name}.txt" for name in ("valid", "test"))
    data = TextData(train, setup.model, test=test, sequence_length=setup.sequence_length, held_out=0.1)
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
    """torchao's QAT on the same layers. It has no half-step grid, so its 2 bits get zero points as well."""
    from torchao.prototype.qat import mx, nvfp4
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    def product(x: Any, weight: Any, op: None, bias: Tensor | None) -> Tensor:
        return F.linear(x.dequantize(x.orig_dtype), weight.t().dequantize(weight.orig_dtype), bias)

    if precision == "nvfp4":
        mock.patch.object(nvfp4, "_addmm_nvfp4_dispatch", product).start()  # its own needs a Blackwell GPU
        inputs = weights = nvfp4.NVFP4FakeQuantizeConfig()
    elif precision == "mxfp4":
        inputs = weights = mx.MXFakeQuantizeConfig(torch.float4_e2m1fn_x2)
    else:
        spec, inputs = qat.get_config(precision).weight, None
        dtype = getattr(torch, f"int{spec.bits}")
        weights = IntxFakeQuantizeConfig(dtype, group_size=spec.group_size, is_symmetric=spec.bits > 2)
    quantize_(
        network,
        QATConfig(activation_config=inputs, weight_config=weights, step="prepare"),
        filter_fn=lambda module, path: isinstance(module, nn.Linear) and not path.endswith("lm_head"),
    )


def trained(setup: Setup, tool: str, precision: str, seed: int) -> tuple[CausalLM, Sequence[Tensor]]:
    """The model and its batches."""
    rows = sequences(setup)["train"]
    seed_everything(seed, verbose=False)
    task = CausalLM(setup.model, lr=setup.lr)
    if tool == "torchao":
        add_torchao(task.network, precision)
    callbacks = [qat.QuantizationAwareTraining(config_of(precision))] if tool == "qat" else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(max_steps=setup.steps, devices=1, callbacks=callbacks, limit_val_batches=0, **quiet)
    # The order is fixed beforehand, so that calibration, which also reads batches, cannot change it.
    order, epochs = torch.Generator().manual_seed(seed), setup.steps * setup.batch_size // len(rows) + 1
    shuffled: Any = torch.cat([rows[torch.randperm(len(rows), generator=order)] for _ in range(epochs)])
    shuffled = shuffled.to(trainer.strategy.root_device)
    seed_everything(seed, verbose=False)
    trainer.fit(task, DataLoader(shuffled, setup.batch_size))
    task.to(trainer.strategy.root_device).eval().zero_grad()
    task.trainer = None  # or a copy of the task would take the optimizer along
    return task, shuffled.split(setup.batch_size)


trained_once = cache(trained)


def perform(setup: Setup, run: Run) -> Scores:
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", qat.QatWarning)
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("high")
    gc.collect()  # the worker's last model
    torch.cuda.empty_cache()
    rows = sequences(setup)["val" if run.seed == HELD_OUT_SEED else "test"]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: setup.scored]]
    if run.tool != "float":
        return {run.tool: perplexity(trained(setup, run.tool, run.precision, run.seed)[0], rows)}
    task, batches = trained_once(setup, "float", "", run.seed)
    scores = {"float": perplexity(task, rows)}
    for name, overrides in CALIBRATIONS.items():
        config = config_of(run.precision, *overrides)
        twin = qat.prepare(copy.deepcopy(task), config, batches[0])
        scores[name] = perplexity(qat.calibrate(twin, batches[: config.schedule.calibration_batches]), rows)
    return scores


def runs_of(precision: str) -> list[Run]:
    name, *overrides = precision.split()
    has_rival = name in ("nvfp4", "mxfp4") or name.startswith("w")
    return [Run("float", name), *[Run("torchao", name)] * has_rival, Run("qat", " ".join([name, *overrides]))]


def key_of(setup: Setup, run: Run) -> str:
    return json.dumps({**asdict(setup), **asdict(run)})


def finish(setup: Setup, runs: Iterable[Run], file: Path, workers: int) -> dict[str, Scores]:
    """Keeps each result as it comes, so that a second call does only what is left."""
    file.parent.mkdir(parents=True, exist_ok=True)
    done = dict(map(json.loads, file.read_text().splitlines() if file.exists() else []))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        left = {key_of(setup, run): run for run in runs if key_of(setup, run) not in done}
        futures = {pool.submit(perform, setup, run): key for key, run in left.items()}
        for future in as_completed(futures):
            done[futures[future]] = future.result()
            with file.open("a") as kept:
                print(json.dumps([futures[future], future.result()]), file=kept)
    return done


def spread(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def compare(setup: Setup, precisions: Sequence[str], seeds: Sequence[int], file: Path, workers: int) -> Iterator[str]:
    """The lines of a table."""
    runs = [replace(run, seed=seed) for seed in seeds for precision in precisions for run in runs_of(precision)]
    done = finish(setup, runs, file, workers)
    yield "| precision | way | perplexity | won back, % |\n|---|---|---|---|"
    for precision in precisions:
        by_seed = [[done[key_of(setup, replace(run, seed=seed))] for run in runs_of(precision)] for seed in seeds]
        scores = [{way: value for part in parts for way, value in part.items()} for parts in by_seed]
        lost = [each[next(iter(CALIBRATIONS))] - each["float"] for each in scores]
        for way in scores[0]:
            shares = [100 * (1 - (each[way] - each["float"]) / loss) for each, loss in zip(scores, lost, strict=True)]
            yield f"| {precision} | {way} | {spread([each[way] for each in scores], 2)} | {spread(shares, 0)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wikitext", required=True)
    for name, default in list(asdict(Setup("")).items())[1:]:
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, help="each may have overrides, for qat's run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--workers", type=int, default=4, help="runs at once")
    parser.add_argument("--results", type=Path, default=Path("outputs/language.jsonl"))
    arguments = vars(parser.parse_args())
    given = [arguments.pop(name) for name in ("precisions", "seeds", "results", "workers")]
    print(*compare(Setup(**arguments), *given), sep="\n")


if __name__ == "__main__":
    main()
