"""The signal-to-quantization-noise ratio in dB, from the summed squares of the exact values and of their errors."""

import torch
from torch import Tensor


def sqnr_of_tensors(signal: Tensor, noise: Tensor) -> Tensor:
    """No noise gives +inf. It does not wait for the device."""
    return torch.where(noise == 0, torch.inf, 10 * torch.log10(signal / noise))


def sqnr_db(signal: float, noise: float) -> float:
    """NaN counts as the worst ratio, so that results can be sorted and held against a limit."""
    ratio = sqnr_of_tensors(*torch.tensor([signal, noise], dtype=torch.float64, device="cpu"))
    return -torch.inf if ratio.isnan() else float(ratio)
