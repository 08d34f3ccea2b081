"""Injection: every module is a scope, and every op is a site. `docs/architecture.md` has the whole picture."""

from qat.graph.runtime import Runtime as Runtime
from qat.graph.runtime import runtime_of as runtime_of
