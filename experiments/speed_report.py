"""The tables and the plot of speed.py. `python experiments/speed_report.py FOLDER` redraws them from speed.json."""

import json
import sys
from pathlib import Path
from typing import Any

from qat.files import atomic_path

PEERS = ["torchao", "AIMET", "ModelOpt"]
_COLOURS = {
    "qat": "#0b5cad",
    "qat, capture": "#2a9d8f",
    "torchao": "#e9a23b",
    "AIMET": "#c8553d",
    "ModelOpt": "#8d8d8d",
}
# Each measure's title, and the unit of float's figure.
_MEASURES = {
    "step": ("training step", "ms", 1e-3),
    "eval": ("eval pass", "ms", 1e-3),
    "generate": ("`generate()`", "s", 1),
    "start": ("to the end of the first step", "s", 1),
    "fit": ("whole fit", "s", 1),
    "memory": ("peak memory of the fit", "GiB", 2**30),
}

Row = dict[str, dict[str, Any]]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _ratios(row: Row, measure: str) -> dict[str, float]:
    plain = row.get("float", {}).get(measure)
    return {tool: own[measure] / plain for tool, own in row.items() if plain and own.get(measure) and tool != "float"}


def _cells(row: Row, measure: str) -> list[str]:
    ratios = _ratios(row, measure)
    best = min((tool for tool in PEERS if tool in ratios), key=ratios.__getitem__, default=None)
    ours = [f"{ratios[tool]:.2f}" if tool in ratios else "" for tool in ("qat", "qat, capture")]
    return [*ours, "" if best is None else f"{ratios[best]:.2f}, {best}"]


def tables(results: dict[str, Any]) -> str:
    parts, rows = [", ".join(f"{name} {value}" for name, value in results["machine"].items() if value)], results["rows"]
    for measure, (title, unit, size) in _MEASURES.items():
        measured = [(name, row) for name, row in rows.items() if _ratios(row, measure)]
        lines = [[name, f"{row['float'][measure] / size:.1f}", *_cells(row, measure)] for name, row in measured]
        parts += [table([title, f"float, {unit}", "qat", "qat, capture", "best peer"], lines)] if lines else []
    failed = [(name, tool, own["error"]) for name, row in rows.items() for tool, own in row.items() if "error" in own]
    parts.append("\n".join(f"- {name}, {tool}: {error}" for name, tool, error in failed))
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {name: row for name, row in results["rows"].items() if "learned" not in name and "threads" not in name}
    figure, bars = Figure(figsize=(9, 1 + 0.55 * len(rows)), layout="constrained"), {}
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), ("step", "eval"), strict=True):
        for index, row in enumerate(rows.values()):
            ratios = _ratios(row, measure)
            for place, (tool, ratio) in enumerate(ratios.items()):
                bars[tool] = axes.barh(index + 0.21 * (place - (len(ratios) - 1) / 2), ratio, 0.2, color=_COLOURS[tool])
                axes.bar_label(bars[tool], fmt="%.2f", padding=3, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(xlabel=f"{_MEASURES[measure][0]}, relative to float", ylim=(len(rows) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    shown = [tool for tool in _COLOURS if tool in bars]
    figure.legend([bars[tool] for tool in shown], shown, loc="outside upper center", ncols=5, frameon=False)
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
