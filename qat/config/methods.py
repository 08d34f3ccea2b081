"""Switches for the methods that win accuracy back. `docs/accuracy.md` explains them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from qat.config.specs import MAX_BITS, MIN_BITS
from qat.errors import ConfigError


@dataclass(frozen=True)
class Methods:
    """Every method is off here; the presets turn on those that helped."""

    range_lr: float = 3e-3  # Adam's step for learned ranges (`Spec.learned`), in log space
    range_lr_decay: int = 0  # that step falls as 1 / sqrt(1 + steps / this); 0 keeps it constant
    equalize: bool = False  # cross-layer equalization, where weights are per tensor
    smooth: bool = False  # the first calibration moves large channels from activations into weights
    rotate: bool = False  # the first calibration rotates a transformer's residual stream and value heads
    clip: bool = False  # calibration narrows the ranges of activations where that serves the model's outputs
    # How the first calibration rounds the weights, in place. "compensated" acts where some have 4 bits or fewer.
    rounding: Literal["nearest", "compensated", "learned"] = "nearest"
    rounding_steps: int = 2000  # for each block, where it is learned
    compensate: bool = False  # rounds at any width and after training too, for good; by itself, it is GPTQ
    compensate_ranges: bool = False  # before that, it searches their `mse` ranges again for the least output error
    correct_bias: bool = False  # calibration adds the mean error of each rounded weight to its integer bias
    reestimate_batchnorm: bool = False
    reestimate_batches: int = 32
    oscillation: Literal["none", "track", "freeze", "dampen"] = "none"
    oscillation_momentum: float = 0.01  # the weight of the newest step in a weight's oscillation rate
    oscillation_threshold: float = 0.02  # the rate, per step, above which a weight counts as oscillating
    dampening: float = 0.1  # the share of its distance to the grid that an oscillating weight moves per step
    distill: float = 0.0  # the size of the distillation gradient, beside 1 for that of the user's loss
    distill_blocks: float = 0.0  # in that loss, the weight of the blocks' mean squared error over variance
    distill_loss: Literal["kl", "mse"] = "kl"
    distill_temperature: float = 1.0
    quantized_share: float = 1.0  # quantization noise: the share of the weights that a training step quantizes
    average_bits: float | None = None  # mixed precision: calibration chooses the weights' widths within this budget
    bit_choices: tuple[int, ...] = (2, 3, 4, 8)

    def __post_init__(self) -> None:
        for key in ("range_lr", "range_lr_decay", "distill", "distill_blocks"):
            self._require(key, 0 <= getattr(self, key) < math.inf, "0 or more")
        for key in ("oscillation_momentum", "oscillation_threshold", "dampening", "quantized_share"):
            self._require(key, 0 < getattr(self, key) <= 1, "above 0 and at most 1")
        for key in ("reestimate_batches", "distill_temperature", "rounding_steps"):
            self._require(key, 0 < getattr(self, key) < math.inf, "above 0")
        is_width = [MIN_BITS <= bits <= MAX_BITS for bits in self.bit_choices]
        self._require("bit_choices", any(is_width) and all(is_width), f"a list of widths from {MIN_BITS} to {MAX_BITS}")
        fits = self.average_bits is None or self.average_bits >= min(self.bit_choices)
        self._require("average_bits", fits, f"at least {min(self.bit_choices)}, the least of methods.bit_choices")

    @property
    def keeps_batches(self) -> bool:
        """Whether calibration goes over all its batches more than once, whatever the weights' widths."""
        return self.compensate or self.average_bits is not None

    def _require(self, key: str, holds: bool, valid: str) -> None:
        if not holds:
            raise ConfigError(f"methods.{key} is {getattr(self, key)!r}; it must be {valid}.")
