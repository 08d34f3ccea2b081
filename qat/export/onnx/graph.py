"""A float ONNX graph with a marker for each quantizer and stored tensor, from which both ONNX formats are made."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from qat.config import Spec
from qat.errors import QatError, QatWarning
from qat.export.failures import BadFile, first_line, root_cause
from qat.export.file_format import Request
from qat.export.onnx.opsets import lower_opset
from qat.export.stored import Stored
from qat.export.tracing import Emitter, trace
from qat.simulation.deployed import ActivationGrid

OPSET = 21  # the first with int4, int16 and blocked scales
_FLOAT4_OPSET = 23
OPSETS = range(13, 24)  # from the first with a scale for each channel
_LEAST_WRITTEN = 18  # by PyTorch
DOMAIN = "qat"
_PROTOBUF_LIMIT = 2**31 - 2**26  # with room for the graph itself


def _marker(name: str, inputs: tuple[Tensor, ...], index: int, shape: torch.Size) -> Tensor:
    dtype = inputs[0].dtype if inputs else torch.float32
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{name}", inputs, {"index": index}, dtype=dtype, shape=shape, version=1)


class _Markers(Emitter):
    """Opaque nodes, which ONNX's optimizer can neither fold into float constants nor merge."""

    def __init__(self, fusing: bool) -> None:
        self.fusing = fusing
        self.activations: list[tuple[ActivationGrid, str | None]] = []
        self.float_grids: list[tuple[Spec, float | None]] = []
        self.stored: dict[Stored, int] = {}

    def start(self, stored: list[Stored], constants: nn.Module) -> None:
        self.stored = {item: index for index, item in enumerate(stored)}

    def activation(self, x: Tensor, grid: ActivationGrid, label: str | None) -> Tensor:
        self.activations.append((grid, label))
        return _marker("Grid", (x,), len(self.activations) - 1, x.shape)

    def floats(self, x: Tensor, spec: Spec, scale: float | None) -> Tensor:
        self.float_grids.append((spec, scale))
        return _marker("Floats", (x,), len(self.float_grids) - 1, x.shape)

    @property
    def formats(self) -> set[str]:
        return {spec.format for spec, _ in self.float_grids} | {item.format for item in self.stored}

    def constant(self, stored: Stored) -> Tensor:
        return _marker("Stored", (), self.stored[stored], stored.value.shape)

    def needs_grid_before_clip(self, grid: ActivationGrid) -> bool:
        return self.fusing and grid.qmax - grid.qmin == 255


@dataclass
class MarkedModel:
    model: ir.Model
    _markers: _Markers

    def _nodes(self, op_type: str) -> list[tuple[ir.Node, int]]:
        nodes = [node for node in self.model.graph if (node.domain, node.op_type) == (DOMAIN, op_type)]
        return [(node, node.attributes["index"].as_int()) for node in nodes]

    def activations(self) -> Iterator[tuple[ir.Node, ActivationGrid, str | None]]:
        for node, index in self._nodes("Grid"):
            yield node, *self._markers.activations[index]

    def float_activations(self) -> Iterator[tuple[ir.Node, Spec, float | None]]:
        for node, index in self._nodes("Floats"):
            yield node, *self._markers.float_grids[index]

    @property
    def has_float4(self) -> bool:
        return "e2m1" in self._markers.formats

    def stored(self) -> dict[Stored, list[ir.Node]]:
        items = list(self._markers.stored)
        found: dict[Stored, list[ir.Node]] = {}
        for node, index in self._nodes("Stored"):
            found.setdefault(items[index], []).append(node)
        return found


