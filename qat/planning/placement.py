"""Decides which ops run in integers, from the kernels that the target has. Pure, like the planner that asks it.

A layer with a kernel always does. An op between layers does only where that keeps integers flowing from one layer to
the next: a conv net is then in integers from end to end, while a transformer's residual stream, and whatever follows
the last layer, stay in float.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qat.config import QuantConfig, op_kinds
from qat.intercept.dataflow import Dataflow, Operand
from qat.planning import analysis as reasons
from qat.planning.analysis import Analysis
from qat.planning.plan import Plan, SitePlan

NO_KERNEL = "the target runs this op in float"
AMONG_FLOATS = "lies among float ops, where rounding would cost accuracy and save no time"
AFTER_LAYERS = "follows the last layer, so its result keeps its full resolution"
# An op that is in float for one of these reasons is no layer of the deployed model.
NO_LAYERS = (
    *(reasons.CONSTANT_REASON, reasons.MASK_REASON, reasons.LOSS_REASON),
    *(reasons.UNUSED_REASON, reasons.STATE_REASON, reasons.COMPLEX_REASON),
)


class Placed(NamedTuple):
    """Which of an op's activations are quantized."""

    inputs: bool
    output: bool
    reason: str = ""  # why neither is


class Placement:
    def __init__(self, config: QuantConfig, analysis: Analysis, kinds: Mapping[str, str], chains: Mapping[str, str]):
        """
        Args:
            kinds: The kind of each op that may have quantizers, by its key.
            chains: For an op that can fuse with the next one, that one.
        """
        self.config, self.target, self.analysis = config, config.target, analysis
        self.nodes, self.kinds, self.chains = analysis.nodes, kinds, chains
        self.heads = {key: key for key in kinds if key not in chains.values()}  # the first op of each op's group
        self.tails: dict[str, str] = {}
        for head in list(self.heads):
            tail = head
            while tail in chains and chains[tail] not in self.heads:
                tail = chains[tail]
                self.heads[tail] = head
            self.tails[head] = tail
        self.pinned = {head for key, head in self.heads.items() if self._is_pinned(key)}
        self.layers = {head for head in self.tails if self._is_integer_layer(head)}
        self.between = {head for head in self.tails if self._may_be_integer(head)} - self.layers - self.pinned
        self.integer = self.pinned | self.layers | self.between
        # Start with all that could be, and drop those that do not hold until none is left to drop.
        while dropped := {head for head in self.between & self.integer if not self._holds(head)}:
            self.integer -= dropped

    def of(self, key: str) -> Placed:
        head = self.heads[key]
        if head in self.integer:
            if self._gives_integers(head):
                return Placed(True, True)
            return Placed(key == head, False, self._reason(key))
        return Placed(False, False, self._reason(key))

    def _reason(self, key: str) -> str:
        if self.kinds[key] not in self.target.kernels:
            return NO_KERNEL
        return AMONG_FLOATS if key in self.analysis.before_layers else AFTER_LAYERS

    def _is_pinned(self, key: str) -> bool:
        """Whether the user has asked for this op's quantizers, by registering it or with a rule."""
        kind, is_layer = self.kinds[key], key in self.analysis.layers
        return kind not in op_kinds.BUILT_IN or self.config.pins(self.nodes[key].path, kind, is_layer)

    def _kernel(self, key: str) -> str:
        """A product with a weight is a linear layer, however it is spelled."""
        return "linear" if self.kinds[key] == "matmul" and key in self.analysis.layers else self.kinds[key]

    def _is_integer_layer(self, key: str) -> bool:
        if self._kernel(key) == "matmul":
            return self.config.attention == "inside"
        return key in self.analysis.layers and self._kernel(key) in self.target.kernels

    def _may_be_integer(self, key: str) -> bool:
        node = self.nodes[key]
        if self.kinds[key] not in self.target.kernels or key in self.analysis.layers or key in self.analysis.masked:
            return False
        # The kernels take no Python number, and a gain or a position table is not worth a grid.
        has_operands = len(node.operands) >= (2 if node.kind in op_kinds.BINARY else 1)
        return has_operands and all(map(self.analysis.is_activation, node.operands))

    def _readers(self, key: str) -> list[str]:
        return [user for user in self.analysis.users.get(key, ()) if user in self.analysis.deployed]

    def _gives_integers(self, head: str) -> bool:
        if head not in self.layers or head in self.pinned or self._kernel(head) not in self.target.float_results:
            return True
        readers = self._readers(self.tails[head])
        return bool(readers) and self.integer.issuperset(readers)

    def _holds(self, head: str) -> bool:
        if not all(map(self._arrives_in_integers, self.nodes[head].operands)):
            return False
        readers = self._readers(self.tails[head])
        if not self.layers.isdisjoint(readers):
            return True
        if not readers and not self.target.float_results:
            return True  # a runtime whose layers give only integers is for chips that may have nothing else
        could_be = self.between | self.pinned
        return not self.integer.isdisjoint(readers) and could_be.issuperset(readers)

    def _arrives_in_integers(self, operand: Operand) -> bool:
        """Whether it is on a grid, is an activation function of values that are, or is rounded for a layer anyway."""
        return all(
            self._is_on_grid(source) or self._is_lookup(source) or not self.layers.isdisjoint(self._readers(source))
            for source in operand.sources
        )

    def _is_on_grid(self, key: str) -> bool:
        return self.heads.get(key) in self.integer and self._gives_integers(self.heads[key])

    def _is_lookup(self, key: str) -> bool:
        return self.kinds.get(key) in op_kinds.ACTIVATIONS and all(
            map(self._is_on_grid, self.analysis.flow.sources(key))
        )


def missing_kernels(config: QuantConfig, plan: Plan) -> str | None:
    """What keeps these grids from a CPU's integer kernels, if anything does."""
    activations = [planned.spec for planned in plan.quantizers if planned.weight is None]
    weights = [planned.spec for planned in plan.quantizers if planned.weight is not None]
    if any(spec.bits > 8 for spec in (*activations, *weights)):
        return "A CPU has no kernels for more than 8 bits, so those layers run in float. Time the file on its own chip."
    if activations and any(spec.mapping == "affine" and spec.granularity == "channel" for spec in weights):
        return "Weights with a zero point for each channel miss the fast kernels. Train with weight.mapping=symmetric."
    if activations and config.bias == "float" and config.weight in weights:
        has_scale = not any(spec.dynamic or spec.group_size for spec in (*activations, *weights))
        return "Integer kernels need an integer bias. Train with bias=int32." if has_scale else None
    return None


def unsupported(config: QuantConfig, flow: Dataflow, plan: Plan) -> list[tuple[SitePlan, str]]:
    """The ops that no file for the target can hold, each with the entry of `target.unsupported` that says so."""
    return [
        (site, entry)
        for site in plan.sites
        for entry in (site.kind, f"{site.kind}{flow.nodes[site.node].rank - 2}d")
        if entry in config.target.unsupported and site.float_reason not in NO_LAYERS
    ]


def integer_layers(plan: Plan) -> set[str]:
    """The layers whose input and weight are both on grids that a CPU's integer kernels take."""
    return {
        site.name
        for site in plan.sites
        if site.weights and site.input_grid is not None
        if all(plan.quantizers[index].spec.bits <= 8 for index in (site.input_grid, *site.weights.values()))
    }
