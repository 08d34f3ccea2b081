"""Pretrained models at default settings, measured on their files in ONNX Runtime, beside two other tools.

A second table has them at 4 bits, in the simulation, and a third has SmolLM2 at 4, 3 and 2 bits.

    python experiments/pretrained.py --photos PHOTOS --sst2 SST2 --wikitext WIKITEXT

PHOTOS has the folders `train` and `test`, where a test photo's name is its ImageNet class. SST2 has `train.tsv` and
`dev.tsv`, and WIKITEXT `valid.txt` and `test.txt`. It needs `pip install nncf torchao`, and a GPU for the training.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")  # no telemetry

import language
import pretrained_few_bits
import torch
from pretrained_models import PRETRAINED, TIMED_ONLY, Inputs, Task, load, reordered
from pretrained_runs import BATCH, CALIBRATION, DEVICE, DISTIL, Distillation, batches, calibrate, distil, divergence
from torch import Tensor

import qat
from qat.export import load_runner
from qat.export.speed import median_seconds

RATES = {"resnet18": 2e-5, "lite0": 2e-5, "distilbert": 2e-6, "vit": 2e-6}
FEW_BITS = {"resnet18": "a8w4", "distilbert": "w4g32"}
TRANSFORMERS = ("distilbert", "vit")
TABLES = ("files", "few-bits", "language")

Maker = Callable[[str, Task, Path, argparse.Namespace], None]


def example(task: Task, size: int = 2) -> Inputs:
    return tuple(part[:size] for part in task.train)


def in_float(name: str, task: Task, path: Path, args: argparse.Namespace) -> None:
    shapes = [{0: "batch"} for _ in task.train]
    torch.onnx.export(task.model, example(task), path, dynamic_shapes=shapes, external_data=False, verbose=False)


def calibrated(precision: str, name: str, task: Task, path: Path, args: argparse.Namespace) -> None:
    qat.export(calibrate(task, qat.get_config(precision, overrides=args.set)), path, example(task))


def trained(name: str, task: Task, path: Path, args: argparse.Namespace) -> None:
    module = Distillation(task, args.steps, args.rate or RATES[name])
    qat.export(distil(module, task, qat.get_config("a8w8", overrides=[*DISTIL, *args.set])), path, example(task))


def feeds(task: Task, path: Path, size: int) -> list[dict]:
    import onnx

    names = [value.name for value in onnx.load(path).graph.input]
    return [dict(zip(names, map(Tensor.numpy, each), strict=True)) for each in batches(task.train, size, CALIBRATION)]


def with_quantize_static(name: str, task: Task, path: Path, args: argparse.Namespace) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(data, None)

    source = path.with_stem("float")
    data = iter(feeds(task, source, 8))
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    if name in TRANSFORMERS:  # by default it also rounds the masked scores and the residual stream
        options["op_types_to_quantize"] = ["MatMul", "Gemm"]
        options["extra_options"] = {"MatMulConstBOnly": True}
    quantization.quantize_static(source, path, Reader(), **options)


def with_nncf(name: str, task: Task, path: Path, args: argparse.Namespace) -> None:
    import nncf
    import onnx

    source = path.with_stem("float")
    kind = nncf.ModelType.TRANSFORMER if name in TRANSFORMERS else None
    data = nncf.Dataset(feeds(task, source, 1))
    onnx.save(nncf.quantize(onnx.load(source), data, subset_size=CALIBRATION, model_type=kind), path)


def makers(name: str, args: argparse.Namespace) -> dict[str, Maker]:
    found: dict[str, Maker] = {"float": in_float, "qat calibrated": partial(calibrated, "a8w8")}
    if name in PRETRAINED and args.steps:
        found["qat trained"] = trained
    if name in FEW_BITS:
        found[f"qat {FEW_BITS[name]}"] = partial(calibrated, FEW_BITS[name])
    found["quantize_static"] = with_quantize_static
    return {**found, "NNCF": with_nncf} if name in PRETRAINED else found


def paths(name: str, tool: str, folder: Path, args: argparse.Namespace) -> list[Path]:
    """A file for each seed, where that changes a score."""
    if tool == "float" or name in TIMED_ONLY:
        return [folder / name / f"{tool}.onnx"]
    return [folder / name / f"{tool} {seed}.onnx" for seed in range(args.seeds)]


def make(name: str, tool: str, seed: int, path: Path, args: argparse.Namespace, scored: bool = True) -> None:
    """Write one file and, beside it, its logits on the test set, the labels, and one input to time it on."""
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tool == "qat trained"
    task = reordered(load(name, args), seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        makers(name, args)[tool](name, task, path, args)
    if not scored:
        return
    runner = load_runner(path)
    logits = torch.cat([runner(*batch)[0] for batch in batches(task.test, 8)]) if name in PRETRAINED else None
    torch.save((logits, task.labels, [part.clone() for part in example(task, 1)]), path.with_suffix(".pt"))


def scores(runs: list[Tensor], exact: Tensor, labels: Tensor | None) -> list[str]:
    """Top-1, the share of float's predictions, and KL, over the logits of each seed."""

    def share(classes: Tensor) -> str:
        return language.spread([100 * (logits.argmax(1) == classes).float().mean().item() for logits in runs], 1)

    divergences = language.spread([divergence(logits, exact).item() for logits in runs], 4)
    return ["" if labels is None else share(labels), share(exact.argmax(1)), divergences]


