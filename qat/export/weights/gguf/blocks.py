"""GGUF's block types: 32 codes behind one float16 scale. The trained codes go in as they are."""

from __future__ import annotations

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from qat.config import Spec
from qat.errors import ConfigError

BLOCK = 32
_TYPES = {
    (-8, 7): GGMLQuantizationType.Q4_0,
    (-16, 15): GGMLQuantizationType.Q5_0,
    (-127, 127): GGMLQuantizationType.Q8_0,
}


def block_type(spec: Spec, name: str) -> GGMLQuantizationType:
    is_block = (spec.format, spec.group_size, spec.scale_dtype) == ("int", BLOCK, "float16")
    if not is_block or spec.mapping == "affine" or spec.zero_point_shift or (spec.qmin, spec.qmax) not in _TYPES:
        raise ConfigError(
            f"{name} is on no grid that GGUF stores: 4, 5 or 8 symmetric bits, in groups of {BLOCK} with float16 "
            "scales. Train with target=llama_cpp."
        )
    return _TYPES[spec.qmin, spec.qmax]


def pack(codes: Tensor, scale: Tensor, kind: GGMLQuantizationType) -> Tensor:
    """The bytes of each row, from codes [rows, width] and scales [rows, width / 32]."""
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
