"""The plan: which quantizers a model has, and where each applies. It is stored in checkpoints."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from qat.config import Spec
from qat.intercept.dataflow import Layout, Statistics


@dataclass(frozen=True)
class WeightPlan:
    layout: Layout
    block: tuple[int, ...] | None  # against layout.view; None for one range
    tensor: str | None  # its name in the model; None where the model computes it in each pass
    batch_norm: Statistics | None = None  # folded into it

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if self.block is None:
            return ()
        return tuple(size // block for size, block in zip(self.layout.view, self.block, strict=True))


@dataclass(frozen=True)
class QuantizerPlan:
    name: str
    spec: Spec
    weight: WeightPlan | None = None  # None for an activation

    @property
    def size(self) -> int:
        """How many ranges it stores."""
        if not self.spec.stores_range:
            return 0
        return 1 if self.weight is None else math.prod(self.weight.scale_shape)


@dataclass(frozen=True)
class SitePlan:
    """One op. Slots count its tensor operands; quantizers are indices into `Plan.quantizers`."""

    name: str
    kind: str
    node: str  # its key in the dataflow
    inputs: dict[int, int] = field(default_factory=dict)  # operands that reach it on no suitable grid
    weights: dict[int, int] = field(default_factory=dict)
    output: int | None = None
    keeps: int | None = None  # the grid that its output lies on without a quantizer, as after max pooling
    input_grid: int | None = None  # set where the bias is int32, at this grid's scale times the weight's
    bias_slot: int | None = None
    bias: str | None = None  # the bias's name in the model, if it has one
    folded_into: int | None = None  # for a BatchNorm: the index of its layer's site
    fused_with: int | None = None  # the index of the later site that quantizes this one's result
    float_reason: str | None = None
    intended: bool = True  # False where `strict` refuses that it stays in float


@dataclass(frozen=True)
class Plan:
    quantizers: tuple[QuantizerPlan, ...]
    sites: tuple[SitePlan, ...]
    float_parameters: dict[str, str]  # name and reason
