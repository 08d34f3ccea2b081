"""Chooses the few findings that matter. A remedy is offered only if the target takes it, and is tried first."""

from __future__ import annotations

from collections.abc import Iterator

from qat.config import QuantConfig
from qat.report import overrides
from qat.report.bench import Bench
from qat.report.contents import Finding
from qat.report.symptoms import POOR_DB, SYMPTOMS, Case, Remedy, Symptom, coarse_grids
from qat.report.text import counted
from qat.tables import some

_GOOD_DB = 30  # above this, only severe symptoms matter
_CLEAR_GAIN_DB = 3  # half the noise: no dearer remedy is tried
_LEAST_GAIN_DB = 1


def find(case: Case, bench: Bench | None) -> list[Finding]:
    """Faults of the set-up first, then the rest by what mending them gains."""
    before = None if bench is None else bench.baseline
    sqnr = case.contents.sqnr
    is_good = sqnr is None or sqnr >= _GOOD_DB
    ranked: list[tuple[bool, float, Finding]] = []
    for diagnose in SYMPTOMS:
        offered = [finding for *_, finding in ranked]
        if diagnose is coarse_grids and any(_may_suffice(finding) for finding in offered):
            break
        for symptom in diagnose(case):
            if is_good and not symptom.severe:
                continue
            if not symptom.severe:
                repeated = [tuple(finding["overrides"]) for finding in offered if finding["overrides"]]
                symptom.remedies[:] = [remedy for remedy in symptom.remedies if remedy.overrides not in repeated]
            remedy, after = _best_remedy(case.simulation.config, symptom, bench)
            gain = 0.0 if before is None or after is None else after - before
            if symptom.severe or gain >= _LEAST_GAIN_DB:
                advice = remedy.advice + overrides.cost(case.simulation, remedy.overrides)
                finding = _finding(symptom.kind, symptom.names, symptom.message, advice)
                finding.update({"overrides": list(remedy.overrides), "sqnr_before": before, "sqnr_after": after})
                ranked.append((symptom.severe, gain, finding))
                if symptom.severe or gain >= _CLEAR_GAIN_DB:
                    case.explained |= symptom.layers
    # More bits everywhere gain the most, and are the last resort.
    ranked.sort(key=lambda item: (item[2]["kind"] != "coarse_grids", *item[:2]), reverse=True)
    return [*_set_up_faults(case), *(finding for *_, finding in ranked)]


def _may_suffice(finding: Finding) -> bool:
    after = finding["sqnr_after"]
    return bool(finding["overrides"]) if after is None else after >= POOR_DB


def _best_remedy(config: QuantConfig, symptom: Symptom, bench: Bench | None) -> tuple[Remedy, float | None]:
    """The first remedy that clearly helps, or else the best; and the output's SQNR with it."""
    best: tuple[Remedy, float | None] | None = None
    for remedy in symptom.remedies:
        changed = overrides.applied(config, remedy.overrides)
        if changed is None or (changed == config and not remedy.recalibrated):
            continue
        if bench is None or bench.baseline is None or not remedy.triable:
            if best is None and (symptom.severe or remedy.triable):
                return remedy, None
            continue
        after = bench.trial(changed, remedy.recalibrated)
        if after is not None and after >= bench.baseline + _CLEAR_GAIN_DB:
            return remedy, after
        if best is None or best[1] is None or (after is not None and after >= best[1] + _LEAST_GAIN_DB):
            best = remedy, after
    return best or (Remedy("The target takes no setting that would mend it."), None)


def _finding(kind: str, names: list[str], message: str, fix: str) -> Finding:
    return Finding(kind=kind, names=names, message=message, fix=fix, overrides=[], sqnr_before=None, sqnr_after=None)


def _set_up_faults(case: Case) -> Iterator[Finding]:
    """What no override mends."""
    simulation, contents = case.simulation, case.contents
    if simulation.config.enabled and not simulation.enabled:
        message = "Quantization is switched off, as in a float warm-up. This report shows the model with it on."
        yield _finding("switched_off", [], message, "Use a checkpoint from after schedule.start.")
    if names := sorted(simulation.disabled_names):
        message = f"These quantizers are disabled: {some(names)}. This report shows the model with them on."
        yield _finding("switched_off", names, message, "Enable them, or leave them in float with a rule.")
    for reason, rows in contents.floats_by_reason().items():
        if names := [row["name"] for row in rows if not row["intended"]]:
            message = f"{counted(len(names), 'op')} ran in float by accident: {some(names)}."
            yield _finding("float", names, message, f"Reason: {reason}.")
    # A train-only branch has no range after calibration, and needs none.
    nodes = simulation.flow.nodes
    deployed = {site.name for site in simulation.plan.sites if nodes[site.node].in_eval}
    unknown = {quantizer.name for quantizer in simulation.quantizers if not quantizer.ready}
    used = dict.fromkeys(row["quantizer"] for row in contents.sites if row["site"] in deployed)
    if names := [name for name in used if name is not None and name in unknown]:
        message = f"No range is known yet for {some(names)}."
        yield _finding("no_range", names, message, "Call qat.calibrate with data that reaches them, or train.")
    met = [name for name, found in case.statistics.items() if found.nonfinite]
    if names := list(dict.fromkeys([*met, *simulation.quantizers.nonfinite_steps()])):
        message = f"NaN or infinite values reached {some(names)}. Ranges and figures leave them out."
        yield _finding("nonfinite", names, message, "Look for their source in the data, or before the first of these.")
    if contents.batches and contents.sites and contents.sqnr is None:
        message = "The model gave no float output to compare, so sensitivity is not measured and no remedy is tried."
        yield _finding("no_output", [], message, "Pass a forward= that returns its scores, as tensors of fixed shape.")
