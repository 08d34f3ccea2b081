"""What smoothing, clipping, equalization through ReLU6 and rotations are worth, after calibration alone.

    python experiments/transforms.py --photos PHOTOS --sst2 SST2 --wikitext WIKITEXT --fashion FASHION

The data are those of `pretrained.py`, and WIKITEXT has `valid.txt` and `test.txt`. FASHION is the folder of
Fashion-MNIST. All figures are of eval mode. Those on held-out training inputs are for choosing defaults.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import accuracy_runs
import torch
import torch.nn.functional as F
import transformers
from pretrained import BATCH, CALIBRATION, DEVICE, batches, divergence
from pretrained_models import HELD_OUT, PRETRAINED, Inputs, Task, load
from torch import Tensor, nn
from torchvision.models import MobileNetV2

import qat
from qat.tasks.text import TextData

SWITCHES = ("smooth", "clip", "rotate", "equalize")
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = "none,smooth,rotate,rotate+smooth"
# Each is a model, its grids, and the methods of each row.
STUDIES = [
    *(f"{name}:a8w8:none,smooth,clip,smooth+clip" for name in PRETRAINED),
    "vit:a8w8:rotate+smooth",
    "lite0:a8w8-per-tensor:none,equalize",
    "lite0:a8w4-per-tensor:none,equalize,gptq,equalize+gptq",
    "fashion:a8w4-per-tensor:none,equalize,gptq,equalize+gptq",
    *(f"smollm2:{grids}:{TURNS}" for grids in ("a4w4g32", "nvfp4", "mxfp4", "w4g32")),
]


def config_of(grids: str) -> qat.QuantConfig:
    if grids != "a4w4g32":
        name = grids.removesuffix("-per-tensor")
        overrides = ["weight.observer=minmax"] * name.endswith("fp4")  # a search takes minutes on a CPU
        return qat.get_config(name, per_channel=None if name == grids else False, overrides=overrides)
    tokens = {"op": "linear", "input_activation": {"bits": 4, "mapping": "affine", "granularity": "token"}}
    rules = [tokens, {"op": "embedding", "skip": True}, {"match": "*lm_head", "skip": True}]
    weight = {"bits": 4, "mapping": "symmetric", "group_size": 32, "observer": "minmax"}
    return qat.get_config({"name": grids, "weight": weight, "rules": rules})


def switches(row: str) -> list[str]:
    chosen = row.split("+")
    rounding = "compensated" if "gptq" in chosen else "nearest"
    return [*(f"methods.{key}={key in chosen}" for key in SWITCHES), f"methods.rounding={rounding}"]


def variants(model: nn.Module, grids: str, data: list[Inputs], rows: str) -> Iterator[tuple[str, nn.Module, str]]:
    """For each row, such as smooth+clip: the model calibrated with just those methods, and the seconds that took."""
    for row in rows.split(","):
        prepared = qat.prepare(copy.deepcopy(model), qat.get_config(config_of(grids), overrides=switches(row)), data[0])
        start = time.perf_counter()
        qat.calibrate(prepared, data)
        yield row, prepared.eval(), f"{time.perf_counter() - start:.1f} s"


@cache
def task_of(name: str) -> Task:
    return load(name, args)


def cut(inputs: Inputs, count: int | None) -> list[Inputs]:
    """Sentences go by length, and are padded only to the longest of their batch."""
    if len(inputs) == 1:
        return batches(inputs, BATCH, count, DEVICE)
    order = inputs[1][:count].sum(1).argsort(stable=True)
    found = batches(tuple(part[order] for part in inputs), BATCH, None, DEVICE)
    found = [found[index] for index in torch.randperm(len(found), generator=torch.Generator().manual_seed(0))]
    return [(ids[:, : mask.sum(1).max()], mask[:, : mask.sum(1).max()]) for ids, mask in found]


def classify(name: str, grids: str, rows: str) -> Iterator[Sequence[str]]:
    task = task_of(name)
    data = cut(tuple(part[:-HELD_OUT] for part in task.train), args.calibration)
    held_out = tuple(part[-HELD_OUT:] for part in task.train)
    sets = [cut(inputs, args.scored) for inputs in (held_out, task.test)]

    def logits(model: nn.Module) -> list[Tensor]:
        return [torch.cat([model(*batch) for batch in each]) for each in sets]

    exact = logits(task.model.to(DEVICE))
    for row, model, seconds in variants(task.model, grids, data, rows):
        held, test = zip(logits(model), exact, strict=True)
        same = 100 * (test[0].argmax(1) == test[1].argmax(1)).float().mean()
        scores = f"KL {divergence(*test):.4f}, same prediction {same:.1f}"
        if row == "equalize":
            scores += f", KL in float {divergence(logits(qat.remove(model))[1], exact[1]):.1e}"
        yield row, f"KL {divergence(*held):.5f}, logits' MSE {F.mse_loss(*held):.4f}", scores, seconds


@cache
def language_task() -> tuple[nn.Module, dict[str, Tensor]]:
    train, test = (str(args.wikitext / name) for name in ("valid.txt", "test.txt"))
    text = TextData(train, LANGUAGE_MODEL, test=test, sequence_length=256, held_out=0.1)
    text.setup()
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    return model.to(DEVICE), text.sequences


def language(name: str, grids: str, rows: str) -> Iterator[Sequence[str]]:
    model, sequences = language_task()
    data = batches((sequences["train"],), 8, min(args.calibration, 32), DEVICE)

    def perplexity(model: nn.Module, split: str) -> str:
        scored = sequences[split][: args.scored or 96].to(DEVICE)
        total = sum(
            F.cross_entropy(model(part).logits[:, :-1].flatten(0, 1), part[:, 1:].flatten(), reduction="sum")
            for part in scored.split(16)
        )
        return f"perplexity {(total / scored[:, 1:].numel()).exp():.2f}"

    yield "in float", perplexity(model, "val"), perplexity(model, "test"), ""
    for row, prepared, seconds in variants(model, grids, data, rows):
        yield row, perplexity(prepared, "val"), perplexity(prepared, "test"), seconds


def inverted_residuals() -> nn.Module:
    """Five of MobileNetV2's blocks, at half their width."""
    net = MobileNetV2(10, 0.5, [[1, 16, 1, 1], [4, 32, 2, 2], [4, 64, 2, 2]], dropout=0.0)
    net.features[0][0] = nn.Conv2d(1, 16, 3, 2, 1, bias=False)
    net.features[-1] = nn.Sequential(nn.Conv2d(32, 128, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU6())
    net.classifier = nn.Linear(128, 10)
    return net


def fashion(name: str, grids: str, rows: str) -> Iterator[Sequence[str]]:
    """The protocol of `accuracy.py`, from one epoch in float."""
    accuracy_runs.NETWORKS[name] = inverted_residuals

    def accuracies(run: accuracy_runs.Run) -> list[str]:
        with torch.enable_grad():
            found = accuracy_runs.perform(replace(run, splits=("val", "test")), str(args.fashion))
        return [f"accuracy {found['val']:.2f}", f"accuracy {found['test']:.2f}", ""]

    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/float.safetensors"
        yield "in float", *accuracies(accuracy_runs.Run(name, steps=55_000 // 32, lr=1e-2, save_to=file))
        for row in rows.split(","):
            precision = grids.removesuffix("-per-tensor")
            overrides = (f"per_channel={precision == grids}", "weight.mapping=symmetric", *switches(row))
            run = accuracy_runs.Run(name, file, precision, overrides)
            yield row, *accuracies(replace(run, steps=0))
            yield f"{row}, after {run.steps} steps", *accuracies(run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for folder in ("--photos", "--sst2", "--wikitext"):
        parser.add_argument(folder, type=Path, required=True)
    parser.add_argument("--fashion", type=Path, default=Path("data"), help="it is downloaded if absent")
    parser.add_argument("--lite0-weights", type=Path, help="a state dict, in place of timm's download")
    parser.add_argument("--studies", nargs="+", default=STUDIES, help=f"such as {STUDIES[0]}")
    parser.add_argument("--calibration", type=int, default=CALIBRATION, help="inputs; at most 32 of the text")
    parser.add_argument("--scored", type=int, help="inputs of each set")
    args = parser.parse_args(namespace=argparse.Namespace(held_out=False))
    warnings.filterwarnings("ignore", ".*far from its float ones")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    print("| model | grids | methods | held out | test | calibration |\n" + "|---" * 6 + "|")
    for study in args.studies:
        name, grids, rows = study.split(":")
        for cells in {"smollm2": language, "fashion": fashion}.get(name, classify)(name, grids, rows):
            print(f"| {' | '.join([name, grids, *cells])} |", flush=True)