def main(args: argparse.Namespace, folder: Path) -> None:
    files = [(name, tool) for name in args.models for tool in makers(name, args)]
    if args.train_only:
        rounds = [[(name, tool, True) for name, tool in files if tool == "qat trained"]]
    else:  # the other tools start from the float file
        rounds = [[(name, "float", False) for name in args.models], [(name, tool, True) for name, tool in files]]
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for each in rounds:
            jobs = [
                pool.submit(make, name, tool, seed, path, args, scored)
                for name, tool, scored in each
                for seed, path in enumerate(paths(name, tool, folder, args))
                if not path.with_suffix(".pt").exists()
            ]
            for job in jobs:
                job.result()
    if not args.train_only:
        print_table(args, folder)


def print_table(args: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    print("| model | file | top-1 | same prediction | KL | time over float's |\n|---|---|---|---|---|---|")
    for name in args.models:
        files = {tool: paths(name, tool, folder, args) for tool in makers(name, args)}
        exact, labels, inputs = torch.load(files["float"][0].with_suffix(".pt"))
        seconds = median_seconds([partial(load_runner(first), *inputs) for first, *_ in files.values()], 8)
        for tool, own in zip(files, seconds, strict=True):
            runs = [torch.load(path.with_suffix(".pt"))[0] for path in files[tool]]
            cells = scores(runs, exact, labels) if name in PRETRAINED else ["", "", ""]
            print(f"| {' | '.join([name, tool, *cells])} | {own / seconds[0]:.2f} |", flush=True)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--sst2", type=Path, required=True)
    parser.add_argument("--wikitext", help="without it, the language model is left out")
    parser.add_argument("--lite0-weights", type=Path, help="a state dict, in place of timm's download")
    parser.add_argument("--models", nargs="+", default=[*PRETRAINED, *TIMED_ONLY], choices=[*PRETRAINED, *TIMED_ONLY])
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument(
        "--steps", type=int, default=500, help=f"of {BATCH} inputs on {DEVICE}; twice as many for a conv net at 4 bits"
    )
    parser.add_argument("--seeds", type=int, default=3, help="of each row; a seed orders the training inputs")
    parser.add_argument(
        "--ways",
        nargs="+",
        default=["GPTQ", "qat"],
        choices=pretrained_few_bits.WAYS,
        help="of rounding at 4 bits; only qat's default is then trained",
    )
    parser.add_argument("--rate", type=float, help="Adam's, in place of each model's own")
    parser.add_argument(
        "--held-out", action="store_true", help="score on training inputs set aside, to choose settings"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of qat's config")
    parser.add_argument("--jobs", type=int, default=1, help="files made at once")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each job")
    parser.add_argument("--keep", type=Path, help="a folder for the files; those that it holds are not made again")
    parser.add_argument("--train-only", action="store_true", help="make only the files that need a GPU, for --keep")
    return parser


if __name__ == "__main__":
    given = arguments().parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if "files" in given.tables:
            main(given, given.keep or Path(temporary))
        if "few-bits" in given.tables:
            pretrained_few_bits.main(given, given.keep or Path(temporary))
        if "language" in given.tables and given.wikitext:
            kept = (given.keep or Path(temporary)) / "language.jsonl"
            seeds = [language.HELD_OUT_SEED] if given.held_out else range(1, given.seeds + 1)
            lines = language.compare(language.Setup(given.wikitext), language.PRECISIONS, seeds, kept, given.jobs)
            print("", *lines, sep="\n")
