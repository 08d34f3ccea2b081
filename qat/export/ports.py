"""A file's inputs and outputs, which firmware may want as integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.export.runner import Runner


class Port(NamedTuple):
    """An input or an output of a file. With a scale, it holds the codes of (code - zero_point) × scale."""

    name: str
    dtype: torch.dtype
    scale: float | None = None
    zero_point: int | None = None

    def __str__(self) -> str:
        grid = "" if self.scale is None else f", scale {self.scale:.9g}, zero point {self.zero_point}"
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}{grid}"

    def quantize(self, x: Tensor) -> Tensor:
        if self.scale is None or self.zero_point is None:
            return x
        limits = torch.iinfo(self.dtype)
        return ((x / self.scale).round() + self.zero_point).clamp(limits.min, limits.max).to(self.dtype)

    def dequantize(self, codes: Tensor) -> Tensor:
        if self.scale is None or self.zero_point is None:
            return codes
        return (codes.float() - self.zero_point) * self.scale


def in_floats(runner: Runner, inputs: Sequence[Port], outputs: Sequence[Port]) -> Runner:
    """The file behind the conversions that firmware would do."""
    if all(port.scale is None for port in (*inputs, *outputs)):
        return runner

    def run(tensors: list[Tensor]) -> list[Tensor]:
        results = runner(*map(Port.quantize, inputs, tensors))
        return list(map(Port.dequantize, outputs, results))

    return Runner(runner.name, run, runner.shapes)
