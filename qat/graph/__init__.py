"""Injection: every module is a scope, and every op is a site. `docs/architecture.md` has the whole picture."""

from qat.graph.runtime import Runtime, runtime_of
from qat.graph.state import restore

__all__ = ["Runtime", "restore", "runtime_of"]
