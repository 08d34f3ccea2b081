"""Finds a transformer's residual stream. A few of its channels are so large that 8 bits leave the rest no levels."""

from __future__ import annotations

from dataclasses import replace

from qat.config import OpSpecs, QuantConfig
from qat.intercept.dataflow import reachable
from qat.planning.analysis import Analysis

_NORMS = ("layer_norm", "rms_norm")


class ResidualStream:
    """The sums that a norm reads, and what is added into them. The target says how many bits they get."""

    def __init__(self, config: QuantConfig, analysis: Analysis) -> None:
        self.config = config
        self.readers: set[str] = set()  # the ops whose inputs are in the stream
        self.writers: set[str] = set()  # the ops whose results are
        if config.target.residual_bits is None:
            return
        flow, units = analysis.flow, analysis.units

        def sums_behind(key: str) -> list[str]:
            found = (source for source in flow.sources(key) if flow.is_kind(source, "add"))
            return [source for source in found if source not in units.inside and source not in units.ends]

        norms = [key for key in flow.nodes if units.ends.get(key, flow.nodes[key].kind) in _NORMS]
        for norm in norms:
            steps = reachable([norm], lambda key: units.inside.intersection(flow.sources(key)))
            if sums := reachable([found for step in steps for found in sums_behind(step)], sums_behind):
                self.readers |= {norm, *sums}
                self.writers |= sums
        addends = {source for key in self.writers for source in flow.sources(key)}
        self.writers |= {key for key in addends if key in analysis.layers or key in norms or flow.is_kind(key, "mul")}

    def widen(self, key: str, specs: OpSpecs) -> OpSpecs:
        """A grid that a rule has changed is left as it is."""
        for part, members in (("input_activation", self.readers), ("output_activation", self.writers)):
            spec, usual = getattr(specs, part), getattr(self.config, part)
            if key in members and spec and usual and spec.bits == usual.bits:
                specs = replace(specs, **{part: self.config.target.widened(spec)})  # type: ignore[arg-type]
        return specs
