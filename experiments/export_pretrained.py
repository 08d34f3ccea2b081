"""Pretrained models at a8w8 in each runtime that runs on a PC, against the simulation and against float there.

    python experiments/export_pretrained.py --photos PHOTOS --sst2 SST2

The folders are those of `pretrained.py`. Each model is calibrated, and not trained.
"""

from __future__ import annotations

import argparse
import copy
import operator
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pretrained
import torch
from pretrained_models import Task, load
from torch import Tensor

import qat
from qat.export import load_runner
from qat.export.executorch import pte, tosa
from qat.export.onnx import openvino, runtime
from qat.export.speed import median_seconds

SUFFIXES = {"onnx": "onnx", "openvino": "onnx", "xnnpack": "pte", "litert": "tflite", "qualcomm": "onnx", "arm": "pte"}
MODELS = ("resnet18", "lite0", "distilbert")
EMULATED = {"qualcomm": 25, "arm": 5}  # the inputs that each is scored on
CALIBRATION = 32
# The ops that are not counted: they convert between grids and floats, move values, or are clips that a layer absorbs.
NO_WORK = re.compile(
    "quantizelinear|fakequantize|qparams|cast|convert|dim_order|to_copy|const|input|output|reorder|shape|view|squeeze"
    "|flatten|transpose|permute|expand|tile|slice|select_copy|split|gather|embedding|concat|pad|clone|alias|identity"
    "|alloc|range|full(?!y)|scalar_tensor|^relu|^hardtanh",
    re.IGNORECASE,
)


@contextmanager
def results_of(module: Any, name: str) -> Iterator[list[Any]]:
    """What a function of the .pte writer returns. Neither a delegate's ops nor its TOSA graph are in the file."""
    function, results = getattr(module, name), []
    with patch.object(module, name, lambda *args: results.append(function(*args)) or results[-1]):
        yield results


def delegated_ops(lowered: Any, on_npu: bool) -> Iterator[tuple[str, bool]]:
    def name_of(node: Any) -> str:
        return getattr(node.target, "__name__", "") if node.op == "call_function" else ""

    module = lowered.exported_program().graph_module
    parts = [(module, False), *((part.original_module, True) for part in module.children())]
    for part, is_delegate in parts:
        for node in part.graph.nodes:
            name = name_of(node)
            if name and node.target is not operator.getitem and not any(w in name for w in ("quantize", "delegate")):
                yield (
                    name.removeprefix("aten."),
                    is_delegate and (on_npu or any("dequantize" in name_of(x) for x in node.all_input_nodes[:1])),
                )


def integer_share(target: str, path: Path, lowered: list[Any]) -> str:
    if target == "qualcomm":
        return "all"  # with the fallback to the CPU off, it would not load otherwise
    if target == "litert":
        from qat.export.litert import flatbuffer

        found = flatbuffer.ops_of(flatbuffer.parse(path.read_bytes()))
        ops = [(op.name, flatbuffer.is_integer(op)) for op in found if "QUANTIZE" not in op.name]
    elif target == "openvino":
        ops = [(kind, is_integer) for kind, _, is_integer in openvino.kernels(path)]
    elif target == "onnx":
        ops = [(node.op_type, reads_codes(node)) for node in runtime.fused_graph(path)]
    else:
        ops = list(delegated_ops(lowered[0], target == "arm"))
    work = [is_integer for name, is_integer in ops if not NO_WORK.search(name)]
    return f"{sum(work)} of {len(work)}"


def reads_codes(node: Any) -> bool:
    if "Pool" in node.op_type and not node.op_type.startswith("Q"):
        source = node.inputs[0].producer()
        return source.op_type.startswith("Q")
    return node.op_type.startswith("Q") or "Integer" in node.op_type


def percent(equal: Tensor) -> str:
    return f"{100 * equal.float().mean():.1f}"


def times(name: str, task: Task, target: str, path: Path, args: argparse.Namespace) -> str:
    x, exact = pretrained.example(task, 1), path.with_stem("float")
    qat.export(
        qat.prepare(copy.deepcopy(task.model), qat.get_config("float", target=target), x), exact, x, verify=False
    )
    runners = [load_runner(exact), load_runner(path)]
    if target == "openvino":
        pretrained.CALIBRATION = 8  # only its time counts
        pretrained.with_quantize_static(name, task, path.with_stem("rival"), args)
        runners.append(openvino.load(path.with_stem("rival")))
    base, own, *rival = median_seconds([partial(runner, *x) for runner in runners], 5)
    return f"{own / base:.2f}" + "".join(f" (`quantize_static`: {seconds / base:.2f})" for seconds in rival)


def row(name: str, task: Task, target: str, folder: Path, args: argparse.Namespace) -> list[str]:
    data, path = pretrained.batches(task.train, 8, CALIBRATION), folder / f"{name}-{target}.{SUFFIXES[target]}"
    x = pretrained.example(task, 1)
    model = qat.calibrate(qat.prepare(copy.deepcopy(task.model), qat.get_config("a8w8", target=target), x), data).eval()
    with results_of(pte, "_lower") as lowered, results_of(tosa, "runner") as emulator:
        result = qat.export(model, path, x)
    run = emulator[0] if emulator else load_runner(path)
    count = min(args.inputs or EMULATED.get(target, len(task.labels)), len(task.labels))
    rows = torch.arange(count) * len(task.labels) // count
    test, labels = tuple(part[rows] for part in task.test), task.labels[rows]
    with torch.no_grad():
        ours = torch.cat([model(*batch) for batch in pretrained.batches(test, 8 if len(test) == 1 else 40)]).argmax(1)
    theirs = torch.cat([run(*batch)[0] for batch in pretrained.batches(test, 1)]).argmax(1)
    scores = [percent(ours == labels), percent(theirs == labels), percent(ours == theirs)]
    time = "" if target in EMULATED else times(name, task, target, path, args)
    return [name, target, str(count), *scores, integer_share(target, path, lowered), f"{result.size / 1e6:.1f}", time]


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    print("| model | target | inputs | simulated | file | same | in integers | MB | time over float's |")
    for name in args.models:
        task = load(name, args)
        for target in args.targets:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    print(f"| {' | '.join(row(name, task, target, args.keep or Path(folder), args))} |", flush=True)
                except qat.QatError as error:
                    print(f"| {name} | {target} | {error} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--sst2", type=Path, required=True)
    parser.add_argument("--lite0-weights", type=Path, help="a state dict, in place of timm's download")
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "vit"])
    parser.add_argument("--targets", nargs="+", default=list(SUFFIXES), choices=SUFFIXES)
    parser.add_argument("--keep", type=Path, help="a folder for the files")
    parser.add_argument("--inputs", type=int, help="score on so many, evenly spaced; by default all but on emulators")
    main(parser.parse_args(namespace=argparse.Namespace(held_out=False)))
