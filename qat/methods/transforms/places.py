"""Where a transform can act: channels that some parts write and only layers read, found from the dataflow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from qat.intercept.dataflow import CONSTANT, Node, reachable
from qat.methods.transforms.parts import Layer, Norm, Parts

# The slots of an op whose channels pass on to its result, so that a transform of them is one of the result.
Passing = Callable[[Node], Iterable[int]]

_HOMOGENEOUS = frozenset({"relu", "leaky_relu", "prelu", "max_pool", "avg_pool", "mean", "interpolate", "add", "sub"})


def homogeneous(node: Node) -> Iterable[int]:
    """Ops with f(s·x) = s·f(x) for a positive s."""
    return range(1 if node.kind == "prelu" else len(node.operands)) if node.kind in _HOMOGENEOUS else ()


class Region(NamedTuple):
    """Tensors that have the same channels, as keys in the dataflow's order."""

    carriers: set[str]
    starts: list[str]  # the carriers that do not pass on others
    ends: list[str]  # the ops that read a carrier and do not pass it on


def region_of(parts: Parts, start: str, passing: Passing) -> Region:
    nodes, users = parts.flow.nodes, parts.analysis.users

    def passed(key: str) -> list[str]:
        is_open = key in nodes and key not in parts.writers and key not in parts.analysis.units.inside
        return (
            [source for slot in passing(nodes[key]) for source in nodes[key].operands[slot].sources] if is_open else []
        )

    carriers = reachable([start], lambda key: [*passed(key), *(u for u in users.get(key, ()) if key in passed(u))])
    ends = {user for key in carriers for user in users.get(key, ()) if key not in passed(user)}
    starts = [*sorted(carriers - nodes.keys()), *(key for key in nodes if key in carriers and not passed(key))]
    return Region(carriers, starts, [key for key in nodes if key in ends])


@dataclass(frozen=True)
class Junction:
    """Channels that some parts write and some layers read. Residual sums make these several."""

    writers: list[Layer | Norm]
    readers: list[Layer]
    nodes: frozenset[str]  # that write them, pass them on or read them
    head: int = 1  # in attention's values, the channels of one head
    repeats: int = 1  # how many heads of queries read each of those

    @property
    def channels(self) -> int:
        return self.writers[0].channels

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in (*self.writers, *self.readers) for tensor in part.tensors]

    def spread(self, values: Tensor) -> Tensor:
        """From one value for each written channel, to one for each that is read."""
        return values.view(-1, 1, self.head).expand(-1, self.repeats, -1).flatten()

    def largest(self, values: Tensor) -> Tensor:
        """The way back."""
        return values.view(-1, self.repeats, self.head).amax(1).flatten()

    def rescale(self, factors: Tensor) -> None:
        """Divide each channel by its factor."""
        factors = factors.to(self.readers[0].weight.device)
        for part in self.writers:
            part.scale_outputs(1 / factors)
        for layer in self.readers:
            layer.scale_inputs(self.spread(factors))

    def disturb(self, powers_of_two: Tensor) -> None:
        """Rescale for a trial."""
        self.rescale(powers_of_two)


def junctions(parts: Parts, passing: Passing) -> Iterator[Junction]:
    nodes, seen = parts.flow.nodes, set[str]()
    for start, first in parts.writers.items():
        if start in seen:
            continue
        carriers, starts, ends = region_of(parts, start, passing)
        seen |= carriers
        if not (ends and parts.layers.keys() >= set(ends) and parts.writers.keys() >= set(starts)):
            continue
        writers, readers = [parts.writers[key] for key in starts], [parts.layers[key] for key in ends]
        junction = Junction(writers, readers, frozenset({*carriers, *ends}))
        if (
            first.channels
            and not any(nodes[key].returned for key in carriers)
            and all(part.channels == first.channels for part in junction.writers)
            and all(layer.reads(first.channels) for layer in junction.readers)
        ):
            yield junction


def attentions(parts: Parts) -> dict[str, int]:
    """The ops that take weighted means of attention's values, and the slot of those."""
    flow = parts.flow
    softmaxes = {key for key, node in flow.nodes.items() if node.kind == "softmax"}
    found = {key: 2 for key, node in flow.nodes.items() if node.kind == "attention"}
    for key, node in flow.nodes.items():
        is_product = node.kind == "matmul" and len(node.operands) == 2
        if is_product and key not in parts.analysis.layers and softmaxes & {*node.operands[0].sources}:
            found[key] = 1
    return {key: slot for key, slot in found.items() if key in parts.trial.shapes}


def value_heads(parts: Parts, key: str, slot: int) -> Junction | None:
    """The values of one of `attentions`, from their projection to the output's."""
    flow = parts.flow
    # A cache joins them to nothing, or to what the same projection gave before.
    carriers = reachable(
        flow.nodes[key].operands[slot].sources, lambda step: flow.sources(step) if flow.is_kind(step, "cat") else ()
    )
    starts = [step for step in carriers if step != CONSTANT and not flow.is_kind(step, "cat")]
    ends = parts.analysis.users.get(key, [])
    if len(starts) != 1 or len(ends) != 1 or not parts.layers.keys() >= {*starts, *ends}:
        return None
    writer, reader, head = parts.layers[starts[0]], parts.layers[ends[0]], parts.trial.shapes[key][slot][-1]
    if writer.weight.ndim != 2 or reader.weight.ndim != 2 or writer.has_norm:
        return None
    read = reader.weight.shape[reader.input_axis]
    # One projection may give the queries, the keys and the values, in this order.
    written = (writer.channels - read) // 2 if writer.channels > read else writer.channels
    if written == 0 or written % head or read % written:
        return None
    return Junction(
        [writer.last(written)], [reader], frozenset({*carriers - {CONSTANT}, key, *ends}), head, read // written
    )
