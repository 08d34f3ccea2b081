"""Quantization metrics for torchmetrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from qat.sqnr import sqnr_of_tensors

__all__ = ["SQNR"]


class SQNR(Metric):
    """Signal-to-quantization-noise ratio in dB: 10 log10(sum(target²) / sum((preds - target)²)).

    `preds` is the quantized tensor and `target` the float one. The sums run over all batches and ranks, so the
    result does not depend on how the data was split. Equal tensors give +inf.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    signal: Tensor
    noise: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("signal", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("noise", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        if preds.shape != target.shape:
            raise ValueError(f"SQNR needs tensors of one shape, but got {list(preds.shape)} and {list(target.shape)}.")
        # Squares overflow in float16, and bfloat16 is coarser than the noise of a 16-bit grid.
        dtype = torch.promote_types(target.dtype, torch.float32)
        preds, target = preds.detach().to(dtype), target.detach().to(dtype)
        self.signal += target.square().sum()
        self.noise += (preds - target).square().sum()

    def compute(self) -> Tensor:
        return sqnr_of_tensors(self.signal, self.noise)
