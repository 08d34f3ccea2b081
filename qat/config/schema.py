"""The resolved configuration: frozen, hashable data that the rest of the package reads."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from qat.errors import ConfigError

Mapping = Literal["affine", "symmetric", "symmetric_no_clip", "symmetric_signed"]
ScaleDtype = Literal["float32", "float16", "e8m0", "e4m3"]
Granularity = Literal["tensor", "channel", "group", "token"]
Bias = Literal["float", "int32"]
Attention = Literal["around", "inside"]
Placement = Literal["runtime", "every_op"]


class Minifloat(NamedTuple):
    """A floating-point element type of OCP's FP8 and MX specifications."""

    mantissa: int  # bits
    least_normal: float
    largest: int

    @property
    def elements(self) -> tuple[float, ...]:
        """The finite ones, ascending."""
        values, step = [0.0], self.least_normal / 2**self.mantissa
        while values[-1] < self.largest:
            step *= 1 + (values[-1] == 2 * step * 2**self.mantissa)
            values.append(values[-1] + step)
        return (*(-value for value in values[:0:-1]), *values)


FLOATS = {"e4m3": Minifloat(3, 2.0**-6, 448), "e5m2": Minifloat(2, 2.0**-14, 57344), "e2m1": Minifloat(1, 1.0, 6)}
BLOCK_SCALES = ("e8m0", "e4m3")  # a byte for each group: MX's power of two, or NVFP4's multiple of a tensor scale

# The names that a config may use. Registering an observer adds to them.
OBSERVERS: set[str] = {"minmax", "moving_average", "histogram", "histogram_average", "percentile", "mse"}
# The number formats other than integers, and how many elements each has. Registering a format adds to them.
FORMATS: dict[str, int] = {name: len(element.elements) for name, element in FLOATS.items()}


class Precision(StrEnum):
    """MediaTek's five precisions: the bits of the activations, then those of the weights."""

    A16W16 = "a16w16"
    A16W8 = "a16w8"
    A16W4 = "a16w4"
    A8W8 = "a8w8"
    A8W4 = "a8w4"


@dataclass(frozen=True)
class Spec:
    """How one tensor is quantized."""

    qmin: int = -128
    qmax: int = 127
    mapping: Mapping = "affine"
    granularity: Granularity = "tensor"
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
    format: str = "int"  # under any other, qmin and qmax only number its elements, outwards from zero
    scale_dtype: ScaleDtype = "float32"  # in which the file stores each scale, and so training does

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    @property
    def scale_bits(self) -> int:
        return {"float32": 32, "float16": 16}.get(self.scale_dtype, 8)

    @property
    def is_two_level(self) -> bool:
        """Whether each block's scale comes from its values, as a multiple of one stored scale for the tensor."""
        return self.dynamic and self.scale_dtype == "e4m3"

    @property
    def stores_range(self) -> bool:
        return not self.dynamic or self.is_two_level


@dataclass(frozen=True)
class OpSpecs:
    """What the config asks of one op, after its rules. None leaves that part in float."""

    input_activation: Spec | None
    output_activation: Spec | None
    weight: Spec | None
    bias: Bias


@dataclass(frozen=True)
class Point:
    """A moment in a run."""

    value: float
    unit: Literal["step", "epoch", "fraction"]

    def __post_init__(self) -> None:
        if self.value < 0:
            raise ConfigError(f"{self.value:g} lies before the start of the run")
        if self.unit == "fraction" and self.value > 1:
            raise ConfigError(
                f"a fraction of the run is at most 1, not {self.value:g}; or write '{self.value:g} epochs'"
            )
        if self.unit == "step" and self.value != int(self.value):
            raise ConfigError(f"{self.value:g} is not a whole number of steps")


@dataclass(frozen=True)
class Schedule:
    """When the callback changes phase. None means never."""

    start: Point = Point(0, "step")  # float warm-up until here, then calibration, then quantized training
    calibration_batches: int = 16
    freeze_ranges: Point | None = Point(0.9, "fraction")
    freeze_batchnorm: Point | None = Point(0.9, "fraction")
    compensate: Point | None = None  # training passes run in float until here, then the weights are rounded for good

    def __post_init__(self) -> None:
        if self.calibration_batches < 0:
            raise ConfigError(f"calibration_batches must be 0 or more, not {self.calibration_batches}")
