"""A report's tables and plots in a Weights & Biases run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qat.report import page, text
from qat.report.contents import Contents, FloatRow, LayerRow, SiteRow

_PLOTTED_LAYERS = 20
_PLOTTED_SITES = 6


def log(contents: Contents, run: Any) -> None:
    import wandb

    def table(rows: Sequence[Mapping[str, Any]], columns: list[Any]) -> wandb.Table:
        return wandb.Table(columns, [[_finite(row[column]) for column in columns] for row in rows])

    findings = [{**finding, "overrides": text.command_line(finding)} for finding in contents.findings]
    entries: dict[str, Any] = {
        "page": wandb.Html(page.render(contents), inject=False),
        "findings": table(findings, ["message", "fix", "overrides", "sqnr_before", "sqnr_after"]),
        "sites": table(contents.sites, list(SiteRow.__annotations__)),
        "floats": table(contents.floats, list(FloatRow.__annotations__)),
    }
    if contents.layers:
        entries["layers"] = table(contents.layers, list(LayerRow.__annotations__))
        worst = table(contents.layers[:_PLOTTED_LAYERS], ["layer", "sqnr"])
        entries["sensitivity"] = wandb.plot.bar(worst, "layer", "sqnr", "Output SQNR (dB) with one layer quantized")
    noisiest = [row["quantizer"] for row in contents.noisiest(_PLOTTED_SITES)] or list(contents.courses)
    courses = {name: contents.courses[name] for name in noisiest[:_PLOTTED_SITES] if name in contents.courses}
    if courses:
        entries["ranges"] = wandb.plot.line_series(
            xs=[course.steps for course in courses.values()],
            ys=[[high - low for low, high in zip(course.low, course.high, strict=True)] for course in courses.values()],
            keys=list(courses),
            title="Width of the range over training",
            xname="step",
        )
    run.log({f"report/{key}": value for key, value in entries.items()})


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
