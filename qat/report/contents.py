"""What a report holds, as plain data. `docs/reference.md` explains each field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict

from qat.methods.history import Course

# A histogram lays its bins over a quantizer's own range, with a margin on both sides for what is clipped.
INNER_BINS = 48
MARGIN_BINS = 8


class SiteRow(TypedDict):
    """One tensor of one site. A figure that does not apply, or was not measured, is None."""

    site: str
    layer: str
    op: str
    tensor: Literal["input", "weight", "output"]
    quantizer: str | None
    grid: str
    bits: int | None
    low: float | None
    high: float | None
    scale: float | None
    zero_point: int | None
    sqnr: float | None
    clipped: float | None
    levels_used: int | None
    levels: int | None
    note: str


class FloatRow(TypedDict):
    name: str
    kind: str  # an op's kind, or "parameter"
    reason: str
    intended: bool


class LayerRow(TypedDict):
    layer: str
    sqnr: float  # of the model's output, with this layer quantized and all others in float
    alone: bool  # False where it was measured together with its neighbours


class Finding(TypedDict):
    kind: str
    names: list[str]
    message: str
    fix: str
    overrides: list[str]
    sqnr_before: float | None
    sqnr_after: float | None


class Histogram(NamedTuple):
    counts: list[int]  # of the non-zero values
    least: float
    greatest: float


@dataclass
class Contents:
    title: str
    sites: list[SiteRow]
    floats: list[FloatRow]
    findings: list[Finding] = field(default_factory=list)
    layers: list[LayerRow] = field(default_factory=list)  # the most sensitive first
    batches: int = 0
    sqnr: float | None = None
    sqnr_by_part: dict[str, float] = field(default_factory=dict)  # with only the weights, or activations, quantized
    histograms: dict[str, Histogram] = field(default_factory=dict)  # by quantizer, like `courses`
    courses: dict[str, Course] = field(default_factory=dict)
    rounded: bool = False  # the float weights, with which it compares, are calibration's

    @property
    def trained(self) -> bool:
        return bool(self.courses)

    def noisiest(self, count: int) -> list[SiteRow]:
        """A row for each of the quantizers that findings point at, then for those of the lowest SQNR."""
        rows = {row["quantizer"]: row for row in reversed(self.sites) if row["sqnr"] is not None}
        ranked = sorted(rows, key=lambda name: rows[name]["sqnr"] or 0)
        worst_of = {rows[name]["layer"]: name for name in reversed(ranked)}
        names = (name for finding in self.findings for name in finding["names"][:2])
        named = [name if name in rows else worst_of[name] for name in names if name in rows or name in worst_of]
        return [rows[name] for name in list(dict.fromkeys([*named, *ranked]))[:count]]

    def floats_by_reason(self) -> dict[str, list[FloatRow]]:
        """What is in float by accident comes first."""
        groups: dict[str, list[FloatRow]] = {}
        for row in sorted(self.floats, key=lambda row: row["intended"]):
            groups.setdefault(row["reason"], []).append(row)
        return groups
