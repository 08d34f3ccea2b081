"""Floating-point grids as compressed-tensors names and stores them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qat.backends import minifloats
from qat.config import Spec
from qat.config.loading import get_target
from qat.config.schema import BLOCK_SCALES
from qat.errors import ConfigError
from qat.export.weights.network import Network
from qat.planning import joined

# By the elements and their scales: the file's format, and the group size that goes with those scales.
_FORMATS = {
    ("e4m3", "float32"): ("float-quantized", None),
    ("e4m3", "e8m0"): ("mxfp8-quantized", 32),
    ("e2m1", "e8m0"): ("mxfp4-pack-quantized", 32),
    ("e2m1", "e4m3"): ("nvfp4-pack-quantized", 16),
}
_SCALE_TYPES = {"e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}


def file_format(spec: Spec, name: str) -> str:
    format, group_size = _FORMATS.get((spec.format, spec.scale_dtype), (None, None))
    if format is None or group_size not in (None, spec.group_size):
        raise ConfigError(
            f"{name} is {spec.format} with a {spec.scale_dtype} scale per {spec.group_size or spec.granularity}, which "
            "compressed-tensors lacks. It has the grids of fp8, mxfp8, mxfp4 and nvfp4."
        )
    return format


def arguments(spec: Spec, strategy: str, name: str) -> dict[str, Any]:
    """A weight's or an input's entry in the config."""
    file_format(spec, name)
    found = {"num_bits": spec.bits, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": spec.dynamic}
    if strategy == "group":
        found["group_size"] = spec.group_size
    if spec.scale_dtype in BLOCK_SCALES:
        found["scale_dtype"] = found["zp_dtype"] = str(_SCALE_TYPES[spec.scale_dtype])
    if spec.scale_dtype == "e4m3":
        found |= {"strategy": "tensor_group", "dynamic": spec.dynamic and "local"}
    return found


def tensors(spec: Spec, elements: Tensor, scale: Tensor, unit: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """What takes the place of one matrix. `unit` is NVFP4's tensor scale, of which the file holds the reciprocal."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

    elements, scale = elements.cpu().contiguous(), torch.atleast_1d(scale).cpu().contiguous()
    if spec.format == "e2m1":
        found = {"weight_packed": pack_fp4_to_uint8(elements)}
    else:
        found = {"weight": elements.to(torch.float8_e4m3fn)}
    if unit is not None:
        multiples = (scale / unit.cpu()).clamp(min=2.0**-9).to(torch.float8_e4m3fn)
        return found | {"weight_scale": multiples, "weight_global_scale": 1 / unit.reshape(1).cpu()}
    if spec.scale_dtype == "e8m0":
        return found | {"weight_scale": (scale.view(torch.int32) >> 23).to(torch.uint8)}
    return found | {"weight_scale": scale.to(dtype, copy=True)}


def tensor_scales(network: Network) -> tuple[dict[str, Tensor], list[str]]:
    """That of each NVFP4 weight, and warnings. Layers that vLLM runs as one share theirs, since it keeps only one."""
    layers = {name: layer for name, layer in network.layers.items() if layer.quantizer.spec.scale_dtype == "e4m3"}
    units = {name: minifloats.tensor_scale(layer.grid().scale.max()) for name, layer in layers.items()}
    notes = []
    for paths in joined.groups((name.removesuffix(".weight") for name in layers), get_target("vllm")):
        names = [f"{path}.weight" for path in paths]
        shared = torch.stack([units[name] for name in names]).max()
        if all(_keeps_values(network, name, shared) for name in names):
            units.update(dict.fromkeys(names, shared))
        else:
            notes.append(
                f"The blocks of {', '.join(paths)} differ too widely in size to share one tensor scale. transformers "
                "loads this folder, but vLLM would misread those layers: skip them with a rule."
            )
    return units, notes


def _keeps_values(network: Network, name: str, unit: Tensor) -> bool:
    _, elements, (scale, _) = network.layers[name].elements(network.state[name])
    multiples = scale[elements.unflatten(1, (scale.shape[1], -1)).any(2)] / unit
    return multiples.to(torch.float8_e4m3fn).float().equal(multiples)
