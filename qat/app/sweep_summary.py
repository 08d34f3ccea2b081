"""The end of a sweep: one table, a CSV, and a plot of the metric against size."""

import csv
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from qat.app import console
from qat.app.arguments import key_of
from qat.app.results import RESULTS, STAGE_TITLES, Results, read_json, score, shown_split
from qat.app.scores import show
from qat.files import atomic_path
from qat.report.text import spreadsheet_cell
from qat.tables import table

ERROR = "error.txt"
_OVERRIDES = ".hydra/overrides.yaml"


@dataclass
class Row:
    """The jobs that differ in nothing but their seed."""

    label: str
    runs: list[Results] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    best: bool = False

    def figure(self, stage: str, split: str) -> tuple[float | None, float | None]:
        """Mean and sample standard deviation of the headline metric."""
        values = [value for run in self.runs if (value := score(run, stage, split)) is not None]
        return (statistics.mean(values) if values else None), (statistics.stdev(values) if len(values) > 1 else None)

    @property
    def size(self) -> float:
        return statistics.mean(run["stages"][run["final"]]["size_bytes"] for run in self.runs)


def summarize(folder: Path) -> tuple[str, int]:
    """Write `summary.csv` and `summary.png`. Returns the text to print, and the number of failed jobs."""
    jobs = _jobs(folder)
    labels = _labels(jobs)
    rows: dict[str, Row] = {}
    failures = []
    for job in jobs:
        found, error = read_json(job / RESULTS), job / ERROR
        # A job that fails at its start leaves what an earlier sweep wrote in its folder.
        if found and not (error.exists() and _written(job / RESULTS) < _written(job / _OVERRIDES)):
            row = rows.setdefault(labels[job], Row(labels[job]))
            row.runs.append(found)
            row.folders.append(str(job.relative_to(folder)))
        if error.exists() or not found:
            reason = error.read_text(encoding="utf-8").splitlines()[0] if error.exists() else "it did not finish"
            failures.append(f"failed: {console.short_path(job)} ({labels[job]}): {reason}")
    parts = _present(list(rows.values()), folder) if rows else []
    return "\n\n".join(parts + ["\n".join(failures)] * bool(failures)), len(failures)


def _jobs(folder: Path) -> list[Path]:
    """The folders that this sweep started. An earlier one may have left others in the same place."""
    marker = folder / "multirun.yaml"
    started = _written(marker) if marker.exists() else 0
    found = [path.parent.parent for path in folder.rglob(_OVERRIDES) if _written(path) >= started]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def _written(path: Path) -> int:
    return path.stat().st_mtime_ns


def _labels(jobs: list[Path]) -> dict[Path, str]:
    """Each job's overrides, less the seed and those that all jobs have in common."""
    given: dict[Path, list[str]] = {}
    for job in jobs:
        overrides: Any = OmegaConf.to_container(OmegaConf.load(job / _OVERRIDES))
        given[job] = [item.lstrip("+") for item in overrides if key_of(item) != "seed"]
    varied = {job: [item for item in given[job] if any(item not in other for other in given.values())] for job in jobs}
    return {job: " ".join(map(_shorten, varied[job])) or "all jobs" for job in jobs}


def _shorten(override: str) -> str:
    key, _, value = override.partition("=")
    if key in ("precision", "precision.base"):
        return value.strip("'")
    if value.replace(".", "", 1).isdigit() and "." in value and len(value) > 10:
        value = f"{float(value):.4g}"  # as a sampler draws them
    return f"{key.removeprefix('precision.')}={value}"


