"""Small nets on Fashion-MNIST. The first table is that of docs/figures.md.

    python experiments/accuracy.py short      # 300 steps on a depthwise net and an inverted residual one; test accuracy
    python experiments/accuracy.py ablation   # one method at a time on three small nets; validation accuracy
    python experiments/accuracy.py mixed      # searched widths and compensated rounding at 3 bits; validation accuracy
    python experiments/accuracy.py long       # ResNet-18 and MobileNetV2 on a GPU; test accuracy

Float weights are read from OUT/NETWORK.safetensors, and trained first where that file is missing. Finished runs are
kept in OUT/TABLE.jsonl and not repeated.
"""

from __future__ import annotations

import argparse
import logging
import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

from accuracy_runs import Results, Run

Table = dict[str, dict[str, Run]]  # by row and column; each cell is run once per seed

EPOCH = 55_000 // 32
FLOAT_RECIPES = {
    "depthwise": Run("depthwise", steps=EPOCH, lr=1e-2),
    "inverted": Run("inverted", steps=EPOCH, lr=1e-2),
    "resnet6": Run("resnet6", steps=EPOCH, lr=1e-2),
    "vit": Run("vit", steps=EPOCH, lr=3e-3),
    "resnet18": Run("resnet18", steps=1500, batch_size=512, lr=3e-3, augment=True, device="cuda"),
    "mobilenet_v2": Run("mobilenet_v2", steps=1500, batch_size=512, lr=5e-3, augment=True, device="cuda"),
}
# Steps, batch size and learning rate in the long table.
FINE_TUNING = {"mobilenet_v2": (3000, 512, 3e-3), "resnet18": (1200, 256, 1e-3)}
_ALL_8 = "activation:{bits:8},weight:{bits:8}"
# What keeps 8 bits in the long table. Every other convolution reads its input and its weights at the low width.
EIGHT_BITS = {
    "resnet18": f"rules=[{{match:[net.conv1,net.bn1,net.fc],{_ALL_8}}},{{op:avg_pool,output_activation:{{bits:8}}}}]",
    "mobilenet_v2": (
        f"rules=[{{match:[net.features.0,net.classifier],{_ALL_8}}},{{op:avg_pool,output_activation:{{bits:8}}}},"
        "{match:'net.features.*.conv.[23]',output_activation:{bits:8}},{op:add,activation:{bits:8}}]"
    ),
}


def trained(options: argparse.Namespace, results: Results, *networks: str) -> list[Run]:
    """For each network, a float run that starts from its trained weights."""
    files = {network: str(options.out / f"{network}.safetensors") for network in networks}
    recipes = [replace(FLOAT_RECIPES[name], save_to=file) for name, file in files.items() if not Path(file).exists()]
    results.complete(recipes, again=True)
    return [replace(FLOAT_RECIPES[name], weights=file, steps=300, lr=1e-3) for name, file in files.items()]


def short(options: argparse.Namespace, results: Results) -> Table:
    table: Table = {}
    for start in trained(options, results, "depthwise", "inverted"):
        start = replace(start, splits=("test",))
        runs = {"float": start}
        for precision, granularity in product(("a8w4", "a4w4"), ("channel", "tensor")):
            overrides = f"weight.granularity={granularity}", "weight.mapping=symmetric"
            runs[f"{precision}, weights per {granularity}"] = replace(start, precision=precision, overrides=overrides)
        for row, run in runs.items():
            cells = {f"{start.network}, before training": replace(run, steps=0), f"{start.network}, after": run}
            table.setdefault(row, {}).update(cells)
    return table


