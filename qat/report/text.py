"""A report for a terminal and for a spreadsheet, and the wording of figures that all its forms share."""

from __future__ import annotations

import csv
import math
import shlex
import textwrap
from pathlib import Path
from typing import Any

from qat.report.contents import Contents, Finding, LayerRow, SiteRow
from qat.tables import printable, some, table

_WIDTH = 110
_MANY_ROWS = 80  # beyond this, the findings would scroll out of sight
_FEW_ROWS = 20
_FEW_NAMES = 8

AFTER_TRAINING = (
    "SQNR compares with the same weights in float, but training has adapted them to their grids. "
    "Judge a remedy by the metric of a new run."
)
AFTER_ROUNDING = "Calibration has rewritten the float weights, so SQNR leaves out most of the noise of rounding them."


def spreadsheet_cell(value: Any) -> Any:
    """The value, marked as text where a spreadsheet would run it as a formula."""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value[:1] in tuple("\t\r\n"))
    return f"'{value}" if is_formula else value


def decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value == math.inf else f"{value:z.1f} dB"


def percent(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.01%" if 0 < share < 1e-4 else f"{100 * share:.{2 if share < 0.01 else 3}g}%"


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"[{low:z.4g}, {high:z.4g}]"


def levels(row: SiteRow) -> str:
    return "" if row["levels_used"] is None else f"{row['levels_used']}/{row['levels']}"


def sensitivity(row: LayerRow) -> str:
    return ("" if row["alone"] else "≥ ") + decibels(row["sqnr"])


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def command_line(finding: Finding) -> str:
    """The finding's overrides, as `train.py` takes them in a shell."""
    return shlex.join(f"precision.{override}" for override in finding["overrides"])


def trial(finding: Finding) -> str:
    before, after = finding["sqnr_before"], finding["sqnr_after"]
    return "" if after is None else f"Tried: the output goes from {decibels(before)} to {decibels(after)}."


def counts(contents: Contents) -> str:
    sites = len({row["site"] for row in contents.sites})
    parameters = sum(row["kind"] == "parameter" for row in contents.floats)
    ops = len(contents.floats) - parameters
    return f"{counted(sites, 'site')} quantized; {counted(ops, 'op')} and {counted(parameters, 'parameter')} in float"


def summary(contents: Contents) -> str:
    lines = [f"{contents.title}: {counts(contents)}"]
    if contents.sqnr is not None:
        parts = ", ".join(f"{part} alone {decibels(value)}" for part, value in contents.sqnr_by_part.items())
        batches = counted(contents.batches, "batch", "batches")
        lines.append(f"Output SQNR on {batches}: {decibels(contents.sqnr)}" + (f" ({parts})" if parts else ""))
        lines += _wrap(AFTER_ROUNDING, "") if contents.rounded else []
    for number, finding in enumerate(contents.findings, 1):
        lines += ["", *_wrap(finding["message"], f"{number}. "), *_wrap(finding["fix"], "   ")]
        if finding["overrides"]:
            lines.append(f"     {command_line(finding)}")
        lines += _wrap(trial(finding), "   ")
    if contents.batches and not contents.findings:
        lines.append("No findings.")
    elif contents.batches and contents.trained:
        lines += ["", *_wrap(AFTER_TRAINING, "")]
    return "\n".join(map(printable, lines))


def full(contents: Contents) -> str:
    """Without batches this is the proof of coverage, so nothing is left out. With them, long lists are cut."""
    is_cut = contents.batches > 0 and len(contents.sites) > _MANY_ROWS
    parts = [summary(contents)]
    if contents.layers:
        rows = [[row["layer"], sensitivity(row)] for row in contents.layers[:_FEW_NAMES]]
        parts.append(table([["most sensitive layers", "output SQNR"], *rows]))
    if contents.sites:
        parts.append(_site_table(contents.noisiest(_FEW_ROWS) if is_cut else contents.sites))
    if is_cut:
        parts[-1] += f"\nThese are the noisiest of {len(contents.sites):,} rows; the saved page and CSV have all."
    for reason, group in contents.floats_by_reason().items():
        names = some([row["name"] for row in group], _FEW_NAMES if is_cut else len(group))
        parts.append("\n".join([f"In float ({len(group)}): {printable(reason)}", *_wrap(names, "  ")]))
    return "\n\n".join(parts)


def _wrap(text: str, first: str) -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(printable(text), _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), **options)


def _site_table(sites: list[SiteRow]) -> str:
    rows = [["site", "tensor", "grid", "range", "SQNR", "clipped", "levels", "note"]]
    for row in sites:
        figures = [interval(row["low"], row["high"]), decibels(row["sqnr"]), percent(row["clipped"]), levels(row)]
        rows.append([row["site"], row["tensor"], row["grid"], *figures, row["note"]])
    return table(rows, right={4, 5, 6}, drop_empty=True)


def write_csv(contents: Contents, path: Path) -> None:
    by_layer = {row["layer"]: row for row in contents.layers}
    records: list[dict[str, Any]] = []
    for site in contents.sites:
        layer = by_layer.get(site["layer"])
        records.append({**site, "layer_sqnr": layer and layer["sqnr"], "layer_alone": layer and layer["alone"]})
    for row in contents.floats:
        records.append({"site": row["name"], "op": row["kind"], "grid": "float", "note": row["reason"]})
    # With a byte order mark, without which Excel misreads UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, [*SiteRow.__annotations__, "layer_sqnr", "layer_alone"])
        writer.writeheader()
        writer.writerows({key: spreadsheet_cell(value) for key, value in record.items()} for record in records)