def _present(rows: list[Row], folder: Path) -> list[str]:
    first = rows[0].runs[0]
    name, mode, split = first["metric"]["name"], first["metric"]["mode"], shown_split(first)
    # Choosing is done on validation data, so that the test figures stay a fair estimate.
    choice = "val" if score(first, "final", "val") is not None else split
    comparable = [row for row in rows if row.runs[0]["metric"] == first["metric"]]
    ranked = [row for row in comparable if row.figure("final", choice)[0] is not None]
    mark_best(ranked, choice, mode)

    stages = {**STAGE_TITLES, "exported": "exported"}
    columns = {title: (stage, split) for stage, title in stages.items()} | {f"final {choice}": ("final", choice)}
    columns = {title: at for title, at in columns.items() if any(row.figure(*at)[0] is not None for row in rows)}
    lines = [[f"{split} {name}", "runs", *columns, "size", ""]]
    for row in rows:
        own = row.runs[0]["metric"]["name"]
        cells = [show(own, *row.figure(*at)) for at in columns.values()]
        label = row.label if own == name else f"{row.label} ({own})"
        lines.append([label, str(len(row.runs)), *cells, console.size(row.size), "*" * row.best])

    _write_csv(rows, folder / "summary.csv")
    _plot(ranked, name, choice, folder / "summary.png")
    legend = f"* best trade-off: no other row is as small and as good on {choice} {name}, and better in one of them"
    if any(len(row.runs) > 1 for row in rows):
        legend += "\n± one standard deviation over the runs"
    files = "\n".join(console.short_path(folder / file) for file in ("summary.csv", "summary.png"))
    return ["\n" + table(lines), legend, files]


def mark_best(rows: list[Row], split: str, mode: str) -> None:
    sign = -1 if mode == "max" else 1
    costs = [(row.size, sign * (row.figure("final", split)[0] or 0)) for row in rows]
    for row, own in zip(rows, costs, strict=True):
        row.best = not any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in costs)


def _write_csv(rows: list[Row], path: Path) -> None:
    records = []
    for row in rows:
        first = row.runs[0]
        record = {"settings": row.label, "precision": first["precision"], "target": first["target"]}
        record |= {"metric": first["metric"]["name"], "runs": len(row.runs)}
        for stage in ("float", "calibrated", "qat", "exported", "final"):
            for split in ("val", "test"):
                record[f"{stage}_{split}"], record[f"{stage}_{split}_std"] = row.figure(stage, split)
        record |= {"size_bytes": round(row.size), "best_tradeoff": row.best, "jobs": " ".join(row.folders)}
        records.append({key: spreadsheet_cell(value) for key, value in record.items()})
    # With a byte order mark, without which Excel misreads UTF-8.
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)


def _plot(rows: list[Row], name: str, split: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    best = sorted((row for row in rows if row.best), key=lambda row: row.size)
    front = [row.figure("final", split)[0] or 0 for row in best]
    axes.step([row.size for row in best], front, where="post", color="0.75", zorder=1)
    # Rows of one size share a place on the x axis, so names go in the legend and not beside the points.
    for index, row in enumerate(rows):
        mean, spread = row.figure("final", split)
        # The space keeps a name that starts with an underscore from being hidden.
        label = f" {row.label[:70]}" if len(rows) <= 20 or row.best else None
        marker = "osD^v"[index // 10 % 5]
        axes.errorbar(row.size, mean or 0, spread, fmt=marker, color=f"C{index % 10}", capsize=3, label=label)
    axes.scatter([row.size for row in best], front, 220, "none", edgecolors="black", label=" best trade-offs")
    floats = defaultdict(list)
    for run in (run for row in rows for run in row.runs):
        if (value := score(run, "float", split)) is not None:
            floats[run["stages"]["float"]["size_bytes"]].append(value)
    for size, values in floats.items():
        axes.axhline(statistics.mean(values), color="0.4", linestyle="--", label=f" float, {console.size(size)}")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.set_xlabel("model size")
    axes.set_ylabel(f"{split} {name}", parse_math=False)
    axes.margins(0.1)
    axes.grid(alpha=0.25)
    for text in figure.legend(loc="outside right upper", frameon=False, labelspacing=0.9).get_texts():
        text.set_parse_math(False)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=130)
