"""Hadamard rotations (Ashkboos et al., 2024) of a residual stream and of attention's values, folded into the weights.

A rotation spreads each large channel over all of them. It passes a norm that has no gain, so the gains go into the
layers that read them.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qat.intercept.dataflow import PARAMETER, Node
from qat.methods.transforms.parts import Layer, Norm, Parts
from qat.methods.transforms.places import Junction, Region, attentions, region_of, value_heads
from qat.methods.transforms.trial import Backup
from qat.tables import some

logger = logging.getLogger("qat")


def orthogonal(size: int, keeps_mean: bool = False) -> Tensor:
    """A Hadamard matrix with random signs. A Hartley matrix, whose entries are nearly as even, serves an odd factor.

    Args:
        keeps_mean: Follow it by the reflection that takes a vector of ones back to itself, so that LayerNorm passes it.
    """
    odd = size // (size & -size)
    steps = torch.arange(odd, device="cpu")
    angles = (torch.outer(steps, steps) % odd).double() * (2 * math.pi / odd)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    matrix = matrix * signs / math.sqrt(size)
    if keeps_mean:
        normal = torch.nn.functional.normalize(matrix.sum(0) - 1, dim=0)
        matrix -= 2 * torch.outer(matrix @ normal, normal)
    return matrix.float()


def _turn(tensor: Tensor, axis: int, matrix: Tensor) -> None:
    """Rotate each run of `len(matrix)` values along an axis."""
    view = tensor.movedim(axis, -1)
    view.copy_((view.float().reshape(-1, len(matrix)) @ matrix.to(tensor.device)).view(view.shape))


def _outputs(layer: Layer) -> list[tuple[Tensor, int]]:
    return [(layer.weight, layer.layout.output_axes[0]), *((bias, 0) for bias in layer.after)]


class _RefusalError(Exception):
    """Says what stands in the way of a rotation."""


@dataclass
class Stream:
    """A residual stream, with all that writes it and reads it."""

    name: str
    nodes: set[str]
    axes: list[tuple[Tensor, int]] = field(default_factory=list)  # the tensors to turn, each with its channels' axis
    norms: dict[Norm, list[Layer]] = field(default_factory=dict)  # and the layers that read each

    @property
    def tensors(self) -> list[Tensor]:
        parts: list[Norm | Layer] = [*self.norms, *(layer for layers in self.norms.values() for layer in layers)]
        return [*(tensor for tensor, _ in self.axes), *(t for part in parts for t in part.tensors)]

    def rotate(self) -> None:
        tensor, axis = self.axes[0]
        matrix = orthogonal(tensor.shape[axis], any(norm.site.plan.kind == "layer_norm" for norm in self.norms))
        for norm, readers in self.norms.items():
            _fold(norm, readers, matrix)
        for tensor, axis in self.axes:
            _turn(tensor, axis, matrix)


def _fold(norm: Norm, readers: list[Layer], matrix: Tensor) -> None:
    if not norm.tensors:
        return
    gain, *biases = norm.tensors
    for bias in biases:
        if all(layer.after and layer.weight.ndim == 2 for layer in readers):
            for layer in readers:
                layer.after[0].add_(layer.weight.float().movedim(layer.input_axis, -1) @ bias.float())
            bias.zero_()
        else:
            _turn(bias.copy_((bias / gain).where(bias != 0, 0)), 0, matrix)
    for layer in readers:
        layer.scale_inputs(gain)
    gain.fill_(1)


def _linear(node: Node) -> Iterable[int]:
    """Ops that treat all channels alike, and are linear."""
    by_number = node.kind in ("mul", "div") and len(node.operands) == 1
    return range(len(node.operands)) if by_number or node.kind in ("add", "sub", "cat", "mean", "avg_pool") else ()


def _refusal(parts: Parts, key: str, otherwise: str) -> _RefusalError:
    name = parts.sites[key].name if key in parts.sites else {"#constant": "a constant"}.get(key, "an input or a buffer")
    return _RefusalError(f"{name} {parts.faults.get(key, otherwise)}")


def _dense(parts: Parts, key: str, role: str) -> Layer:
    layer = parts.layers.get(key)
    if layer is None or layer.has_norm or parts.flow.nodes[key].kind == "conv_transpose":
        raise _refusal(parts, key, f"{role} it, and is no linear layer")
    return layer


def _written(parts: Parts, key: str) -> list[tuple[Tensor, int]]:
    if key.startswith(PARAMETER) and (table := parts.stored(key)) is not None:
        return [(table, -1)]  # a class token, or positions
    if parts.flow.is_kind(key, "embedding") and (table := parts.own(key, 1)) is not None:
        return [(table, -1)]
    if key in parts.norms:
        raise _refusal(parts, key, "writes to it, and no layer lies between to take its gain")
    return _outputs(_dense(parts, key, "writes to"))


def _stream(parts: Parts, name: str, region: Region) -> Stream:
    stream = Stream(name, {*region.carriers, *region.ends})
    stream.axes += [pair for key in region.starts for pair in _written(parts, key)]
    norms = [norm for norm in parts.norms.values() if norm.inside & {*region.ends} and _is_over_channels(norm)]
    readers = [_dense(parts, key, "reads") for key in region.ends if not any(key in norm.inside for norm in norms)]
    carriers = set(region.carriers)
    for norm in norms:
        normed = region_of(parts, norm.site.plan.node, _linear)
        if normed.starts != [norm.site.plan.node]:
            raise _RefusalError(f"the result of {norm.site.name} is added to others, so no layer can take its gain")
        stream.norms[norm] = [_dense(parts, key, "reads") for key in normed.ends]
        readers += stream.norms[norm]
        carriers |= normed.carriers
        stream.nodes |= {*normed.carriers, *normed.ends}
    if returned := [key for key, node in parts.flow.nodes.items() if key in carriers and node.returned]:
        raise _refusal(parts, returned[0], "gives a result of the model, which would come out rotated")
    stream.axes += [(layer.weight, layer.input_axis) for layer in readers]
    widths = {tensor.shape[axis] for tensor, axis in stream.axes} | {norm.channels for norm in norms if norm.tensors}
    if len(widths) > 1:
        raise _RefusalError(f"its layers have {' and '.join(map(str, sorted(widths)))} channels")
    return stream


def _is_over_channels(norm: Norm) -> bool:
    return norm.site.plan.kind != "group_norm"


def _regions(parts: Parts) -> Iterator[tuple[str, Region]]:
    """The sums that norms read, each by the name of its first."""
    seen: set[str] = set()
    norms = {key for key, site in parts.sites.items() if site.plan.kind in ("layer_norm", "rms_norm")}
    norms |= parts.analysis.units.inside
    for key, node in parts.flow.nodes.items():
        is_sum = node.kind == "add" and sum(map(parts.analysis.is_activation, node.operands)) == 2 and node.in_eval
        if is_sum and key not in seen and key not in norms and norms & {*parts.analysis.users.get(key, ())}:
            region = region_of(parts, key, _linear)
            seen |= region.carriers
            yield parts.sites[key].name, region


def find(parts: Parts) -> tuple[list[Stream], list[Junction]]:
    """What can be rotated. The rest is named in a warning."""
    streams, problems = [], []
    for name, region in _regions(parts):
        try:
            streams.append(_stream(parts, name, region))
        except _RefusalError as refusal:
            problems.append(f"the residual stream at {name}, since {refusal}")
    if len(problems) > 1:
        problems[1:] = [f"{len(problems) - 1} more streams"]
    if not streams and not problems:
        problems.append("the residual stream, since no LayerNorm or RMSNorm here reads a sum")
    found = {key: value_heads(parts, key, slot) for key, slot in attentions(parts).items()}
    values = parts.trial.passing([junction for junction in found.values() if junction is not None])
    if left := [parts.sites[key].name for key, junction in found.items() if junction not in values]:
        problems.append(f"the values of {some(left)}, which do not go head by head from one layer to another")
    if problems:
        parts.trial.simulation.warn(f"methods.rotate leaves out {'; and '.join(problems)}.")
    return streams, values


def rotate(parts: Parts, streams: list[Stream], values: list[Junction]) -> None:
    trial, count = parts.trial, 0
    for stream in streams:
        backup = Backup(stream.tensors)
        stream.rotate()
        # Unlike powers of two, a rotation changes how each sum rounds, in TF32 too.
        if trial.holds(max(1e-5, (8 * trial.resolution) ** 2)):
            count += 1
        else:
            backup.restore()
            trial.simulation.warn(
                f"methods.rotate leaves out the residual stream at {stream.name}, since that changed the model's "
                "outputs. Some op treats its channels unequally, or adds a number to them."
            )
    for junction in values:
        (writer,), (reader,), matrix = junction.writers, junction.readers, orthogonal(junction.head)
        assert isinstance(writer, Layer)
        for tensor, axis in (*_outputs(writer), (reader.weight, reader.input_axis)):
            _turn(tensor, axis, matrix)
    logger.info("Rotated %d residual streams, and the values of %d attention layers.", count, len(values))
