"""`qat.report`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError
from qat.files import atomic_path
from qat.methods import history
from qat.methods.rounding import has_rounded
from qat.report import coverage, findings, page, sensitivity, text, tracking
from qat.report.bench import Bench
from qat.report.contents import Contents
from qat.report.symptoms import Case
from qat.simulation.inputs import call_with, require_simulation


class Report:
    """What is quantized, how well, and what to change. Print it, save it, or read its rows.

    Attributes:
        sites: A dict for each tensor of each site.
        floats: A dict for each op and parameter that stays in float.
        layers: A dict for each layer, the most sensitive first.
        findings: A dict for each finding, the most important first.
        sqnr: Of the output against that in float, in dB.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.sites = contents.sites
        self.floats = contents.floats
        self.layers = contents.layers
        self.findings = contents.findings
        self.sqnr = contents.sqnr

    def __repr__(self) -> str:
        return text.full(self._contents)

    def summary(self) -> str:
        """The head of the printed report: the counts, the output's SQNR and the findings."""
        return text.summary(self._contents)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained page (`.html`), or the rows of `sites` and `floats` (`.csv`)."""
        target = Path(path).expanduser()
        suffix = target.suffix.lower()
        if suffix not in (".html", ".htm", ".csv"):
            raise QatError(f"Cannot save a report as {target.name!r}. End the name in .html or .csv.")
        try:
            with atomic_path(target) as scratch:
                if suffix == ".csv":
                    text.write_csv(self._contents, scratch)
                else:
                    scratch.write_text(page.render(self._contents), encoding="utf-8")
        except OSError as error:
            raise QatError(f"Cannot write {target}: {error.strerror}. Save the report elsewhere.") from error
        return target

    def log_to_wandb(self, run: Any) -> None:
        """Send the tables, the plots and the page to a run, such as `wandb.run` or `WandbLogger.experiment`."""
        if not hasattr(run, "log"):
            raise QatError(f"log_to_wandb takes a run, as from wandb.init() or WandbLogger.experiment, not {run!r}.")
        tracking.log(self._contents, run)


def report(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    forward: Callable[[Any], Any] | None = None,
    sensitivity_passes: int = 100,
) -> Report:
    """List every site with its grid and range, and all that stays in float. The model is not changed.

    Args:
        batches: As for `calibrate`. With them, the report also measures sites and layers, and tries remedies.
        forward: Called with each batch in place of the model, for loaders that yield labels too.
        sensitivity_passes: The most passes over the first batch that measuring the layers may take.
    """
    simulation = require_simulation(model)
    if isinstance(batches, (Tensor, Mapping)):
        raise QatError("qat.report takes an iterable of batches, not one batch. Pass [batch].")
    if batches is None and forward is not None:
        raise QatError("qat.report got forward= but no batches to call it with.")
    if not isinstance(sensitivity_passes, int) or sensitivity_passes < 0:
        raise QatError(f"sensitivity_passes must be a whole number, 0 or more, not {sensitivity_passes!r}.")
    with torch.inference_mode(False), torch.no_grad():
        bench = None
        if batches is not None and simulation.config.enabled:
            bench = Bench(simulation, forward or partial(call_with, simulation.model), batches)
        unplanned = {**simulation.sites.unplanned, **(bench.simulation.sites.unplanned if bench else {})}
        contents = Contents(
            title=f"{type(simulation.model).__name__} at {simulation.config.name} for {simulation.config.target.name}",
            sites=coverage.site_rows(simulation),
            floats=coverage.float_rows(simulation, unplanned),
            courses=history.courses(simulation),
            rounded=has_rounded(simulation),
        )
        if bench is not None:
            _add_measurements(contents, bench, sensitivity_passes)
        contents.findings = findings.find(Case(simulation, contents, bench.statistics if bench else {}), bench)
    return Report(contents)


def _add_measurements(contents: Contents, bench: Bench, passes: int) -> None:
    contents.batches, contents.sqnr = bench.batches, bench.sqnr
    contents.sqnr_by_part = sensitivity.by_part(bench)
    contents.layers = sensitivity.by_layer(bench, passes)
    for row in contents.sites:
        found = bench.statistics.get(row["quantizer"] or "")
        if found is not None and found.count:
            row["sqnr"], row["clipped"] = found.sqnr, found.clipped / found.count
            row["levels_used"] = int(found.used.sum())
            contents.histograms[found.quantizer.name] = found.histogram()
