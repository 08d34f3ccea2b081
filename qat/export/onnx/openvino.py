"""Lays out an `.onnx` file for OpenVINO, runs it there on the CPU, and asks which kernels that chose."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qat.export.onnx.graph import initializer
from qat.export.onnx.nodes import insert
from qat.export.runner import Runner

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "RNNSeq", "RNNCell")
_TELEMETRY = "openvino_telemetry"


def keep_padded_pools_in_float(graph: ir.Graph) -> None:
    """Its integer average pads with the code 0, not the zero point. A `Max` that changes nothing keeps it in float."""
    for node in [node for node in graph if _pads_an_average(node)]:
        least = initializer(graph, f"{node.name}/least", torch.tensor(torch.finfo().min))
        node.replace_input_with(0, insert(node, "Max", [node.inputs[0], least], f"{node.name}/in_float"))


def _pads_an_average(node: ir.Node) -> bool:
    if node.op_type == "AveragePool":
        return bool(node.attributes.get_int("count_include_pad") and any(node.attributes.get_ints("pads", ())))
    return node.op_type == "Pad" and any(reader.op_type == "AveragePool" for reader in node.outputs[0].consumers())


def _openvino() -> Any:
    """Importing it sends an event, unless its telemetry package cannot be imported."""
    if "openvino" in sys.modules or _TELEMETRY in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]


def compiled(path: Path) -> Any:
    # Some CPUs default to bfloat16 for whatever is not in integers, which the simulation knows nothing of.
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    return _openvino().Core().compile_model(str(path), "CPU", {**options, "ENABLE_CPU_PINNING": False})


def load(path: Path) -> Runner:
    model = compiled(path)
    request = model.create_infer_request()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        results = request.infer([tensor.numpy() for tensor in tensors])
        return [torch.from_numpy(results[output]) for output in model.outputs]

    shapes = [[size.get_length() if size.is_static else None for size in x.partial_shape] for x in model.inputs]
    return Runner(f"OpenVINO {_openvino().get_version().partition('-')[0]}", run, shapes)


def kernels(path: Path) -> list[tuple[str, str, bool]]:
    """For each kernel that runs: its type, the first node of the file that went into it, and whether it is integer."""
    found = (op.get_rt_info() for op in compiled(path).get_runtime_model().get_ordered_ops())
    keys = ("layerType", "originalLayersNames", "runtimePrecision")
    rows = [[info[key].astype(str) for key in keys] for info in found]
    return [(kind, names.partition(",")[0], precision in ("u8", "i8")) for kind, names, precision in rows]


def float_layers(path: Path) -> tuple[str, ...]:
    return tuple(name for kind, name, is_integer in kernels(path) if kind in _LAYERS and not is_integer)
