"""Finds norms and GELUs that a model spells out op by op. Hardware runs each as one op, and so they are quantized."""

from __future__ import annotations

from collections.abc import Mapping

from qat.intercept.dataflow import Dataflow, reachable

_ROOTS = frozenset({"rsqrt", "sqrt"})
_SCALAR_STEPS = frozenset({"add", "mul", "div", "pow", "clamp"}) | _ROOTS


class Units:
    def __init__(self, flow: Dataflow, users: Mapping[str, list[str]], activations: set[str]) -> None:
        self.flow = flow
        self.nodes = flow.nodes
        self.users = users
        self.activations = activations
        self.ends: dict[str, str] = {}  # the last op of each unit, and the unit's kind
        self.inside: set[str] = set()  # its other ops
        for key in self.nodes:
            self._find_norm(key)
            self._find_gelu(key)

    def _only_activation(self, key: str) -> str | None:
        """The one activation that an op reads, if it reads no other."""
        sources = [source for source in self.flow.sources(key) if source in self.activations]
        return sources[0] if len(sources) == 1 else None

    def _spread(self, key: str | None) -> list[str]:
        """The ops from a sum of squares to its root at `key`, or nothing if `key` is no such root."""
        chain: list[str] = []
        while key is not None and self.flow.is_kind(key, *_SCALAR_STEPS) and len(chain) < 6:
            chain.append(key)
            key = self._only_activation(key)
        if key is not None and self.flow.is_kind(key, "norm"):
            return [*chain, key]
        if (
            key is None
            or not self.flow.is_kind(key, "mean", "sum")
            or not any(self.flow.is_kind(step, "pow", *_ROOTS) for step in chain)
        ):
            return []
        square = self._only_activation(key)
        if square is not None and self.flow.is_kind(square, "pow", "mul") and self._only_activation(square):
            return [*chain, key, square]
        return []

    def _find_norm(self, key: str) -> None:
        """x / sqrt(mean(x²) + eps) · gain + bias, with x centred first or not."""
        if not self.flow.is_kind(key, "mul", "div") or key not in self.activations:
            return
        sources = self.flow.sources(key)
        inside = next((spread for source in sources if (spread := self._spread(source))), None)
        if inside is None or len(sources) < 2:
            return
        kind = "rms_norm"
        for centred in dict.fromkeys([*sources, *self.flow.sources(inside[-1])]):
            means = [source for source in self.flow.sources(centred) if self.flow.is_kind(source, "mean")]
            if means and self.flow.is_kind(centred, "sub"):
                inside, kind = [*inside, centred, *means], "layer_norm"
        end = key
        for step in ("mul", "add"):
            users = self.users.get(end, [])
            follows = len(users) == 1 and self.flow.is_kind(users[0], step) and self._only_activation(users[0]) == end
            if follows and self.nodes[users[0]].path == self.nodes[key].path:
                inside.append(end)
                end = users[0]
        self.inside.update(inside)
        self.ends[end] = kind

    def _find_gelu(self, key: str) -> None:
        """x · (1 + tanh(polynomial of x)) / 2, or the same with erf, in any order of the factors."""
        if not self.flow.is_kind(key, "tanh", "erf"):
            return
        chain = [key]
        while len(self.flow.sources(chain[-1])) == 1 and len(users := self.users.get(chain[-1], [])) == 1:
            if users[0] in chain or not self.flow.is_kind(users[0], "add", "mul"):
                return
            chain.append(users[0])
        end = chain[-1]
        others = [source for source in self.flow.sources(end) if source not in chain]
        if len(chain) < 3 or not self.flow.is_kind(end, "mul") or len(others) != 1:
            return
        x = others[0]
        if self.flow.is_kind(x, "mul", "div") and len(self.flow.sources(x)) == 1 and self.users[x] == [end]:
            (x,) = self.flow.sources(x)

        def within(step: str) -> bool:
            return step != x and self.flow.is_kind(step, "tanh", "erf", *_SCALAR_STEPS)

        found = reachable([end], lambda step: self.flow.sources(step) if within(step) else ())
        if all(within(step) for step in found - {x}):
            self.inside |= found - {x, end}
            self.ends[end] = "gelu"
