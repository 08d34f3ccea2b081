"""Number formats: how a value rounds, its extremes, and how its scale comes from a range and is stored."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, Self, get_args

import torch
from torch import Tensor

from qat.backends import dispatch, minifloats, registry, torch_builtins
from qat.backends.grid import BlockSize
from qat.config.schema import FLOATS, FORMATS, Mapping, Minifloat, Spec
from qat.errors import ConfigError, QatError

ZeroPointDomain = Literal["int", "float"]


@dataclass(frozen=True)
class NumberFormat:
    """The elements that a quantized tensor may hold. Each stands for the value `(element + offset + shift) * scale`.

    A subclass lists its `elements` and implements `round`. It is then symmetric about zero, has float scales that put
    a range's largest magnitude on the highest element, and runs on the reference backend.
    """

    elements: ClassVar[tuple[float, ...]]  # ascending

    lowest: float
    highest: float
    mapping: Mapping = "affine"
    scale_floor: float = 1e-6
    shift: float = 0.0
    preserve_zero: bool = True
    zero_point_domain: ZeroPointDomain = "int"
    scale_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.lowest >= self.highest:
            raise ConfigError(f"qmin ({self.lowest}) must be below qmax ({self.highest}).")
        if self.mapping not in get_args(Mapping):
            raise ConfigError(f"mapping is {self.mapping!r}; choose from {', '.join(get_args(Mapping))}.")
        if self.zero_point_domain not in get_args(ZeroPointDomain):
            raise ConfigError(f"zero_point_domain is {self.zero_point_domain!r}; choose from int, float.")
        if not 0 < self.scale_floor < math.inf:
            raise ConfigError(f"scale_floor is {self.scale_floor!r}; it must be above 0.")
        if not self.scale_dtype.is_floating_point:
            raise ConfigError(f"scale_dtype is {self.scale_dtype}; it must be a floating-point dtype.")

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        return cls(cls.elements[0], cls.elements[-1], "symmetric", spec.scale_floor)

    @property
    def is_signed(self) -> bool:
        """Whether a scale may be negative, which turns the longer side of the grid towards the largest magnitude."""
        return self.mapping == "symmetric_signed"

    @property
    def has_plain_scales(self) -> bool:
        """Whether its scales are positive float32 numbers, as the kernels that derive scales from ranges take them."""
        return not self.is_signed and self.scale_dtype == torch.float32

    @property
    def scale_step(self) -> float:
        """About how many octaves lie between two scales that it can store; 0 where that is too little to matter."""
        return 0.0

    @property
    def levels(self) -> int:
        return len(self.elements)

    @property
    def span(self) -> float:
        """The width of a range, in units of its scale."""
        return self.highest - self.lowest

    @property
    def middle(self) -> float:
        """The element whose value a zero point of the float domain is. Symmetric ranges put zero there."""
        return 0

    def round(self, x: Tensor) -> Tensor:
        """The nearest element, as if the elements went on beyond the extremes. What rounds to there is clamped."""
        raise NotImplementedError(f"{type(self).__name__} must implement round().")

    def nearest(self, x: Tensor) -> Tensor:
        return self.round(x).clamp_(self.lowest, self.highest)

    def index(self, elements: Tensor) -> Tensor:
        """Which level each element is, from 0 for the lowest."""
        return torch.bucketize(elements, elements.new_tensor(self.elements))

    def neighbours(self, x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The values of the grid below and above `x`. Where `x` is clamped, both are that end of the grid.

        `scale` and `offset` broadcast against `x`. If `x` lies on the grid, it is one of the two.
        """
        origin = offset + self.shift
        first, second = ((element + origin) * scale for element in self._around(x / scale - origin))
        return torch.minimum(first, second), torch.maximum(first, second)

    def _around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        elements = x.new_tensor(self.elements)
        above = torch.bucketize(x.contiguous(), elements, right=True)
        return elements[(above - 1).clamp_(min=0)], elements[above.clamp(max=self.levels - 1)]

    def limits(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value on the grid."""
        origin = offset + self.shift
        first, last = (origin + self.lowest) * scale, (origin + self.highest) * scale
        return (torch.minimum(first, last), torch.maximum(first, last)) if self.is_signed else (first, last)

    def qparams(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 scales and zero points that cover [lo, hi]. A range that holds nothing (lo > hi) is [0, 0]."""
        scale = self.storable(_divided(torch.maximum(-lo, hi).float().clamp(min=0), self.highest))
        return scale, torch.zeros_like(scale)

    def storable(self, scale: Tensor) -> Tensor:
        """The scale as it is stored: floored, and rounded to its dtype. Zero points are derived from this one."""
        info = torch.finfo(self.scale_dtype if self.scale_dtype.itemsize < 4 else torch.float32)
        bounds = max(self.scale_floor, info.tiny * info.eps, 2.0**-126), info.max
        scale = scale.abs().clamp_(*bounds).copysign_(scale) if self.is_signed else scale.clamp(*bounds)
        return scale.to(self.scale_dtype).float() if self.scale_dtype.itemsize < 4 else scale

    def storable_grid(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest grids that it stores, for whole tensors' grids that lie between those, as averages do."""
        return self.storable(scale) if self.scale_step else scale, offset.round()

    def stored_together(self, scale: Tensor) -> Tensor:
        """All the storable scales of one tensor, as a file holds them."""
        return scale

    def of_elements(
        self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize
    ) -> tuple[Tensor, Tensor, BlockSize]:
        """The scale, offset and block with which each element of `x` is rounded, given the stored ones."""
        return scale, offset, block_size

    def make_storable(self, scale: Tensor) -> Tensor:
        """`storable` in place, for scales that a step has just moved."""
        return scale.clamp_(min=self.scale_floor) if self.has_plain_scales else scale.copy_(self.storable(scale))

    def widened(self, scale: Tensor, least: Tensor) -> Tensor:
        """The scale with a magnitude of at least `least`."""
        if self.has_plain_scales:
            return torch.maximum(scale, least)
        return self.storable(torch.maximum(scale.abs(), least).copysign(scale))

    def is_usable(self, scale: Tensor) -> Tensor:
        return scale.isfinite() & (scale != 0 if self.is_signed else scale > 0)

    def quantize_dequantize(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        """`x` moved onto its grid, with straight-through gradients."""
        return self.reference(x, scale, offset, block_size)

    def reference(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        """The same in plain PyTorch, whichever backend is current."""
        grid = self.lowest, self.highest, block_size, self.shift
        return torch_builtins.quantize_dequantize(x, scale, offset, *grid, rounding=self.round)


@dataclass(frozen=True)
class Integers(NumberFormat):
    """The integers from `lowest` to `highest`: the format of the backends' three functions, and of most files."""

    lowest: int
    highest: int

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        scale_dtype = getattr(torch, spec.scale_dtype)
        return cls(spec.qmin, spec.qmax, spec.mapping, spec.scale_floor, spec.zero_point_shift, scale_dtype=scale_dtype)

    @property
    def levels(self) -> int:
        return self.highest - self.lowest + 1

    @property
    def middle(self) -> float:
        return (self.lowest + self.highest + 1) / 2

    def round(self, x: Tensor) -> Tensor:
        return x.round()

    def index(self, elements: Tensor) -> Tensor:
        return (elements - self.lowest).long()

    def _around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        below = x.floor()
        return below.clamp(self.lowest, self.highest), (below + 1).clamp_(self.lowest, self.highest)

    def qparams(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        """The zero point is the code of zero, and fractional only in the float domain without `preserve_zero`."""
        lo, hi = lo.float(), hi.float()
        if self.preserve_zero or self.mapping != "affine":
            lo, hi = lo.clamp(max=0), hi.clamp(min=0)
        else:
            empty = lo > hi
            lo, hi = lo.masked_fill(empty, 0), hi.masked_fill(empty, 0)

        if self.mapping != "affine":
            zero = math.trunc(self.middle)
            below, above = max(zero - self.lowest - self.shift, 0.5), max(self.highest - zero + self.shift, 0.5)
            if self.mapping == "symmetric":
                scale = _divided(torch.maximum(-lo, hi), self.span / 2)
            elif self.is_signed:  # the largest magnitude lands on the lowest code
                scale = _divided(torch.where(hi > -lo, -hi, lo.abs()), below)
            else:
                scale = torch.maximum(_divided(-lo, below), _divided(hi, above))
            scale = self.storable(scale)
            return scale, torch.full_like(scale, zero)

        scale = _divided(hi / 2 - lo / 2, self.span / 2)  # halved first: hi - lo can overflow
        if not self.preserve_zero:
            # Far from zero, float32 cannot tell finer steps apart, and the zero point would outgrow int32.
            scale = torch.maximum(scale, torch.maximum(-lo, hi) * 2.0**-22)
        scale = self.storable(scale)
        below_zero = self.shift - lo / scale
        if self.preserve_zero:
            return scale, (self.lowest + below_zero.round()).clamp(self.lowest, self.highest)
        return scale, self.lowest + (below_zero if self.zero_point_domain == "float" else below_zero.round())

    def quantize(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        """The codes of `x`, as floats. It leaves out `shift`."""
        return dispatch.quantize(x, scale, offset, self.lowest, self.highest, block_size)

    def quantize_dequantize(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        return dispatch.quantize_dequantize(x, scale, offset, self.lowest, self.highest, block_size, self.shift)

    def reference(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        return torch_builtins.quantize_dequantize(x, scale, offset, self.lowest, self.highest, block_size, self.shift)


@dataclass(frozen=True)
class Floats(NumberFormat):
    """Floating-point elements. Their scales are float32, or a byte for each block; either way they are held as float32.

    An E4M3 scale is held with its tensor scale multiplied in. That is a power of two, and so changes no significand.
    """

    name: ClassVar[str]
    element: ClassVar[Minifloat]

    scales: str = "float32"  # a spec's `scale_dtype`

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        largest = cls.element.largest
        return cls(-largest, largest, "symmetric", minifloats.LEAST_SCALE, scales=spec.scale_dtype)

    @property
    def has_plain_scales(self) -> bool:
        return self.scales == "float32"

    @property
    def scale_step(self) -> float:
        return {"e8m0": 1.0, "e4m3": 0.1}.get(self.scales, 0.0)

    def round(self, x: Tensor) -> Tensor:
        return minifloats.rounded(x, self.element)

    def qparams(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        if self.scales != "e8m0":
            return super().qparams(lo, hi)
        scale = minifloats.mx_scale(torch.maximum(-lo, hi).float().clamp(min=0), self.element)
        return scale, torch.zeros_like(scale)

    def storable(self, scale: Tensor) -> Tensor:
        scale = super().storable(scale)
        return scale if self.has_plain_scales else minifloats.shortened(scale, 3 if self.scales == "e4m3" else 0)

    def stored_together(self, scale: Tensor) -> Tensor:
        """It changes only E4M3 scales that lie 2¹⁴ times below the largest, and so are subnormal."""
        if self.scales != "e4m3":
            return scale
        unit = minifloats.tensor_scale(scale.max())
        return minifloats.rounded(scale / unit, FLOATS["e4m3"]).clamp_(min=2.0**-9) * unit

    def quantize_dequantize(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        if x.dtype == torch.float64 or registry.backend_name(x.device) != "triton":
            return self.reference(x, scale, offset, block_size)
        from qat.backends.triton import ops

        return ops.round_to_floats(x, scale, offset, self.name, block_size)


@dataclass(frozen=True)
class TwoLevel(NumberFormat):
    """An activation in NVFP4's scaling: one stored scale for the tensor, and E4M3 multiples of it from each block."""

    _: KW_ONLY
    inner: Floats
    width: int

    @property
    def levels(self) -> int:
        return self.inner.levels

    def round(self, x: Tensor) -> Tensor:
        return self.inner.round(x)

    def index(self, elements: Tensor) -> Tensor:
        return self.inner.index(elements)

    def limits(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.limits(scale * FLOATS["e4m3"].largest, offset)

    @property
    def has_plain_scales(self) -> bool:
        return False

    @property
    def scale_step(self) -> float:
        return 1.0

    def qparams(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        scale = minifloats.tensor_scale(_divided(torch.maximum(-lo, hi).float().clamp(min=0), self.highest))
        return scale, torch.zeros_like(scale)

    def storable(self, scale: Tensor) -> Tensor:
        return minifloats.shortened(scale.clamp(min=self.scale_floor), 0)

    def of_elements(
        self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize
    ) -> tuple[Tensor, Tensor, BlockSize]:
        if not x.ndim or x.shape[-1] % self.width:
            raise QatError(f"Groups of {self.width} do not divide the last axis of a tensor of shape {tuple(x.shape)}.")
        peak = x.detach().unflatten(-1, (-1, self.width)).nan_to_num(0, 0, 0).abs().amax(-1).float()
        scale = minifloats.block_scale(_divided(peak, self.highest), scale.to(peak.device))
        return scale, offset, (*[1] * (x.ndim - 1), self.width)

    def quantize_dequantize(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        return self.inner.quantize_dequantize(x, *self.of_elements(x, scale, offset, block_size))

    def reference(self, x: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor:
        return self.inner.reference(x, *self.of_elements(x, scale, offset, block_size))


class E4M3(Floats):
    name, element, elements = "e4m3", FLOATS["e4m3"], FLOATS["e4m3"].elements


class E5M2(Floats):
    name, element, elements = "e5m2", FLOATS["e5m2"], FLOATS["e5m2"].elements


class E2M1(Floats):
    name, element, elements = "e2m1", FLOATS["e2m1"], FLOATS["e2m1"].elements


def _divided(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_full((), divisor)  # CUDA would multiply by a Python number's reciprocal, and differ from the CPU


_CLASSES: dict[str, type[NumberFormat]] = {"int": Integers, "e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}


def register(name: str, format: type[NumberFormat]) -> None:
    """Let a spec's `format` name a subclass of `NumberFormat`."""
    name = name.lower()  # configs ignore case
    if name in _CLASSES:
        raise ConfigError(f"A number format named {name!r} is already registered. Choose another name.")
    FORMATS[name], _CLASSES[name] = len(format.elements), format


def format_of(spec: Spec) -> NumberFormat:
    """The format of a spec. Quantizers, their tables and observers keep theirs as `format`."""
    if spec.format not in _CLASSES:
        raise ConfigError(f"format is {spec.format!r}; choose from {', '.join(_CLASSES)}.")
    found = _CLASSES[spec.format].from_spec(spec)
    if not (spec.is_two_level and spec.group_size and isinstance(found, Floats)):
        return found
    floor = minifloats.LEAST_TENSOR_SCALE
    return TwoLevel(found.lowest, found.highest, "symmetric", floor, inner=found, width=spec.group_size)


def integers_of(spec: Spec, needed_by: str) -> Integers:
    """The format of a spec, for what works on integers alone."""
    found = format_of(spec)
    if not isinstance(found, Integers):
        raise ConfigError(f"{needed_by} takes only integers, not the number format {spec.format!r}.")
    return found
