"""`qat.report`, and what it returns."""

from __future__ import annotations

import torch
from torch import nn

from qat.api import prepared_runtime
from qat.report import coverage, text
from qat.report.contents import Contents


class Report:
    """What is quantized and what is not. Print it, or read its rows."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.sites = contents.sites
        self.floats = contents.floats

    def __repr__(self) -> str:
        return text.full(self._contents)


@torch.no_grad()
def report(model: nn.Module) -> Report:
    """List every site with its grid and range, and all that runs in float with the reason."""
    runtime = prepared_runtime(model)
    title = f"{type(runtime.model).__name__} at {runtime.config.name} for {runtime.config.target.name}"
    return Report(Contents(title, coverage.site_rows(runtime), coverage.float_rows(runtime, runtime.sites.unplanned)))
