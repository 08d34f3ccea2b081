"""The plain data that fused kernels work on."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qat.backends.minifloats import LEAST_SCALE
from qat.config.schema import BLOCK_SCALES, FLOATS, Spec

Clip = tuple[float, float] | None
RELU, RELU6 = (0.0, math.inf), (0.0, 6.0)


def extremes(spec: Spec) -> tuple[int, int]:
    """The lowest and the highest element."""
    element = FLOATS.get(spec.format)
    return (spec.qmin, spec.qmax) if element is None else (-element.largest, element.largest)


def scaling(spec: Spec) -> tuple[str, float]:
    """The rule by which a kernel makes a scale of a range, and the least scale."""
    rule = spec.scale_dtype if spec.scale_dtype in BLOCK_SCALES else spec.mapping
    return rule, LEAST_SCALE if spec.format in FLOATS else spec.scale_floor


class Ranges(NamedTuple):
    """Flat float32 tensors with one entry for each range of one spec."""

    spec: Spec
    scale: Tensor
    offset: Tensor
    pending_min: Tensor
    pending_max: Tensor
    nonfinite: Tensor
    gradient: Tensor | None = None  # [2, n]: where learned scales and offsets sum their gradients


class TensorScale(NamedTuple):
    """Where the stored scale of a two-level activation lies, and whether to add the tensor to its pending range."""

    ranges: Ranges
    site: int
    observe: bool


@dataclass(frozen=True)
class Rows:
    """A dense weight as rows, none of which straddles two ranges or two output channels.

    Its memory is [rows / across, width / run, across, run]. So with `across` at 1, a row's elements are neighbours.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int
    first_range: int
    range_step: int  # 1 if each row has a range of its own, 0 if all share one
    first_multiplier: int  # of one for each output channel; -1 if there are none
    rows_per_channel: int
    across: int
    run: int


@dataclass(frozen=True)
class Bias:
    """A bias on the int32 grid whose scale is that of its layer's input times that of its weight."""

    size: int
    input_scale: Tensor
    first_range: int  # of the weight
    range_step: int


class Entry(NamedTuple):
    """One line of the int64 table that describes a list of weights to a kernel."""

    start: int  # in the flat output
    rows: int
    width: int
    first_range: int
    range_step: int
    first_multiplier: int
    rows_per_channel: int
    first_tile: int
    across: int
    run: int


class BiasEntry(NamedTuple):
    start: int
    size: int
    first_range: int
    range_step: int
    input_scale_address: int


class WeightTable(NamedTuple):
    """What never changes about a list of weights."""

    dtype: torch.dtype
    is_scaled: bool  # whether any has multipliers
    is_strided: bool  # whether any has rows that lie across its memory
    tile: tuple[int, int]
    entries: list[Entry]
    on_device: Tensor  # the entries
    owners: Tensor  # of each tile


class BiasTable(NamedTuple):
    dtype: torch.dtype
    entries: list[BiasEntry]
    on_device: Tensor


FIELDS = len(Entry._fields)
MAX_TENSORS = 64  # in one list: their addresses are arguments of one launch
