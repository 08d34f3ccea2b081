"""What all observers share: flat state, the accumulate and commit cycle, and use as a stand-alone module."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from qat.backends import fused
from qat.backends.formats import Integers, NumberFormat, ZeroPointDomain, format_of
from qat.config.schema import Mapping, Spec
from qat.errors import ConfigError, QatError
from qat.observers.mapping import block_counts, block_extrema, block_nonfinite

Reduction = Literal["min", "max", "sum"]
_IDENTITY = {"min": math.inf, "max": -math.inf, "sum": 0.0}


class Factory(functools.partial):
    """A constructor with some arguments filled in. Each call makes a new object."""

    def with_args(self, **kwargs: Any) -> Factory:
        return Factory(self.func, *self.args, **{**self.keywords, **kwargs})


class RangeModule(nn.Module):
    """A module whose buffers follow the model to a device, but never to another dtype."""

    @classmethod
    def with_args(cls, **kwargs: Any) -> Factory:
        """A factory for this class. Factories chain, and later arguments win."""
        return Factory(cls, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keep_dtype, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        with torch.inference_mode(False):  # a copy made in inference mode could never be updated outside it
            for name, buffer in self.named_buffers(recurse=False):
                if buffer.is_inference():
                    setattr(self, name, buffer.clone())


def integer_limits(dtype: torch.dtype) -> tuple[int, int]:
    """The least and greatest value of an integer dtype, torch's sub-byte and quantized ones included."""
    name = str(dtype).removeprefix("torch.").removeprefix("q").split("x")[0]
    kind = name.rstrip("0123456789")
    if kind not in ("int", "uint"):
        raise ConfigError(f"{dtype} is not an integer dtype. Choose one such as torch.int8, or give qmin and qmax.")
    bits = int(name.removeprefix(kind))
    return (0, 2**bits - 1) if kind == "uint" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


