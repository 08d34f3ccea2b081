"""The ways in which quantization goes wrong, each with the remedies worth trying, the cheapest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qat.planning.plan import SitePlan
from qat.quantizers.weights import WeightQuantizer
from qat.report import overrides
from qat.report.contents import Contents, SiteRow
from qat.report.sensitivity import sites_by_layer
from qat.report.statistics import Statistics
from qat.report.text import counted, decibels, interval, percent
from qat.simulation.core import Simulation
from qat.tables import some

_ABSURD = 1e6  # no healthy activation is this large
_PROBABILITIES = ("softmax", "sigmoid", "exp")  # most of their values are meant to be near zero
POOR_DB = 20
_FIFTH_DB = 7  # a part this far above the whole makes a fifth of its noise


class Remedy(NamedTuple):
    advice: str
    overrides: tuple[str, ...] = ()
    recalibrated: tuple[str, ...] = ()  # quantizers
    triable: bool = True  # False where a trial would have to change the weights


class Symptom(NamedTuple):
    kind: str
    names: list[str]
    layers: set[str]
    message: str
    remedies: list[Remedy]
    severe: bool = False  # reported even if no remedy helps, as when another fault hides the gain


@dataclass
class Case:
    """What is known of a model."""

    simulation: Simulation
    contents: Contents
    statistics: dict[str, Statistics]
    explained: set[str] = field(default_factory=set)  # layers that a finding already covers

    def stored(self, *tensors: str) -> list[SiteRow]:
        """The first row of each quantizer whose range comes from an observer."""
        names = {q.name for q in self.simulation.quantizers if q.ready and q.table is not None and not q.table.is_fixed}
        first = {row["quantizer"]: row for row in reversed(self.contents.sites)}
        return [
            row
            for row in self.contents.sites
            if row["tensor"] in tensors and row["quantizer"] in names and first[row["quantizer"]] is row
        ]

    def measured(self, *tensors: str) -> list[tuple[SiteRow, Statistics]]:
        pairs = ((row, self.statistics.get(_name(row))) for row in self.stored(*tensors))
        return [(row, found) for row, found in pairs if found is not None and found.count]

    def sites(self, rows: list[SiteRow]) -> list[SitePlan]:
        names = {row["site"] for row in rows}
        return [site for site in self.simulation.plan.sites if site.name in names]

    def recalibration(self, rows: list[SiteRow]) -> Iterator[Remedy]:
        # After training it would bring the output closer to float, but undo what the weights have adapted to.
        if not self.contents.trained:
            yield Remedy("Calibrate again, on data like these batches.", recalibrated=tuple(map(_name, rows)))

    def setting(self, advice: str, part: str, rows: list[SiteRow], **settings: Any) -> Iterator[Remedy]:
        """Change the whole model; or else these sites, since a rule may give them another value."""
        yield Remedy(advice, tuple(f"{part}.{key}={value}" for key, value in settings.items()))
        if self.simulation.config.rules:
            yield Remedy(advice, (overrides.rules(self.simulation, (self.sites(rows), {part: settings})),))


def _name(row: SiteRow) -> str:
    return row["quantizer"] or row["site"]


def _symptom(kind: str, rows: list[SiteRow], message: str, remedies: list[Remedy], severe: bool = False) -> Symptom:
    names = [_name(row) for row in rows]
    others = f" Likewise {some(names[1:], 2)}." if len(names) > 1 else ""
    return Symptom(kind, names, {row["layer"] for row in rows}, message + others, remedies, severe)


def _least_bits(rows: list[SiteRow]) -> int:
    return min((row["bits"] for row in rows if row["bits"]), default=16)


def _wider(bits: int) -> int:
    return 8 if bits < 8 else 16


def outliers(case: Case) -> Iterator[Symptom]:
    def is_ruined(row: SiteRow, found: Statistics) -> bool:
        return found.zeroed_share > 0.9 and row["op"] not in _PROBABILITIES

    # An outlier among the batches makes the SQNR look good, so the share that rounds to zero counts too.
    crowded = [
        (row, found)
        for row, found in case.measured("input", "output")
        if (found.sqnr < 30 or found.zeroed_share > 0.25) and found.span(0.99) <= 1 / 8
    ]
    if crowded:
        # The first site that is ruined ruins those after it.
        crowded.sort(key=lambda pair: (0, 0) if is_ruined(*pair) else (1, pair[1].sqnr))
        rows, (row, found) = [row for row, _ in crowded], crowded[0]
        severe = is_ruined(row, found)
        evidence = (
            f", but 99% of its values lie within {found.span(0.99):.0%} of that, "
            f"and {percent(found.zeroed_share)} round to zero"
        )
    else:
        rows = [row for row in case.stored("input", "output") if (row["high"] or 0) - (row["low"] or 0) > _ABSURD]
        if not rows or case.contents.batches:
            return
        row, severe, evidence = rows[0], True, ""
    message = f"Outliers stretch the range of {_name(row)} to {interval(row['low'], row['high'])}{evidence}."
    advice = "Use an observer that ignores outliers or, if they are errors in the data, remove them."
    bits = _wider(_least_bits(rows[:1]))
    remedies = [
        *case.setting(advice, "activation", rows, observer="histogram"),
        *case.setting(advice, "activation", rows, observer="percentile", percentile=99.9),
        *case.recalibration(rows),
        Remedy(f"Give it {bits} bits.", (overrides.activation_bits(case.simulation, case.sites(rows[:4]), bits),)),
    ]
    yield _symptom("outliers", rows, message, remedies, severe)


def lost_channels(case: Case) -> Iterator[Symptom]:
    lost = [
        (found.lost_channels, found.quantizer.channel_count, row)
        for row, found in case.measured("weight")
        if found.lost_channels and isinstance(found.quantizer, WeightQuantizer) and found.quantizer.block is None
    ]
    lost = sorted((item for item in lost if item[1] > 1), key=lambda item: -item[0] / item[1])
    if not lost:
        return
    rows, (count, channels, row) = [row for *_, row in lost], lost[0]
    message = (
        f"{count} of {channels} channels of {row['layer']} round to zero, because they share a range with larger ones."
    )
    equalized = case.simulation.config.methods.equalize
    advice = "Use per-channel weights" + ("." if equalized else ", or equalization (methods.equalize=true).")
    remedies = [
        *case.setting(advice, "weight", rows, granularity="channel"),
        Remedy("Use cross-layer equalization.", ("methods.equalize=true",), triable=False),
        *_more_weight_bits(case, rows[:8]),
    ]
    yield _symptom("lost_channels", rows, message, remedies, severe=count >= channels / 2)


def clipping(case: Case) -> Iterator[Symptom]:
    for part, tensors in (("activation", ("input", "output")), ("weight", ("weight",))):
        clipped = [
            (row, found)
            for row, found in case.measured(*tensors)
            # At its best, a coarse grid clips a little to round the rest more finely. This is well beyond that.
            if found.sqnr < 30 and found.clipping_noise > 0.7 * found.noise
            if not (found.quantizer.spec.learned and case.contents.trained)  # it clips because the loss gains by it
        ]
        if not clipped:
            continue
        clipped.sort(key=lambda pair: pair[1].sqnr)
        rows, (row, found) = [row for row, _ in clipped], clipped[0]
        message = (
            f"{percent(row['clipped'])} of the values of {_name(row)} are clipped: they span "
            f"{interval(found.least, found.greatest)}, and its range is {interval(row['low'], row['high'])}."
        )
        # Calibration runs in float, so it also widens the ranges that this clipping has kept from overflowing.
        remedies = [
            *case.recalibration(case.stored(*tensors)),
            *case.setting("Use an observer that covers all values.", part, rows, observer="minmax"),
        ]
        yield _symptom("clipping", rows, message, remedies)


def _more_weight_bits(case: Case, rows: list[SiteRow]) -> Iterator[Remedy]:
    bits = _least_bits(rows)
    if bits < 16:
        override = overrides.rules(case.simulation, (case.sites(rows), {"weight": {"bits": _wider(bits)}}))
        yield Remedy(f"Give these weights {_wider(bits)} bits.", (override,))


def _in_fp8(case: Case, rows: list[SiteRow]) -> dict[str, dict[str, str]]:
    """The settings that give those of these tensors which are in FP4 the grids of the preset `fp8`."""
    quantizers = case.simulation.quantizers.by_name
    narrow = {row["tensor"] for row in rows if row["quantizer"] and quantizers[row["quantizer"]].spec.format == "e2m1"}
    parts = {"weight": ("weight", "channel"), "input": ("input_activation", "token")}
    return {part: {"format": "e4m3", "granularity": per} for tensor, (part, per) in parts.items() if tensor in narrow}


def sensitive_layers(case: Case) -> Iterator[Symptom]:
    whole = case.contents.sqnr
    if whole is None:
        return
    worst = [row for row in case.contents.layers[:3] if row["alone"] and row["sqnr"] < whole + _FIFTH_DB]
    worst = [row for row in worst if row["layer"] not in case.explained]
    if not worst:
        return
    names = [row["layer"] for row in worst]
    rows = [row for row in case.contents.sites if row["layer"] in names]
    weights = [row for row in rows if row["tensor"] == "weight"]
    remedies = []
    if weights:
        for advice, settings in (
            ("Give these weights a range per channel.", {"granularity": "channel"}),
            ("Choose these weights' ranges by least error.", {"observer": "mse"}),
        ):
            if "observer" in settings or any("per tensor" in row["grid"] for row in weights):
                override = overrides.rules(case.simulation, (case.sites(weights), {"weight": settings}))
                remedies.append(Remedy(advice, (override,)))
        remedies += _more_weight_bits(case, weights)
    bits = _least_bits([row for row in rows if row["tensor"] != "weight"])
    if bits < 16:
        layers = sites_by_layer(case.simulation)
        override = overrides.activation_bits(
            case.simulation, [s.plan for name in names for s in layers[name]], _wider(bits)
        )
        remedies.append(Remedy(f"Give these activations {_wider(bits)} bits.", (override,)))
    if parts := _in_fp8(case, rows):
        override = overrides.rules(case.simulation, (case.sites(weights or rows), parts))
        remedies.append(Remedy("Run these layers in FP8.", (override,)))
    figures = ", ".join(f"{row['layer']} ({decibels(row['sqnr'])} alone)" for row in worst)
    message = f"Much of the output's noise comes from {counted(len(worst), 'layer')}: {figures}."
    yield Symptom("sensitive_layers", names, set(names), message, remedies)


def coarse_grids(case: Case) -> Iterator[Symptom]:
    contents, config = case.contents, case.simulation.config
    if contents.sqnr is None or contents.sqnr >= POOR_DB:
        return
    parts = contents.sqnr_by_part or {"weights" if case.simulation.quantizers.weights else "activations": contents.sqnr}
    worse = min(parts, key=parts.__getitem__)
    spec = config.weight if worse == "weights" else config.input_activation or config.output_activation
    if spec is None:
        return
    part, observer = ("weight", "mse") if worse == "weights" else ("activation", "histogram")
    remedies = [Remedy("Choose their ranges by least error.", (f"{part}.observer={observer}",))]
    if worse == "weights" and spec.granularity == "tensor":
        remedies.insert(0, Remedy("Use per-channel weights.", ("weight.granularity=channel",)))
    if spec.bits < 16:
        advice = f"If the accuracy after training is too low, give them {_wider(spec.bits)} bits."
        remedies.append(Remedy(advice, (f"{part}.bits={_wider(spec.bits)}",)))
    if wider := _in_fp8(case, contents.sites):
        changes = tuple(f"{name}.{key}={value}" for name, settings in wider.items() for key, value in settings.items())
        remedies.append(Remedy("If the accuracy after training is too low, use FP8.", changes))
    message = f"The {spec.bits}-bit {worse} alone bring the output down to {decibels(parts[worse])}."
    yield Symptom("coarse_grids", [], set(), message, remedies)


# From the particular to the general: the last two speak only of what those before them leave unexplained.
SYMPTOMS: tuple[Callable[[Case], Iterator[Symptom]], ...] = (
    outliers,
    lost_channels,
    clipping,
    sensitive_layers,
    coarse_grids,
)
