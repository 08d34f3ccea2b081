"""What recorded passes saw: the ops that ran on float tensors, and which fed which."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

# "factor" is a weight where it is a constant of the model, and data otherwise. "other" is never quantized.
Role = Literal["data", "weight", "factor", "bias", "state", "mask", "other"]

# A source is a node's key, or a leaf: one of these, or one of the prefixes and a name.
CONSTANT = "#constant"  # made inside the model from no float tensor: a position table, a cast of integers
MASK = "#mask"  # holds -inf, or a huge negative number in its place
INPUT, PARAMETER, BUFFER = "#input:", "#parameter:", "#buffer:"

# Further calls of one expression within one forward pass share the last site.
MAX_OCCURRENCES = 32


def split_label(expression: str) -> tuple[str, str]:
    """An expression, and the labels that follow it: of numbered module calls (^), then of a decomposed function."""
    expression, _, label = expression.partition(" ")
    return expression, label


def split_number(expression: str) -> tuple[str, int]:
    """The text of an expression, and how often its function has that."""
    found = re.fullmatch(r"(.*)#\d+/(\d+)", expression)
    return (found[1], int(found[2])) if found else (expression, 1)


@dataclass(frozen=True)
class Line:
    """An expression in the user's source."""

    expression: str
    function: str
    outline: str = ""


@dataclass(frozen=True)
class ModuleCall:
    """A line that calls a module."""

    module: str
    parent: str
    line: Line
    number: int


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    view: tuple[int, ...]  # the shape that the axes below refer to; differs only for grouped transposed convolutions
    output_axes: tuple[int, ...]
    input_axis: int  # the axis that the op sums over

    @property
    def channels(self) -> tuple[int, ...]:
        """The shape in which one value per output channel broadcasts against `view`."""
        return tuple(size if axis in self.output_axes else 1 for axis, size in enumerate(self.view))


@dataclass(frozen=True)
class Operand:
    sources: tuple[str, ...]  # several after a masked write, or where recordings differ; none for integers
    direct: bool = True  # no view or copy lies between
    role: Role = "data"
    layout: Layout | None = None  # if it can be a weight

    @property
    def tensor(self) -> str | None:
        """The name of the parameter or buffer, if the operand is exactly that."""
        if self.direct and len(self.sources) == 1 and self.sources[0].startswith((PARAMETER, BUFFER)):
            return self.sources[0].partition(":")[2]
        return None


@dataclass(frozen=True)
class Statistics:
    """The tensors of a BatchNorm, by name."""

    mean: str
    variance: str
    weight: str | None
    bias: str | None
    eps: float


@dataclass(frozen=True)
class Node:
    path: str  # of the module that runs it
    op: str  # its kind in the op table, or the name of a function that is not in it
    expression: str
    occurrence: int
    kind: str  # the op, made exact by its arguments: hardtanh(0, 6) is relu6
    operands: tuple[Operand, ...]
    function: str = ""
    known: bool = True
    outside: bool = False  # ran in no module's forward
    loss: bool = False
    updates_state: bool = False
    unsupported: str = ""
    rank: int = 0  # of its result
    statistics: Statistics | None = None
    in_eval: bool = False
    in_training: bool = True
    returned: bool = False  # left an outermost module
    is_result: bool = False  # left the recorded function
    is_complex: bool = False  # reads or gives complex numbers
    pole: int | None = None  # the slot in which a zero makes its result or its gradient infinite
    depthwise: bool = False  # a convolution with one filter for each channel
    stands_in: bool = False  # a BatchNorm that runs in place of a module which spells out the same arithmetic
    outline: str = ""  # of its expression

    @property
    def line(self) -> Line:
        return Line(split_label(self.expression)[0], self.function, self.outline)

    @property
    def steps(self) -> list[str]:
        """Where it stands in a decomposed function."""
        return [label for label in split_label(self.expression)[1].split() if not label.startswith("^")]

    @property
    def key(self) -> str:
        return f"{'!' if self.outside else ''}{self.path}|{self.op}|{self.expression}|{self.occurrence}"

    def merged(self, other: Node) -> Node:
        """One node for two sightings. Eval mode is what deploys, so its operands win over training's."""
        base = other if other.in_eval and not self.in_eval else self
        operands = base.operands
        if self.in_eval == other.in_eval:
            shared = tuple(_merge(a, b) for a, b in zip(self.operands, other.operands, strict=False))
            operands = shared + self.operands[len(shared) :] + other.operands[len(shared) :]
        returned, is_result = self.returned or other.returned, self.is_result or other.is_result
        in_training = self.in_training or other.in_training
        return replace(base, operands=operands, returned=returned, is_result=is_result, in_training=in_training)


def _merge(a: Operand, b: Operand) -> Operand:
    return replace(a, sources=tuple(sorted({*a.sources, *b.sources})), direct=a.direct and b.direct)


@dataclass
class Dataflow:
    nodes: dict[str, Node] = field(default_factory=dict)  # by key, in the order in which they first ran
    calls: list[ModuleCall] = field(default_factory=list)
    numbered: bool = True  # False for a plan of format 1, which told apart by count what now has a number

    def merged(self, others: Iterable[Dataflow]) -> Dataflow:
        flow = Dataflow(dict(self.nodes), list(self.calls), self.numbered)
        for other in others:
            flow.add(other.nodes.values())
            seen = {(call.module, call.parent, call.line.expression) for call in flow.calls}
            flow.calls += [call for call in other.calls if (call.module, call.parent, call.line.expression) not in seen]
        return flow

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            key = node.key
            seen = self.nodes.get(key)
            self.nodes[key] = node if seen is None or seen == node else seen.merged(node)

    def users(self) -> dict[str, list[str]]:
        """For each source, the keys of the nodes that read it."""
        users: dict[str, list[str]] = defaultdict(list)
        for key in self.nodes:
            for source in self.sources(key):
                users[source].append(key)
        return users

    def is_kind(self, key: str, *kinds: str) -> bool:
        return key in self.nodes and self.nodes[key].kind in kinds

    def sources(self, key: str) -> list[str]:
        node = self.nodes.get(key)
        return [] if node is None else list(dict.fromkeys(s for operand in node.operands for s in operand.sources))


def reachable(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(start)
    todo = list(found)
    while todo:
        for key in neighbours(todo.pop()):
            if key not in found:
                found.add(key)
                todo.append(key)
    return found
