"""The signal-to-quantization-noise ratio in dB, from the summed squares of the exact values and of their errors."""

import math

import torch
from torch import Tensor


def sqnr_of_tensors(signal: Tensor, noise: Tensor) -> Tensor:
    """No noise gives +inf. It does not wait for the device."""
    return torch.where(noise == 0, torch.inf, 10 * torch.log10(signal / noise))


def sqnr_db(signal: float, noise: float) -> float:
    """NaN counts as the worst ratio, so that results can be sorted and held against a limit."""
    ratio = signal / noise if noise else math.inf
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf
