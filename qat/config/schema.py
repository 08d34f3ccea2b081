"""The resolved configuration: frozen, hashable data that the rest of the package reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Mapping = Literal["affine", "symmetric", "symmetric_no_clip"]


@dataclass(frozen=True)
class Spec:
    """How one tensor is quantized."""

    qmin: int = -128
    qmax: int = 127
    mapping: Mapping = "affine"
    granularity: Literal["tensor", "channel", "group", "token"] = "tensor"
    group_size: int | None = None  # along the axis that the op sums over
    indivisible: Literal["error", "channel"] = "error"  # when group_size does not divide that axis
    observer: str = "minmax"
    momentum: float = 0.05  # moving_average: the weight of the newest step
    percentile: float = 99.99
    scale_floor: float = 1e-6
    zero_point_shift: float = 0.0
    dynamic: bool = False  # the range comes from each tensor itself; nothing is stored
    learned: bool = False  # the observer starts the range, gradients move it
    scale: float | None = None  # fixed parameters, with zero_point
    zero_point: int = 0

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()


@dataclass(frozen=True)
class OpSpecs:
    """What the config asks of one op, after its rules. None leaves that part in float."""

    input_activation: Spec | None
    output_activation: Spec | None
    weight: Spec | None
    bias: Literal["float", "int32"]


@dataclass(frozen=True)
class Point:
    """A moment in a run."""

    value: float
    unit: Literal["step", "epoch", "fraction"]


@dataclass(frozen=True)
class Schedule:
    """When the callback changes phase. None means never."""

    start: Point = Point(0, "step")  # float warm-up until here, then calibration, then quantized training
    calibration_batches: int = 16
    freeze_ranges: Point | None = Point(0.9, "fraction")
    freeze_batchnorm: Point | None = Point(0.9, "fraction")
