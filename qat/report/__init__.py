"""Tables and plots for people. `docs/accuracy.md` says how to read them."""

from qat.report.api import report

__all__ = ["report"]