class Observer(RangeModule):
    """Turns the values it is shown into n ranges, and those into scales and zero points.

    Called as a module, it takes in one tensor and returns it. A prepared model instead gives one observer the ranges
    of many sites: `allocate` once, `accumulate` at each site, `commit` once a step. None of that waits for the device.
    A subclass implements `fold`.

    Args:
        dtype: The integer type whose limits are the default `qmin` and `qmax`. Without it they are those of int8.
        axis: One range per index of this axis.
        block_size: One range per block; wins over `axis`. -1 stands for a whole axis, and missing leading sizes are 1.
        scale_floor: No scale is smaller.
        zero_point_dtype: By default int32, or float32 in the float domain.
        preserve_zero: Whether 0.0 lies on the grid. By default it does in the int domain only.
        zero_point_domain: "int": the zero point is the code of 0.0. "float": it is the value of the middle code.
    """

    min_val: Tensor
    max_val: Tensor
    pending_min: Tensor
    pending_max: Tensor
    nonfinite: Tensor

    def __init__(
        self,
        *,
        dtype: torch.dtype | None = None,
        qmin: int | None = None,
        qmax: int | None = None,
        mapping: Mapping = "affine",
        axis: int | None = None,
        block_size: Sequence[int] | None = None,
        scale_floor: float = 1e-6,
        scale_dtype: torch.dtype = torch.float32,
        zero_point_dtype: torch.dtype | None = None,
        preserve_zero: bool | None = None,
        zero_point_domain: ZeroPointDomain = "int",
        zero_point_shift: float = 0.0,
    ) -> None:
        super().__init__()
        least, greatest = integer_limits(dtype or torch.int8)
        qmin, qmax = least if qmin is None else qmin, greatest if qmax is None else qmax
        if dtype is not None and (qmin < least or qmax > greatest):
            raise ConfigError(f"[{qmin}, {qmax}] does not fit {dtype}, which holds [{least}, {greatest}].")
        if block_size is not None and any(size < 1 and size != -1 for size in block_size):
            raise ConfigError(f"block_size is {tuple(block_size)}; sizes are positive, or -1 for a whole axis.")
        is_int = zero_point_domain == "int"
        keeps_zero = is_int if preserve_zero is None else preserve_zero
        self.format: NumberFormat = Integers(
            qmin, qmax, mapping, scale_floor, zero_point_shift, keeps_zero, zero_point_domain, scale_dtype
        )
        self.axis = axis
        self.block_size = None if block_size is None else tuple(block_size)
        self.zero_point_dtype = zero_point_dtype or (torch.int32 if is_int else torch.float32)
        _check_zero_point_dtype(self.zero_point_dtype, self.format)

        self.shape: tuple[int, ...] | None = None  # of the stand-alone scale, once a tensor has been seen
        self._saved: dict[str, Reduction] = {}
        self._pending: dict[str, Reduction] = {}
        self.add_state("min_val", "min")
        self.add_state("max_val", "max")
        self.add_state("pending_min", "min", pending=True)
        self.add_state("pending_max", "max", pending=True)
        self.add_state("nonfinite", "sum", pending=True)
        self.register_state_dict_post_hook(_save_shape)
        self.register_load_state_dict_pre_hook(_take_saved_shape)

    @classmethod
    def from_spec(cls, spec: Spec, **kwargs: Any) -> Self:
        """The observer for `spec`. Stand-alone, channels lie on the first axis, and groups and tokens on the last."""
        block_size = {"group": (spec.group_size or -1,), "token": (-1,)}.get(spec.granularity)
        scale_dtype = torch.float16 if spec.scale_dtype == "float16" else torch.float32
        observer = cls(
            qmin=spec.qmin,
            qmax=spec.qmax,
            mapping=spec.mapping,
            axis=0 if spec.granularity == "channel" else None,
            block_size=None if spec.is_two_level else block_size,
            scale_floor=spec.scale_floor,
            zero_point_shift=spec.zero_point_shift,
            **{"scale_dtype": scale_dtype, **kwargs},
        )
        if spec.format != "int":  # the constructor describes only integers
            observer.format = format_of(spec)
        return observer

    @property
    def qmin(self) -> float:
        return self.format.lowest

    @property
    def qmax(self) -> float:
        return self.format.highest

    @property
    def extrema_only(self) -> bool:
        """Whether `accumulate` only updates the pending extrema, so that a fused kernel may do it instead."""
        return type(self).accumulate is Observer.accumulate

    def add_state(self, name: str, reduction: Reduction, shape: tuple[int, ...] = (), *, pending: bool = False) -> None:
        """Declare a float32 buffer of `shape` per range. Ranks merge it by `reduction`, whose identity it starts at.

        Pending state is cleared by `commit`, and is not saved.
        """
        (self._pending if pending else self._saved)[name] = reduction
        self.register_buffer(name, torch.empty(0, *shape, dtype=torch.float32), persistent=not pending)

    def allocate(self, n: int, device: torch.device | str | None = None) -> None:
        """Start over with `n` unknown ranges."""
        with torch.inference_mode(False):  # tensors made in inference mode could never be updated outside it
            for name, reduction in (self._saved | self._pending).items():
                shape = (n, *getattr(self, name).shape[1:])
                setattr(self, name, torch.full(shape, _IDENTITY[reduction], dtype=torch.float32, device=device))

    def accumulate(self, x: Tensor, block_size: Sequence[int] | None = None, start: int = 0) -> None:
        """Add the finite values of `x` to the pending state. Its blocks go to ranges `start`, `start + 1`, ..."""
        if block_size is None and fused.observe(x, self.pending_min, self.pending_max, self.nonfinite, start):
            return
        if x.numel():
            self._extend(*block_extrema(x, block_size), block_nonfinite(x, block_size), start)

    def _extend(self, lo: Tensor, hi: Tensor, nonfinite: Tensor, start: int) -> None:
        ranges = slice(start, start + lo.numel())
        self.pending_min[ranges].clamp_(max=lo.flatten())
        self.pending_max[ranges].clamp_(min=hi.flatten())
        self.nonfinite[ranges].add_(nonfinite.flatten())

    def pending(self) -> list[tuple[Tensor, Reduction]]:
        """What to reduce over ranks before `commit`, and how."""
        return [(getattr(self, name), reduction) for name, reduction in self._pending.items()]

    def saved(self) -> list[tuple[Tensor, Reduction]]:
        """The state that outlives a commit, and how to merge it if ranks have committed on their own."""
        return [(getattr(self, name), reduction) for name, reduction in self._saved.items()]

    def fold(self) -> None:
        """Update `min_val` and `max_val` in place from the pending state. Ranges that saw nothing must stay."""
        raise NotImplementedError(f"{type(self).__name__} must implement fold().")

    def commit(self) -> None:
        """Move the ranges by what has been accumulated, and clear that."""
        self.fold()
        self.discard_pending()

    def discard_pending(self) -> None:
        for state, reduction in self.pending():
            state.fill_(_IDENTITY[reduction])

    def forget(self, mask: Tensor | None = None) -> None:
        """Make all ranges unknown again, or those in a bool mask. Pending state stays."""
        for state, reduction in self.saved():
            if mask is None:
                state.fill_(_IDENTITY[reduction])
            else:
                state.masked_fill_(mask.view(-1, *[1] * (state.ndim - 1)), _IDENTITY[reduction])

    def known(self) -> Tensor:
        """Which ranges have seen a finite value."""
        return self.min_val <= self.max_val

    def qparams(self) -> tuple[Tensor, Tensor]:
        """Flat float32 scales and codes of zero. Scales are finite and positive, for unknown ranges too."""
        return self.format.qparams(self.min_val, self.max_val)

    def blocks_for(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """This observer's granularity as one block size per axis of `shape`; None for the whole tensor."""
        ndim = len(shape)
        if self.block_size is not None:
            if len(self.block_size) > ndim:
                raise QatError(f"block_size {self.block_size} has more axes than the input, of shape {tuple(shape)}.")
            sizes = (1,) * (ndim - len(self.block_size)) + self.block_size
            return tuple(whole if size == -1 else size for size, whole in zip(sizes, shape, strict=True))
        if self.axis is None:
            return None
        if not -ndim <= self.axis < ndim:
            raise QatError(f"axis is {self.axis}, but the input has shape {tuple(shape)}.")
        return tuple(1 if axis == self.axis % ndim else whole for axis, whole in enumerate(shape))

    def observe(self, x: Tensor) -> None:
        """`accumulate` at this observer's own granularity. The first tensor fixes the number of ranges."""
        if x.numel() == 0:
            return
        block_size = self.blocks_for(x.shape)
        shape = () if block_size is None else block_counts(x.shape, block_size)
        if self.block_size is None and self.axis is not None:
            shape = (shape[self.axis],)
        if self.shape is None:
            self.allocate(math.prod(shape), x.device)
            self.shape = shape
        elif shape != self.shape:
            raise QatError(
                f"This observer holds ranges of shape {self.shape}, but an input of shape {tuple(x.shape)} has "
                f"{shape}. Use one observer per tensor, with a granularity that does not follow the batch size."
            )
        self.accumulate(x, block_size)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            self.observe(x)
            self.commit()
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Scale and zero point: scalars, one per index of `axis`, or in the shape of the blocks."""
        if self.min_val.numel() == 0:
            raise QatError(f"This {type(self).__name__} has seen no data. Call it on a tensor to calibrate it.")
        scale, zero_point = self.qparams()
        scale = self.format.stored_together(scale)
        if self.format.zero_point_domain == "float":
            zero_point = (self.format.middle + self.format.shift - zero_point) * scale
        shape = (-1,) if self.shape is None else self.shape
        return scale.reshape(shape).to(self.format.scale_dtype), zero_point.reshape(shape).to(self.zero_point_dtype)

    def extra_repr(self) -> str:
        granularity = f"block_size={self.block_size}" if self.block_size else f"axis={self.axis}"
        return f"[{self.qmin}, {self.qmax}], {self.format.mapping}, {granularity}"


def _check_zero_point_dtype(dtype: torch.dtype, format: NumberFormat) -> None:
    if format.zero_point_domain == "float":
        if not dtype.is_floating_point:
            raise ConfigError(f"zero_point_dtype is {dtype}, but the float domain needs a floating-point dtype.")
    elif not dtype.is_floating_point:
        least, greatest = integer_limits(dtype)
        lowest: float
        highest: float
        if format.mapping != "affine":
            lowest = highest = math.trunc(format.middle)
        else:
            lowest, highest = (format.lowest, format.highest) if format.preserve_zero else integer_limits(torch.int32)
        if lowest < least or highest > greatest:
            raise ConfigError(f"zero_point_dtype is {dtype}, but zero points can lie in [{lowest}, {highest}].")


def _save_shape(observer: Observer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if observer.shape is not None:
        state[prefix + "shape"] = torch.tensor(observer.shape, dtype=torch.int64)


def _take_saved_shape(observer: Observer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Size a fresh observer by the state that it is about to load."""
    shape, saved = state.pop(prefix + "shape", None), state.get(prefix + "min_val")
    if saved is not None and observer.min_val.numel() == 0:
        observer.allocate(len(saved), observer.min_val.device)
    if shape is not None and observer.shape is None:
        observer.shape = tuple(int(size) for size in shape)
