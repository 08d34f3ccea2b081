"""GGUF's block types: 32 codes behind each scale. The trained codes go in as they are."""

from __future__ import annotations

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from qat.backends import k_quants
from qat.config import Spec
from qat.errors import ConfigError, QatError
from qat.simulation.deployed import DeployedLayer

BLOCK = 32
_TYPES = {
    (-8, 7): GGMLQuantizationType.Q4_0,
    (-16, 15): GGMLQuantizationType.Q5_0,
    (-127, 127): GGMLQuantizationType.Q8_0,
}


def block_type(spec: Spec, name: str) -> GGMLQuantizationType:
    if spec.format == "q4_k":
        return GGMLQuantizationType.Q4_K
    is_block = (spec.format, spec.group_size, spec.scale_dtype) == ("int", BLOCK, "float16")
    if not is_block or spec.mapping == "affine" or spec.zero_point_shift or (spec.qmin, spec.qmax) not in _TYPES:
        raise ConfigError(
            f"{name} is on no grid that GGUF stores: 4, 5 or 8 symmetric bits, in groups of {BLOCK} with float16 "
            "scales, or the format q4_k. Train with target=llama_cpp."
        )
    return _TYPES[spec.qmin, spec.qmax]


def pack(layer: DeployedLayer, weight: Tensor, kind: GGMLQuantizationType) -> Tensor:
    """The bytes of each row."""
    if kind == GGMLQuantizationType.Q4_K:
        return _pack_k(layer, weight)
    _, codes, (scale, _) = layer.codes(weight)
    codes = codes.cpu().unflatten(1, (-1, BLOCK))
    parts = [scale.cpu().half().reshape(*codes.shape[:2], 1).view(torch.uint8)]
    if kind == GGMLQuantizationType.Q8_0:
        parts.append(codes.to(torch.int8).view(torch.uint8))
    else:
        unsigned = (codes + (8 if kind == GGMLQuantizationType.Q4_0 else 16)).to(torch.uint8)
        if kind == GGMLQuantizationType.Q5_0:  # the fifth bits come first, that of weight j in bit j
            fifth = (unsigned >> 4).unflatten(2, (-1, 8)) << torch.arange(8, dtype=torch.uint8)
            parts.append(fifth.sum(3, dtype=torch.uint8))
        first, second = (unsigned & 15).chunk(2, dim=2)
        parts.append(first | second << 4)  # byte j holds weights j and j + 16
    return torch.cat(parts, 2).flatten(1)


def _pack_k(layer: DeployedLayer, weight: Tensor) -> Tensor:
    grid, numbers = layer.grid(), layer.quantizer.format
    if not all(map(torch.equal, grid, numbers.storable_grid(*grid))):
        raise QatError(f"{layer.quantizer.name} has scales that Q4_K cannot store. Set its ranges by low and high.")
    steps = layer.values(weight.float()).unflatten(1, (-1, BLOCK)) / grid.scale[..., None] - grid.offset[..., None]
    even, odd = steps.round().to("cpu", torch.uint8).view(-1, 4, 2, BLOCK).unbind(2)  # two groups share 32 bytes
    units, multiples = zip(*k_quants.factors(grid.scale.cpu(), grid.offset.cpu()), strict=True)
    # Groups 0 to 3 have a byte for sc and one for m. Groups 4 to 7 have half a byte, and the top bits of those.
    early, late = torch.stack(multiples, 1).to(torch.uint8).chunk(2, dim=2)
    sixes = [(early | late >> 4 << 6).flatten(1), late[:, 0] & 15 | late[:, 1] << 4]
    parts = [torch.cat(units, 1).half().view(torch.uint8), *sixes, (even | odd << 4).flatten(1)]
    return torch.cat(parts, 1).view(len(weight), -1)
