"""What smoothing, clipping, equalization through ReLU6 and rotations are worth, after calibration alone.

    python experiments/transforms.py --photos PHOTOS --sst2 SST2 --wikitext WIKITEXT

The data are those of `pretrained.py`, and WIKITEXT has `valid.txt` and `test.txt`. All figures are of eval mode.
"""

from __future__ import annotations

import argparse
import copy
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pretrained
import torch
import torch.nn.functional as F
import transformers
from pretrained import BATCH, DEVICE, batches, divergence
from pretrained_models import PRETRAINED, Inputs, load
from torch import Tensor, nn

import qat
from qat.tasks.text import TextData

SWITCHES = ("smooth", "clip", "rotate", "equalize", "compensate")
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS_ONLY = [{"op": "embedding", "skip": True}, {"match": "*lm_head", "skip": True}]


def per_token(bits: int) -> qat.QuantConfig:
    rule = {"op": "linear", "input_activation": {"bits": bits, "mapping": "affine", "granularity": "token"}}
    weight = {"bits": 4, "mapping": "symmetric", "group_size": 32, "observer": "minmax"}
    return qat.get_config({"name": f"a{bits}w4g32", "weight": weight, "rules": [rule, *LAYERS_ONLY]})


def variants(
    model: nn.Module, config: qat.QuantConfig, data: list[Inputs], rows: Sequence[str]
) -> Iterator[tuple[str, nn.Module, float]]:
    """For each row, such as "smooth+clip": the model calibrated with just those methods, and the seconds it took."""
    for row in rows:
        switches = [f"methods.{key}={key in row.split('+')}" for key in SWITCHES]
        prepared = qat.prepare(copy.deepcopy(model), qat.get_config(config, overrides=switches), data[0])
        start = time.perf_counter()
        qat.calibrate(prepared, data)
        yield row, prepared.eval(), time.perf_counter() - start


def classify(name: str, studies: list[tuple[qat.QuantConfig, Sequence[str]]], args: argparse.Namespace) -> None:
    task = load(name, args)
    data, test = batches(task.train, BATCH, args.calibration, DEVICE), batches(task.test, BATCH, args.scored, DEVICE)

    def logits(model: nn.Module) -> Tensor:
        return torch.cat([model(*batch) for batch in test])

    exact = logits(task.model.to(DEVICE))
    for config, rows in studies:
        for row, model, seconds in variants(task.model, config, data, args.rows or rows):
            found = logits(model)
            cells = [name, config.name, row, f"{100 * (found.argmax(1) == exact.argmax(1)).float().mean():.1f}"]
            cells += [f"{divergence(found, exact):.4f}", f"{(found - exact).square().mean():.4f}"]
            cells.append(f"{divergence(logits(qat.remove(model)), exact):.1e}" if row == "equalize" else "")
            print(f"| {' | '.join(cells)} | {seconds:.1f} |", flush=True)


def classifiers(args: argparse.Namespace) -> None:
    print(
        "| model | grids | methods | same prediction | KL | logits' MSE | KL in float | seconds |\n" + "|---" * 8 + "|"
    )
    for name in args.models:
        studies = []
        if "a8w8" in args.studies:
            rows = ["none", "smooth", "clip", "smooth+clip", *["rotate", "rotate+smooth+clip"] * (name == "vit")]
            studies.append((qat.get_config("a8w8"), rows))
        if "relu6" in args.studies and name == "lite0":
            for bits in (8, 4):
                config = qat.get_config(f"a8w{bits}", per_channel=False, overrides=[f"name=a8w{bits} per tensor"])
                studies.append((config, ["none", "equalize", *["compensate", "equalize+compensate"] * (bits == 4)]))
        if studies:
            classify(name, studies, args)


def language(args: argparse.Namespace) -> None:
    files = (str(args.wikitext / name) for name in ("valid.txt", "test.txt"))
    text = TextData(next(files), LANGUAGE_MODEL, test=next(files), sequence_length=256, held_out=0.1)
    text.setup()
    scored = text.sequences["val" if args.held_out else "test"][: args.scored or 128].to(DEVICE)
    data = batches((text.sequences["train"],), 4, min(args.calibration, 32), DEVICE)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())

    def perplexity(model: nn.Module) -> float:
        losses = [F.cross_entropy(model(rows).logits[:, :-1].mT, rows[:, 1:]) * len(rows) for rows in scored.split(8)]
        return float((sum(losses) / len(scored)).exp())

    print("| grids | methods | perplexity | seconds |\n|---|---|---|---|")
    print(f"| float | | {perplexity(model.to(DEVICE)):.2f} | |")
    for name in args.grids:
        config = per_token(int(name[1:])) if name in ("a4", "a8") else qat.get_config(name)
        for row, prepared, seconds in variants(
            model, config, data, args.rows or ["none", "smooth", "rotate", "rotate+smooth"]
        ):
            print(f"| {config.name} | {row} | {perplexity(prepared):.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = pretrained.arguments()
    parser.description = __doc__
    parser.set_defaults(models=list(PRETRAINED))
    parser.add_argument("--wikitext", type=Path)
    parser.add_argument("--studies", nargs="+", default=["a8w8", "relu6", "language"])
    parser.add_argument("--grids", nargs="+", default=["a4", "nvfp4", "mxfp4"], help="presets; a4 and a8 are per token")
    parser.add_argument("--rows", nargs="+", help="such as smooth+clip, in place of each study's own")
    parser.add_argument("--calibration", type=int, default=pretrained.CALIBRATION)
    parser.add_argument("--scored", type=int)
    given = parser.parse_args()
    warnings.filterwarnings("ignore", ".*far from its float ones")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    classifiers(given)
    if "language" in given.studies:
        language(given)
