"""Finds the parts of a dataflow that must stay in float: constants, masks, losses, and the inside of norms."""

from __future__ import annotations

from collections.abc import Iterable

from qat.config import op_kinds
from qat.intercept.dataflow import BUFFER, CONSTANT, INPUT, MASK, PARAMETER, Dataflow, Node, Operand, reachable
from qat.planning.units import Units

CONSTANT_REASON = "computes a constant, such as a position table or a derived weight"
MASK_REASON = "mask arithmetic"
LOSS_REASON = "loss or metric arithmetic"
UNUSED_REASON = "feeds no layer and no output in eval mode: a loss, a metric, a condition or training noise"
UNIT_REASON = "inside a hand-written norm or GELU, whose result is quantized"
STATE_REASON = "updates the model's state"
COMPLEX_REASON = "complex numbers have no integer grid"
POLE_REASON = "gives a divisor, or the operand of a root or logarithm, which must not be rounded to zero"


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
        self.units = Units(flow, self.users, self.activations)
        self.before_poles: set[str] = set()
        for key in reversed(self.nodes):
            if self._feeds_only_poles(key):
                self.before_poles.add(key)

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
            and (operand.role == "weight" or not self.from_state.isdisjoint(operand.sources))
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
        if node.is_complex and key not in self.layers:
            return COMPLEX_REASON
        if key in self.masked and node.kind != "matmul":
            return MASK_REASON
        if key in self.units.inside:
            return UNIT_REASON
        return POLE_REASON if key in self.before_poles else None

    def _feeds_only_poles(self, key: str) -> bool:
        """As the sum in log(x + 1e-8) does. A grid would round the 1e-8 away, and the gradient would be NaN."""
        node = self.nodes[key]
        if node.returned or node.kind in ("matmul", "batch_norm") or key in self.layers or key in self.units.ends:
            return False
        users = [user for user in self.users.get(key, ()) if user in self.deployed]
        return bool(users) and all(
            slot == self.nodes[user].pole
            or (user in self.before_poles and self.flow.is_kind(user, "mean", "sum", "avg_pool"))
            for user in users
            for slot, operand in enumerate(self.nodes[user].operands)
            if key in operand.sources
        )

    def _find_masked(self) -> set[str]:
        """Values that hold a mask. No grid covers both them and the scores beside them."""

        def carriers(key: str) -> list[str]:
            users = [user for user in self.users.get(key, ()) if user not in self.layers]
            return [user for user in users if self.nodes[user].kind not in op_kinds.ABSORBS_MASK]

        def carried(key: str) -> list[str]:
            return [
                source for source in self.flow.sources(key) if not self.flow.is_kind(source, *op_kinds.ABSORBS_MASK)
            ]

        # A mask may be all zeros while it is recorded, so also go by shape: what is added to scores before a
        # softmax, and comes from no weight, is a mask.
        scores = [
            source
            for node in self.nodes.values()
            for operand in node.operands
            if node.kind == "softmax" or operand.role == "mask"
            for source in operand.sources
        ]
        sums = reachable(scores, lambda key: self.flow.sources(key) if self.flow.is_kind(key, "add", "sub") else ())
        sums -= reachable(self.layers, carried)  # no layer reads masked scores, so these are residual connections
        adds_mask = [
            key for key in sums if self.flow.is_kind(key, "add", "sub", "matmul") and self._has_plain_addend(key)
        ]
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
