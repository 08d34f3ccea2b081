"""Finds the parts of a dataflow that must stay in float: constants, masks, losses, and the inside of norms."""

from __future__ import annotations

from collections.abc import Iterable

from qat.graph import ops
from qat.graph.dataflow import BUFFER, CONSTANT, INPUT, MASK, PARAMETER, Dataflow, Node, Operand, reachable

CONSTANT_REASON = "computes a constant, such as a position table or a derived weight"
MASK_REASON = "mask arithmetic"
LOSS_REASON = "loss or metric arithmetic"
UNUSED_REASON = "feeds no layer and no output in eval mode: a loss, a metric, a condition or training noise"
NORM_REASON = "inside a normalization, whose result is quantized"
STATE_REASON = "updates the model's state"

_ROOTS = frozenset({"rsqrt", "sqrt"})
_SCALAR_STEPS = frozenset({"add", "mul", "div", "pow", "clamp"}) | _ROOTS


class Analysis:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes = flow.nodes
        self.users = flow.users()
        leaves = [source for source in self.users if source.startswith("#")]
        self.from_parameters = self._downstream(leaf for leaf in leaves if leaf.startswith(PARAMETER))
        self.from_state = self.from_parameters | self._downstream(leaf for leaf in leaves if leaf.startswith(BUFFER))

        layers = {key for key, node in self.nodes.items() if self._always_layer(node)}
        self.activations = self._downstream([*layers, *(leaf for leaf in leaves if leaf.startswith(INPUT))])
        self.layers = layers | {key for key in self.activations & self.nodes.keys() if self.weights(self.nodes[key])}
        products = [key for key, node in self.nodes.items() if node.kind == "matmul" and key in self.activations]
        self.computed = self._downstream([*self.layers, *products])  # what cannot be a mask

        losses = self._downstream(key for key, node in self.nodes.items() if node.loss)
        layers = {key for key in self.layers if not self.nodes[key].loss}
        self.before_layers = reachable(layers, flow.sources)
        returned = (key for key, node in self.nodes.items() if node.returned and key not in losses)
        self.deployed = self.before_layers | reachable(returned, flow.sources)
        self.masked = self._find_masked()
        self.norm_ends: dict[str, str] = {}  # the last op of each hand-written norm, and the kind of that norm
        self.in_norms: set[str] = set()
        for key in self.nodes:
            self._find_norm(key)

    def _downstream(self, start: Iterable[str]) -> set[str]:
        return reachable(start, lambda key: self.users.get(key, ()))

    def _always_layer(self, node: Node) -> bool:
        """Whether the op applies weights even if no float input leads to it, as after `ids.float()`."""
        factors = [operand for operand in node.operands if operand.role == "factor"]
        if len(factors) == 2 and sum(self.is_parameter(operand) for operand in factors) == 1:
            return any(CONSTANT in operand.sources for operand in factors)
        return any(operand.role == "weight" for operand in node.operands)

    def is_activation(self, operand: Operand) -> bool:
        return not self.activations.isdisjoint(operand.sources)

    def is_parameter(self, operand: Operand) -> bool:
        return not self.from_parameters.isdisjoint(operand.sources)

    def is_masked(self, operand: Operand) -> bool:
        return not self.masked.isdisjoint(operand.sources)

    def weights(self, node: Node) -> list[int]:
        """The slots that hold the op's weights."""
        return [
            slot
            for slot, operand in enumerate(node.operands)
            if operand.role in ("weight", "factor")
            and not self.is_activation(operand)
            and ((operand.role == "weight" and node.kind != "rnn") or not self.from_state.isdisjoint(operand.sources))
        ]

    def float_reason(self, key: str) -> str | None:
        """Why this op stays in float whatever the config says."""
        node = self.nodes[key]
        if node.loss:
            return LOSS_REASON
        if node.updates_state:
            return STATE_REASON
        if key not in self.activations:
            return CONSTANT_REASON
        if key not in self.deployed:
            return LOSS_REASON if node.outside else UNUSED_REASON
        if key in self.masked and node.kind != "matmul":
            return MASK_REASON
        return NORM_REASON if key in self.in_norms else None

    def _find_masked(self) -> set[str]:
        """Values that hold a mask. No grid covers both them and the scores beside them."""

        def carriers(key: str) -> list[str]:
            users = [user for user in self.users.get(key, ()) if user not in self.layers]
            return [user for user in users if self.nodes[user].kind not in ops.ABSORBS_MASK]

        # A mask may be all zeros while it is recorded, so also go by shape: what is added to scores before a
        # softmax, and comes from no weight, is a mask.
        scores = [
            source
            for node in self.nodes.values()
            for operand in node.operands
            if node.kind == "softmax" or operand.role == "mask"
            for source in operand.sources
        ]
        sums = reachable(scores, lambda key: self.flow.sources(key) if self._is(key, "add", "sub") else ())
        adds_mask = [key for key in sums if self._is(key, "add", "sub", "matmul") and self._has_plain_addend(key)]
        masked = reachable([MASK, *adds_mask], carriers)
        mask_arguments = set(scores) - {
            s for n in self.nodes.values() if n.kind == "softmax" for s in n.operands[0].sources
        }
        for key in reversed(self.nodes):  # arithmetic that only makes a mask out of a float input
            users = self.users.get(key, ())
            if key not in self.computed and (key in mask_arguments or (users and masked.issuperset(users))):
                masked.add(key)
        return masked

    def _has_plain_addend(self, key: str) -> bool:
        node = self.nodes[key]
        addends = [operand for operand in node.operands if node.kind != "matmul" or operand.role == "mask"]
        return any(self.computed.isdisjoint(addend.sources) and not self.is_parameter(addend) for addend in addends)

    def _is(self, key: str, *kinds: str) -> bool:
        return key in self.nodes and self.nodes[key].kind in kinds

    def _only_activation(self, key: str) -> str | None:
        """The one activation that an op reads, if it reads no other."""
        sources = [source for source in self.flow.sources(key) if source in self.activations]
        return sources[0] if len(sources) == 1 else None

    def _spread(self, key: str | None) -> list[str]:
        """The ops from a sum of squares to its root at `key`, or nothing if `key` is no such root."""
        chain: list[str] = []
        while key is not None and self._is(key, *_SCALAR_STEPS) and len(chain) < 6:
            chain.append(key)
            key = self._only_activation(key)
        if key is not None and self._is(key, "norm"):
            return [*chain, key]
        if key is None or not self._is(key, "mean", "sum") or not any(self._is(step, "pow", *_ROOTS) for step in chain):
            return []
        square = self._only_activation(key)
        if square is not None and self._is(square, "pow", "mul") and self._only_activation(square):
            return [*chain, key, square]
        return []

    def _find_norm(self, key: str) -> None:
        """Treat x / sqrt(mean(x²) + eps) · gain + bias as one op, as hardware does."""
        if not self._is(key, "mul", "div") or key not in self.activations:
            return
        sources = self.flow.sources(key)
        inside = next((spread for source in sources if (spread := self._spread(source))), None)
        if inside is None or len(sources) < 2:
            return
        kind = "rms_norm"
        for centred in dict.fromkeys([*sources, *self.flow.sources(inside[-1])]):
            means = [source for source in self.flow.sources(centred) if self._is(source, "mean")]
            if means and self._is(centred, "sub"):
                inside, kind = [*inside, centred, *means], "layer_norm"
        end = key
        for step in ("mul", "add"):
            users = self.users.get(end, [])
            follows = len(users) == 1 and self._is(users[0], step) and self._only_activation(users[0]) == end
            if follows and self.nodes[users[0]].path == self.nodes[key].path:
                inside.append(end)
                end = users[0]
        self.in_norms.update(inside)
        self.norm_ends[end] = kind
