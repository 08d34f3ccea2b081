"""A quantizer to place by hand: an observer, and the fake quantization that its range gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat import backends, observers
from qat.backends.formats import Integers, NumberFormat
from qat.backends.grid import BlockSize
from qat.config.schema import Spec
from qat.errors import ConfigError, QatError
from qat.observers.base import Observer, RangeModule, integer_limits
from qat.observers.mapping import block_extrema


class FakeQuantize(RangeModule):
    """Moves its input onto a grid, with straight-through gradients, and keeps the input's dtype.

    In training, the range follows every input until `commit` has been called once; `qat.step(model)` does that. From
    then on it moves only there, so that recomputation and gradient accumulation see one range. Eval changes nothing.

    Args:
        observer: A module with `forward` and `calculate_qparams`, a class or factory that makes one, or a `Spec`.
        **observer_args: Passed to the class or factory.
    """

    scale: Tensor
    zero_point: Tensor
    stand_in: Callable[[Tensor], Tensor] | None = None  # while the model is exported

    def __init__(
        self,
        observer: nn.Module | Callable[..., nn.Module] | Spec = observers.MovingAverageMinMaxObserver,
        **observer_args: Any,
    ) -> None:
        super().__init__()
        self.dynamic = isinstance(observer, Spec) and not observer.stores_range
        self.observer: Any = _build(observer, observer_args)
        self.format = self.observer.format if isinstance(self.observer, Observer) else _foreign_format(self.observer)
        self.observer_enabled = True
        self.fake_quant_enabled = True
        self._stepped = False  # commit() has been called
        self._observed = _has_range(self.observer)
        self._calibrating = False
        self.register_buffer("scale", torch.empty(0))
        self.register_buffer("zero_point", torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_saved_shapes)
        if self._observed:
            self._adopt(*self.observer.calculate_qparams())

    def enable_observer(self, enabled: bool = True) -> Self:
        self.observer_enabled = enabled
        return self

    def disable_observer(self) -> Self:
        return self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> Self:
        self.fake_quant_enabled = enabled
        return self

    def disable_fake_quant(self) -> Self:
        return self.enable_fake_quant(False)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point in use, which can lag the observer's until the next commit."""
        if self.scale.numel() == 0:
            raise QatError(
                "This FakeQuantize has no range yet. Call its calibrate(batches), or qat.calibrate on the model, "
                "or run it in training mode with its observer enabled."
            )
        return self.scale, self.zero_point

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.numel() == 0:
            return x
        if self.observer_enabled and not self.dynamic and (self.training or self._calibrating):
            self._observe(x)
        if self._calibrating or not self.fake_quant_enabled:
            return x
        return self.on_grid(x) if self.stand_in is None else self.stand_in(x)

    def on_grid(self, x: Tensor) -> Tensor:
        scale, zero_point, block_size = self.grid_for(x)
        if self.format.zero_point_domain == "float":
            return _in_float_domain(x, scale, zero_point, self.format, block_size)
        return self.format.quantize_dequantize(x, scale, -zero_point, block_size)

    def grid_for(self, x: Tensor) -> tuple[Tensor, Tensor, Sequence[int] | None]:
        """The scale, the zero point, and the block of `x` that shares them."""
        block_size = self._blocks_for(x.shape)
        if self.dynamic:
            scale, zero_point = self.format.qparams(*block_extrema(x, block_size))
        else:
            scale, zero_point = self.calculate_qparams()
            # A copy, since another call may move the range before this one's backward pass.
            scale = scale.to(x.device, torch.promote_types(scale.dtype, torch.float32), copy=True)
            zero_point = zero_point.to(scale)
            if block_size is not None:
                counts = [size // block for size, block in zip(x.shape, block_size, strict=True)]
                if scale.numel() != torch.Size(counts).numel():
                    raise QatError(
                        f"This FakeQuantize holds {scale.numel()} ranges, but an input of shape {tuple(x.shape)} needs "
                        f"{tuple(counts)}. Use one per tensor, or a dynamic Spec."
                    )
                scale, zero_point = scale.reshape(counts), zero_point.reshape(counts)
        return scale, zero_point, block_size

    def commit(self) -> None:
        """Move the range by what has been observed since the last commit. Every rank must call this."""
        if self.observer_enabled and self._observed:
            self._settle()
        self._stepped = True

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        """Inside, inputs are observed and pass unchanged, in eval mode too. The range is set on leaving."""
        self._calibrating = True
        try:
            yield
        finally:
            self._calibrating = False
        if self.observer_enabled and self._observed:
            self._settle()

    def calibrate(self, batches: Tensor | Iterable[Tensor]) -> Self:
        """Take the range from a tensor, or from several."""
        with self.calibrating():
            for batch in [batches] if isinstance(batches, Tensor) else batches:
                self(batch)
        return self

    def _observe(self, x: Tensor) -> None:
        ours = isinstance(self.observer, Observer)
        follows = not self._stepped or self.scale.numel() == 0
        if ours and not follows:
            self.observer.observe(x)
        else:
            self.observer(x.detach() if ours else x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        self._observed = True
        if follows and not self._calibrating:
            self._adopt(*self.observer.calculate_qparams())

    def _settle(self) -> None:
        observer = self.observer
        ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if isinstance(observer, Observer):
            if ranks:
                # Until the first commit, each rank has folded its own inputs.
                for state, reduction in observer.pending() + ([] if self._stepped else observer.saved()):
                    dist.all_reduce(state, getattr(dist.ReduceOp, reduction.upper()))
            observer.commit()
        self._adopt(*observer.calculate_qparams())
        if ranks and not isinstance(observer, Observer):  # its state is opaque, so all that can be done is to agree
            dist.broadcast(self.scale, 0)
            dist.broadcast(self.zero_point, 0)

    def _adopt(self, scale: Tensor | float, zero_point: Tensor | float | None) -> None:
        scale = torch.as_tensor(scale).detach()
        zero_point = torch.as_tensor(0 if zero_point is None else zero_point, device=scale.device).detach()
        for name, value in zip(("scale", "zero_point"), torch.broadcast_tensors(scale, zero_point), strict=True):
            self._buffer_like(name, value, value.device).copy_(value)

    def _buffer_like(self, name: str, value: Tensor, device: torch.device) -> Tensor:
        if getattr(self, name).numel() == 0:
            with torch.inference_mode(False):
                setattr(self, name, torch.empty(value.shape, dtype=value.dtype, device=device))
        return getattr(self, name)

    def _blocks_for(self, shape: Sequence[int]) -> Sequence[int] | None:
        if isinstance(self.observer, Observer):
            return self.observer.blocks_for(shape)
        if self.scale.numel() <= 1:
            return None
        if (block_size := getattr(self.observer, "block_size", None)) is not None:
            return block_size
        axis = getattr(self.observer, "axis", getattr(self.observer, "ch_axis", None))
        if axis is None:
            return None  # the scale broadcasts
        return [1 if index == axis % len(shape) else size for index, size in enumerate(shape)]

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.observer_enabled, self.fake_quant_enabled, self._stepped, self._observed])

    def set_extra_state(self, state: Tensor) -> None:
        self.observer_enabled, self.fake_quant_enabled, self._stepped, self._observed = map(bool, state.tolist())

    def extra_repr(self) -> str:
        return f"observer_enabled={self.observer_enabled}, fake_quant_enabled={self.fake_quant_enabled}"