def marked_model(request: Request, *, fusing: bool) -> MarkedModel:
    markers, flat = _Markers(fusing), request.flat
    program = trace(request, markers)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.view_copy.default  # the exporter's attention has other strides than PyTorch's
    program.graph_module.recompile()
    usual = _FLOAT4_OPSET if "e2m1" in markers.formats else OPSET
    opset = request.opset or usual
    if opset < usual and markers.formats - {"int"}:
        raise QatError(f"These floating-point grids need opset {usual} or later, not {opset}.")
    grids = [grid for grid, _ in markers.activations] + [item for item in markers.stored if item.codes is not None]
    if opset < OPSET and any(255 < grid.qmax - grid.qmin < 2**16 for grid in grids):
        raise QatError(f"Grids of more than 8 bits need opset {OPSET} or later, not {opset}.")
    try:
        exported = torch.onnx.export(program, opset_version=max(opset, _LEAST_WRITTEN), dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(root_cause(error))
        raise BadFile(f"ONNX cannot express this model, though .pt2 may: {cause}") from error
    assert exported is not None
    if opset < _LEAST_WRITTEN:
        lower_opset(exported.model, opset)
    graph = exported.model.graph
    _canonical_names(graph, flat.input_names, flat.output_names)
    for value in graph.inputs:
        fixed = [
            axis
            for axis in request.dynamic_axes.get(value.name or "", ())
            if value.shape and value.shape.is_static(axis)
        ]
        if fixed:
            message = f"The model fixes axis {fixed[0]} of its input '{value.name}', so the file does too."
            warnings.warn(message, QatWarning, stacklevel=2)
    return MarkedModel(exported.model, markers)


def _canonical_names(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Name by position, and drop stack traces: they tell of the exporting machine, and make equal models differ."""
    symbols: dict[str, str] = {}
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int):
                symbols.setdefault(str(size), f"{name}_{axis}" if symbols or axis else "batch")
    for number, value in enumerate(list(graph.initializers.values())):
        name = value.name or ""
        value.name = name.removeprefix("model.") if name.startswith("model.") else f"constant_{number}"
    for number, node in enumerate(graph):
        node.name = f"{node.op_type}_{number}"
        node.metadata_props.clear()
        for place, value in enumerate(node.outputs):
            value.name = f"{node.name}:{place}"
    for value, name in zip(graph.outputs[-len(outputs) :], outputs, strict=True):
        if value.producer() is not None:
            value.name = name
    graph.metadata_props.clear()
    for value in [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        value.metadata_props.clear()
        if value.shape is not None:
            # Sizes computed from the inputs' are left unnamed.
            value.shape = ir.Shape([size if isinstance(size, int) else symbols.get(str(size)) for size in value.shape])


def initializer(graph: ir.Graph, name: str, tensor: Tensor, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    data = ir.Tensor(tensor.detach().numpy().astype(dtype.numpy()), dtype, name=name)
    value = ir.Value(name=name, const_value=data, type=ir.TensorType(dtype), shape=data.shape)
    graph.register_initializer(value)
    return value


def replace_node(node: ir.Node, value: ir.Value) -> None:
    """Let `value` stand for the node's result, under the result's name if that is an output of the graph."""
    graph, old = node.graph, node.outputs[0]
    assert graph is not None
    if old.is_graph_output():
        if value.producer() is None or value.is_graph_output():
            node.prepend(copy := ir.node("Identity", [value], name=f"{node.name}/identity"))
            value = copy.outputs[0]
        value.name, value.type, value.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def tidy(model: ir.Model) -> None:
    model.opset_imports.pop(DOMAIN, None)
    oldest = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    model.ir_version = oldest  # a runtime that needs an old opset refuses a newer layout too
    model.producer_name, model.producer_version = "lightning-qat", None
    passes.RemoveUnusedNodesPass()(model)


def save(model: ir.Model, path: Path) -> tuple[Path, ...]:
    """Write the model, and return the file that its tensors went to if they are too large for one."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    data = f"{path.name}.data" if size > _PROTOBUF_LIMIT else None
    ir.save(model, path, format="protobuf", external_data=data)
    return () if data is None else (path.with_name(data),)
