"""Runs an `.onnx` file in ONNX Runtime, and asks what that made of it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from qat.export.onnx import dialects
from qat.export.onnx.graph import save
from qat.export.onnx.nodes import CODES, LAYERS
from qat.export.runner import Runner

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when it is imported

import onnxruntime

_FLOAT_LAYERS = {*LAYERS, "FusedConv", "FusedGemm", "FusedMatMul", "GRU", "LSTM", "RNN"}


def options() -> onnxruntime.SessionOptions:
    chosen = onnxruntime.SessionOptions()
    chosen.log_severity_level = 3
    chosen.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin after a run take the cores from whatever runs next: the model, or the file it is timed against.
    chosen.add_session_config_entry("session.force_spinning_stop", "1")
    return chosen


def load(path: Path, names: Sequence[str], as_written: bool = False) -> Runner:
    """`names` are those of its inputs. `as_written` runs node by node a file that is laid out for another runtime."""
    chosen, name = options(), f"ONNX Runtime {onnxruntime.__version__}"
    if as_written:
        chosen.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        name += " without its optimizer"
    return runner_of(name, onnxruntime.InferenceSession(path, chosen, providers=["CPUExecutionProvider"]), names)


def runner_of(name: str, session: onnxruntime.InferenceSession, names: Sequence[str] = ()) -> Runner:
    known = {value.name: value for value in (*session.get_inputs(), *session.get_overridable_initializers())}
    inputs = [known[name] for name in names or known]

    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {value.name: tensor.numpy() for value, tensor in zip(inputs, tensors, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    shapes = [[size if isinstance(size, int) else None for size in value.shape] for value in inputs]
    runner = Runner(name, run, shapes)
    given = {size for value in inputs for size in value.shape}
    lengths = [size for value in session.get_outputs() for size in value.shape[:1]]
    runner.finds_lengths = any(not isinstance(size, int) and size not in given for size in lengths)
    return runner


def layer_values(path: Path, inputs: list[Tensor]) -> dict[str, Tensor]:
    """The result of each quantizer of the file, by its label."""
    model = ir.load(path, format="protobuf")
    ir.external_data.load_to_model(model)
    nodes = [node for node in model.graph if node.op_type == "QuantizeLinear" and (node.name or "").endswith(CODES)]
    # The codes, since integer kernels produce them anyway: asking for them changes no fusion.
    model.graph.outputs.extend(node.outputs[0] for node in nodes)
    names = [value.name or "" for value in model.graph.inputs]
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder) / "layers.onnx")
        outputs = load(Path(folder) / "layers.onnx", names, dialects.KEY in model.metadata_props)(*inputs)
    values = {}
    for node, codes in zip(nodes, outputs[len(outputs) - len(nodes) :], strict=True):
        scale, zero_point = (value.const_value.numpy().item() for value in node.inputs[1:])  # type: ignore[union-attr]
        values[(node.name or "").removesuffix(CODES)] = (codes.float() - zero_point) * scale
    return values


def fused_graph(path: Path) -> ir.Graph:
    """What the runtime runs, once it has fused what it can. Its large tensors cannot be read."""
    chosen = options()
    chosen.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    chosen.add_session_config_entry("session.optimized_model_external_initializers_file_name", "fused.data")
    with tempfile.TemporaryDirectory() as folder:
        chosen.optimized_model_filepath = str(Path(folder) / "fused.onnx")
        onnxruntime.InferenceSession(path, chosen, providers=["CPUExecutionProvider"])
        return ir.load(chosen.optimized_model_filepath).graph


def float_layers(path: Path) -> tuple[str, ...]:
    """The weights of the layers that are left with a float kernel."""
    graph = fused_graph(path)
    weights = (_constant_behind(value) for node in graph if node.op_type in _FLOAT_LAYERS for value in node.inputs[:2])
    return tuple(dict.fromkeys(name.partition("/")[0] for name in weights if name))


def _constant_behind(value: ir.Value | None) -> str | None:
    while value is not None and (node := value.producer()) is not None:
        is_step = node.op_type in ("DequantizeLinear", "Reshape", "Transpose") or len(node.inputs) == 1
        value = node.inputs[0] if is_step else None
    return value.name if value is not None and value.is_initializer() else None
