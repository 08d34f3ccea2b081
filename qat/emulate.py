"""Fake quantization of one tensor in one call."""

from __future__ import annotations

from typing import Literal, get_args

import torch
from torch import Tensor

from qat import backends
from qat.errors import ConfigError
from qat.observers import HistogramObserver, MinMaxObserver

Method = Literal["tensor", "channel", "histogram"]


def emulate_int(
    w: Tensor,
    bits: int,
    method: Method,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Move `w` onto the grid [0, 2^bits - 1], with straight-through gradients. Returns (w_hat, scale, zero_point).

    `tensor` covers the extremes of the whole tensor, and `histogram` takes the range with the least squared error.
    `channel` has a symmetric range per index of the last axis. Pass an earlier scale and zero point to reuse them.
    """
    if method not in get_args(Method):
        raise ConfigError(f"method is {method!r}; choose from {', '.join(get_args(Method))}.")
    if not isinstance(bits, int) or isinstance(bits, bool) or not 1 <= bits <= 16:
        raise ConfigError(f"bits is {bits!r}; it must be an integer from 1 to 16.")
    if (scale is None) != (zero_point is None):
        raise ConfigError("Give both scale and zero_point, or neither.")
    qmax = 2**bits - 1
    if scale is None or zero_point is None:
        scale, zero_point = _choose(w, qmax, method)
    elif not isinstance(scale, Tensor) and not scale > 0:
        raise ConfigError(f"scale is {scale!r}; it must be above 0.")
    scale = torch.as_tensor(scale, device=w.device)
    scale = scale.to(torch.promote_types(scale.dtype, torch.float32))
    zero_point = torch.as_tensor(zero_point, device=w.device)
    return backends.quantize_dequantize(w, scale, -zero_point.to(scale.dtype), 0, qmax), scale, zero_point


def _choose(w: Tensor, qmax: int, method: Method) -> tuple[Tensor, Tensor]:
    per_channel = method == "channel"
    kind = HistogramObserver if method == "histogram" else MinMaxObserver
    observer = kind(
        qmin=0, qmax=qmax, axis=-1 if per_channel else None, mapping="symmetric" if per_channel else "affine"
    )
    observer(w if w.numel() else w.new_zeros(w.shape[-1] if per_channel else 1))
    return observer.calculate_qparams()
