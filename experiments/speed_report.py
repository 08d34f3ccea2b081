"""The tables and the plot of speed.py. `python experiments/speed_report.py FOLDER` redraws them from speed.json."""

import json
import sys
from pathlib import Path
from typing import Any

from qat.files import atomic_path

TOOLS = ["qat", "qat, learned", "qat, switch", "qat, layers only", "torchao", "AIMET", "ModelOpt"]
_COLOURS = dict(zip(TOOLS, ["#0b5cad", "#5aa2e0", "#2a9d8f", "#a9cdee", "#e9a23b", "#c8553d", "#8d8d8d"], strict=True))
_DTYPES = ("float32", "bfloat16", "float16")
_IN_COPIES = {
    "histogram": ("histogram", ("normal", "after ReLU")),
    "masking": ("observing and saving a mask", ("plain", "ReLU")),
    "zeroing": ("zeroing clamped gradients", ("none", "1%", "half")),
}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _runs(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    rows = results["rows"].items()
    return {f"{name}, {mode}": row[mode] for name, row in rows for mode in ("eager", "captured") if mode in row}


def _ratio(cell: dict[str, Any] | None) -> str:
    if cell is None or "error" in cell:
        return "" if cell is None else "fails"
    return "{:.2f} ({:.2f}–{:.2f})".format(cell["ratio"], *cell["quartiles"])


def _memory(cell: dict[str, Any] | None, plain: dict[str, Any]) -> str:
    if cell is None or "error" in cell:
        return ""
    return f"{cell['memory'] / plain['memory']:.2f} [{cell['sites']}]" if cell["memory"] else f"[{cell['sites']}]"


def _kernels(shares: dict[str, float]) -> list[str]:
    rows = []
    for job in sorted({key.split("|")[0] for key in shares if key.endswith("|group")}):
        cells = ([shares[f"{job}|{dtype}|{size}"] for size in ("tensor", "channel", "group")] for dtype in _DTYPES)
        rows.append([job, *(" / ".join(f"{100 * share:.0f}" for share in cell) for cell in cells)])
    for job, (title, cases) in _IN_COPIES.items():
        copies = (" / ".join(f"{shares[f'{job} copies|{dtype}|{case}']:.2f}" for case in cases) for dtype in _DTYPES)
        rows.append([f"{title}, in copies: {' / '.join(cases)}", *copies])
    rows.append(["a copy, TB/s", *(f"{shares[f'copy TB/s|{dtype}']:.2f}" for dtype in _DTYPES)])
    ranges = f"Histogram ranges of ResNet-50: {shares['histogram ranges ms']:.0f} ms."
    return [_table(["% of a copy: tensor / channel / group", *_DTYPES], rows), ranges]


def tables(results: dict[str, Any]) -> str:
    runs, sized = _runs(results), [tool for tool in TOOLS if tool != "qat, switch"]
    times = [
        [name, f"{run['float']['ms']:.1f}", *(_ratio(run.get(tool)) for tool in TOOLS)] for name, run in runs.items()
    ]
    memory = []
    for name, row in results["rows"].items():
        if plain := row.get("eager", {}).get("float"):
            size = f"{plain['memory'] / 2**30:.1f}" if plain["memory"] else ""
            memory.append([name, size, *(_memory(row["eager"].get(tool), plain) for tool in sized)])
    parts = [
        ", ".join(f"{name} {value}" for name, value in results["machine"].items() if value),
        _table(["time ratio (quartiles)", "float, ms", *TOOLS], times),
        _table(["memory ratio [quantizers]", "float, GiB", *sized], memory),
    ]
    if "histogram ranges ms" in (shares := results["rows"].get("kernels", {})):
        parts += _kernels(shares)
    cells = {f"{name}, {tool}": cell for name, run in runs.items() for tool, cell in run.items()} | results["rows"]
    parts.append("\n".join(f"- {name}: {cell['error']}" for name, cell in cells.items() if "error" in cell))
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    runs = {name: run for name, run in _runs(results).items() if "blocks" not in name}
    figure = Figure(figsize=(8, 1 + 0.75 * len(runs)), layout="constrained")
    axes, bars = figure.subplots(), {}
    for row, run in enumerate(runs.values()):
        tools = [tool for tool in TOOLS if "ratio" in run.get(tool, {})]
        for place, tool in enumerate(tools):
            height = row + 0.17 * (place - (len(tools) - 1) / 2)
            bars[tool] = axes.barh(height, run[tool]["ratio"], 0.16, color=_COLOURS[tool])
            axes.bar_label(bars[tool], fmt="%.2f", padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(runs)), list(runs))
    axes.set(xlabel="time of a step, relative to float (lower is better)", ylim=(len(runs) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    shown = [tool for tool in TOOLS if tool in bars]
    figure.legend([bars[tool] for tool in shown], shown, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def write(results: dict[str, Any], folder: Path) -> str:
    text = tables(results)
    with atomic_path(folder / "speed.md") as path:
        path.write_text(text, encoding="utf-8")
    with atomic_path(folder / "speed.png") as path:
        plot(results, path)
    return text


if __name__ == "__main__":
    print(write(json.loads((Path(sys.argv[1]) / "speed.json").read_text()), Path(sys.argv[1])))
