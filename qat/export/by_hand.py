"""Gives each hand-placed `FakeQuantize` the ops of the format, in place of its own arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat.backends.formats import Integers
from qat.errors import QatError
from qat.export.stored import Stored
from qat.fake_quantize import FakeQuantize
from qat.simulation.deployed import ActivationGrid

StandIn = Callable[[str, FakeQuantize, Tensor], Tensor]


def hand_placed(model: nn.Module) -> dict[str, FakeQuantize]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FakeQuantize)}


@contextmanager
def standing_in(model: nn.Module, stand_in: StandIn) -> Iterator[None]:
    found = hand_placed(model)
    try:
        for name, module in found.items():
            module.stand_in = partial(stand_in, name or "the FakeQuantize", module)
        yield
    finally:
        for module in found.values():
            del module.stand_in


def deployed(name: str, module: FakeQuantize, x: Tensor, is_weight: bool) -> ActivationGrid | Stored | None:
    """What a file holds of this call. None where no format has a node for its grid."""
    numbers = module.format
    if not isinstance(numbers, Integers) or numbers.zero_point_domain == "float" or module.dynamic or numbers.shift:
        return None
    scale, zero_point, block = module.grid_for(x)
    if not torch.equal(zero_point, zero_point.round()):
        return None
    if not is_weight:
        if scale.numel() > 1:
            return None
        return ActivationGrid(float(scale), int(zero_point), numbers.lowest, numbers.highest)
    if not x.isfinite().all():
        raise QatError(f"The weight of {name} holds NaN or infinity, which integers cannot.")
    codes = numbers.quantize(x.detach(), scale, -zero_point, block)
    varying = [axis for axis, count in enumerate(scale.shape) if count > 1]
    axis, group, shape = None, None, torch.Size()
    if varying:
        block = block or [1 if axis in varying else size for axis, size in enumerate(x.shape)]
        grouped = [axis for axis, size in enumerate(block) if size > 1]
        if scale.ndim == x.ndim and len(varying) == 1 and block[varying[0]] == 1:
            axis, shape = varying[0], torch.Size([-1])
        elif scale.ndim == x.ndim and len(grouped) == 1:
            axis, group, shape = grouped[0], block[grouped[0]], scale.shape
        else:
            return None
    grid = scale.reshape(shape), zero_point.reshape(shape).to(torch.int32), numbers.lowest, numbers.highest
    return Stored(f"{name}.weight", x.detach(), codes.to(torch.int32), *grid, axis, group)
