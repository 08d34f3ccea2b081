"""`results.json`, and the table that shows it."""

import json
import math
from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection

from qat.app import console
from qat.app.scores import is_share, show
from qat.files import atomic_path
from qat.tables import table

RESULTS = "results.json"

Results = dict[str, Any]

STAGE_TITLES = {"float": "float", "calibrated": "calibrated", "qat": "QAT"}


def write_json(path: Path, content: dict[str, Any]) -> None:
    # JSON has no NaN or infinity.
    finite = apply_to_collection(content, float, lambda value: value if math.isfinite(value) else None)
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(finite, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is nothing to read."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def score(results: Results, stage: str, split: str) -> float | None:
    """The headline metric. The stage "final" is the last one that the run trained."""
    figures = results["stages"].get(results["final"] if stage == "final" else stage, {})
    return figures.get(split, {}).get(results["metric"]["name"])


def shown_split(results: Results) -> str:
    return "test" if results["metric"]["name"] in results["stages"][results["final"]].get("test", {}) else "val"


def _change(name: str, value: float | None, in_float: float | None) -> str:
    if value is None or in_float is None:
        return ""
    return f"{100 * (value - in_float):+.2f}" if is_share(name, value) else f"{value - in_float:+.3g}"


def describe(results: Results, folder: Path) -> str:
    name, split = results["metric"]["name"], shown_split(results)
    target = "" if results["target"] == "onnx" else f" for {results['target']}"
    rows = [[results["precision"] + target, f"{split} {name}", "vs float", "size", "size / float", "time / float"]]
    in_float, float_size = score(results, "float", split), results["stages"].get("float", {}).get("size_bytes")
    for stage, figures in results["stages"].items():
        value, time = score(results, stage, split), figures.get("relative_time")
        is_compared = stage != "float" and float_size
        rows.append(
            [
                STAGE_TITLES.get(stage) or figures["title"],
                show(name, value) or "-",
                _change(name, value, in_float) if is_compared else "",
                console.size(figures["size_bytes"]),
                f"{figures['size_bytes'] / float_size:.2f}" if is_compared else "",
                "" if time is None else f"{time:.2f}",
            ]
        )
    facts = {"backend": f"{results['backend']} on {results['device']}", "folder": console.short_path(folder)}
    facts |= {kind: console.short_path(folder / file) for kind, file in results["files"].items()}
    width = max(map(len, facts))
    lines = [f"{key.ljust(width)}  {value}" for key, value in facts.items()]
    return "\n\n".join(["\n" + table(rows), "\n".join(lines), *results["notes"]])
