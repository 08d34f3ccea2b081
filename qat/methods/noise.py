"""Quantization noise (Fan et al., 2021): a training pass quantizes only a random share of the weights."""

from __future__ import annotations

import torch
from torch import Tensor

from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Method


class QuantizationNoise(Method):
    alters_weights = True

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def weight(self, quantizer: WeightQuantizer, weight: Tensor, quantized: Tensor) -> Tensor:
        # Drawn from the global generator, as dropout is, so that checkpointing and CUDA graphs know how to replay it.
        return torch.where(torch.rand(weight.shape, device=weight.device) < self.share, quantized, weight)