def ablation(options: argparse.Namespace, results: Results) -> Table:
    observed = "activation.learned=false", "weight.learned=false"
    changes = {
        "the preset, with range_lr=0.03": (),
        "min-max ranges, not learned": (*observed, "activation.observer=moving_average", "weight.observer=minmax"),
        "min-max weights, not learned": ("weight.learned=false", "weight.observer=minmax"),
        "range_lr=0.01": ("methods.range_lr=0.01",),
        "range_lr=0.1": ("methods.range_lr=0.1",),
        "no equalization": ("methods.equalize=false",),
        "no re-estimation": ("methods.reestimate_batchnorm=false",),
        "reestimate_batches=128": ("methods.reestimate_batches=128",),
        "freeze_batchnorm=null": ("schedule.freeze_batchnorm=null",),
        "distill=1": ("methods.distill=1",),
        "oscillation=dampen": ("methods.oscillation=dampen",),
        "oscillation=freeze": ("methods.oscillation=freeze",),
        "quantized_share=0.5": ("methods.quantized_share=0.5",),
    }
    depthwise, resnet, vit = trained(options, results, "depthwise", "resnet6", "vit")
    columns = {
        "depthwise a4w4": (depthwise, "a4w4", True),
        "depthwise a4w4, per tensor": (depthwise, "a4w4", False),
        "depthwise a8w4": (depthwise, "a8w4", True),
        "ResNet-6 a4w4, per tensor": (resnet, "a4w4", False),
        "ViT a4w4": (vit, "a4w4", True),
    }
    table: Table = {row: {} for row in ("float control", "calibration only", *changes)}
    for column, (start, precision, per_channel) in columns.items():
        preset = replace(start, precision=precision, overrides=(f"per_channel={per_channel}", "methods.range_lr=0.03"))
        table["float control"][column], table["calibration only"][column] = start, replace(preset, steps=0)
        idle = ["equalize"] * per_channel + ["reestimate", "batchnorm"] * (start is vit)  # these would change nothing
        for row, overrides in changes.items():
            if not any(word in override for word in idle for override in overrides):
                table[row][column] = replace(preset, overrides=preset.overrides + overrides)
    return table


def mixed(options: argparse.Namespace, results: Results) -> Table:
    changes = {
        "3 bits everywhere": (),
        "average_bits=3": ("methods.average_bits=3",),
        "compensate=true": ("methods.compensate=true",),
    }
    table: Table = {}
    for start in trained(options, results, "depthwise", "resnet6"):
        runs = {row: replace(start, precision="a8w3", overrides=overrides) for row, overrides in changes.items()}
        for row, run in {"float": start, **runs}.items():
            cells = {f"{start.network}, before training": replace(run, steps=0), f"{start.network}, after": run}
            table.setdefault(row, {}).update(cells)
    return table


def long(options: argparse.Namespace, results: Results) -> Table:
    table: Table = {}
    for start in trained(options, results, *FINE_TUNING):
        steps, batch_size, lr = FINE_TUNING[start.network]
        start = replace(start, steps=options.steps or steps, batch_size=batch_size, lr=lr, splits=("test",))
        for precision in ("a4w4", "a3w3", "float"):
            overrides = () if precision == "float" else (EIGHT_BITS[start.network],)
            run = replace(start, precision=precision, overrides=overrides)
            table[f"{start.network}, {precision}"] = {"after training": run, "before training": replace(run, steps=0)}
    return table


TABLES: dict[str, Callable[[argparse.Namespace, Results], Table]] = {
    function.__name__: function for function in (short, ablation, mixed, long)
}


def repeats(run: Run, seeds: int) -> list[Run]:
    is_deterministic = run.precision == "float" and not run.steps
    return [replace(run, seed=seed) for seed in range(1 if is_deterministic else seeds)]


def render(table: Table, results: Results, seeds: int) -> str:
    """Markdown, with the mean accuracy and its standard deviation over seeds."""

    def cell(run: Run | None) -> str:
        scores = [] if run is None else [results[repeat][run.splits[0]] for repeat in repeats(run, seeds)]
        spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
        return f"{statistics.mean(scores):.2f}{spread}" if scores else ""

    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(cell(row.get(column)) for column in columns)] for name, row in table.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", default="data", help="the folder of Fashion-MNIST; it is downloaded if absent")
    parser.add_argument("--out", type=Path, default=Path("outputs/accuracy"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of each run in the long table, in place of its own")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, each on one thread")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("accuracy").setLevel(logging.INFO)

    results = Results(options.out / f"{options.table}.jsonl", options.data, options.jobs)
    table = TABLES[options.table](options, results)
    runs = [repeat for row in table.values() for run in row.values() for repeat in repeats(run, options.seeds)]
    results.complete(sorted(runs, key=lambda run: run.seed))  # so that a job that is cut short has whole seeds
    print(render(table, results, options.seeds))


if __name__ == "__main__":
    main()