def _build(observer: Any, arguments: dict[str, Any]) -> Any:
    if isinstance(observer, nn.Module | Spec) and arguments:
        raise ConfigError(f"{', '.join(arguments)} cannot change an existing observer or Spec. Pass its class instead.")
    if isinstance(observer, Spec):
        if observer.learned:
            raise ConfigError("A stand-alone FakeQuantize does not learn its range. Use qat.prepare for that.")
        return observers.from_spec(observer)
    if callable(observer) and not isinstance(observer, nn.Module):
        observer = observer(**arguments)
    if not (isinstance(observer, nn.Module) and hasattr(observer, "calculate_qparams")):
        raise ConfigError(f"{type(observer).__name__} is no observer: that is a module with calculate_qparams().")
    return observer


def _foreign_format(observer: nn.Module) -> Integers:
    """The format of an observer that is not ours, under the names that torch.ao, torchao and we use."""
    for least, greatest in (("qmin", "qmax"), ("quant_min", "quant_max")):
        if getattr(observer, least, None) is not None and getattr(observer, greatest, None) is not None:
            return Integers(int(getattr(observer, least)), int(getattr(observer, greatest)))
    dtype = getattr(observer, "dtype", getattr(observer, "target_dtype", None))
    if dtype is None:
        raise ConfigError(
            f"{type(observer).__name__} does not say which integers it maps to. "
            "Give it qmin and qmax attributes, or quant_min and quant_max, or an integer dtype."
        )
    return Integers(*integer_limits(dtype))


def _has_range(observer: nn.Module) -> bool:
    """Whether a fixed or already calibrated observer was passed in."""
    if isinstance(observer, Observer):
        return observer.shape is not None
    if isinstance(least := getattr(observer, "min_val", None), Tensor):
        return least.numel() > 0 and bool(least.isfinite().all())
    return getattr(observer, "scale", None) is not None


def _in_float_domain(x: Tensor, scale: Tensor, middle: Tensor, format: NumberFormat, block_size: BlockSize) -> Tensor:
    """Quantize relative to the value of the first code, which takes the place of an integer zero point."""
    first = middle - (format.middle - format.lowest) * scale
    for axis, block in enumerate(block_size or ()):
        first = first.repeat_interleave(block, axis) if first.shape[axis] > 1 else first
    shifted = x.to(torch.promote_types(x.dtype, torch.float32)) - first
    on_grid = backends.quantize_dequantize(shifted, scale, torch.zeros_like(scale), 0, format.levels - 1, block_size)
    return (on_grid + first).to(x.dtype)


def _take_saved_shapes(quantizer: FakeQuantize, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in ("scale", "zero_point"):
        if prefix + name in state:
            quantizer._buffer_like(name, state[prefix + name], quantizer.scale.device)
