"""`.onnx`: QuantizeLinear and DequantizeLinear nodes, laid out to be right and fast in the target's runtime."""

from __future__ import annotations

import warnings
from importlib import util
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from qat.backends.formats import integers_of
from qat.config import QuantConfig
from qat.errors import QatWarning
from qat.export.file_format import GraphFormat, Request, Written, all_specs
from qat.export.onnx import dialects, floats, npu, openvino, qnn, reference, runtime
from qat.export.onnx.activations import Activations, drop_repeated_pairs, take_and_give_codes
from qat.export.onnx.dialects import dialect_of
from qat.export.onnx.graph import DOMAIN, OPSETS, marked_model, replace_node, save, tidy
from qat.export.onnx.nodes import LAYERS, PRODUCTS, Type, codes_of, container, insert, values_of
from qat.export.onnx.weights import is_activation, write_stored
from qat.export.runner import Runner
from qat.export.state import carrying, save_first_state
from qat.simulation.deployed import ActivationGrid

# For each dialect with a runtime of its own: its package, the extra that installs that, and what opens a file in it.
_RUNTIMES = {"openvino": ("openvino", "openvino", openvino.load), "qnn": ("onnxruntime_qnn", "qualcomm", qnn.load)}


class Onnx(GraphFormat):
    runtime = "ONNX Runtime"
    opsets = OPSETS

    def check(self, config: QuantConfig) -> None:
        for part, spec in all_specs(config):
            if spec.format not in floats.TYPES:
                integers_of(spec, f"Beside {', '.join(floats.TYPES)}, the {part} in the {self.name} format")

    def has_dynamic_batch(self, config: QuantConfig) -> bool:
        return dialect_of(config).dynamic_batch

    def integer_type(self, config: QuantConfig, grid: ActivationGrid) -> tuple[torch.dtype, int]:
        dtype, lift = container(grid.qmin, grid.qmax, *dialect_of(config).activations)
        return getattr(torch, dtype.name.lower()), lift

    def write(self, request: Request) -> Written:
        config, flat = request.simulation.config, request.flat
        dialect = dialect_of(config)
        marked = marked_model(request, fusing=dialect.rewrites)
        graph = marked.model.graph
        _means_to_pools(graph)
        _pads_into_convs(graph)
        if dialect.is_all_integer:
            npu.repeat_over_batch(graph)
        activations = Activations(graph, dialect)
        for node, grid, label in marked.activations():
            assert node.inputs[0] is not None
            value = activations.pair(node, node.inputs[0], grid, label)
            replace_node(node, value)
            activations.carry_over_views(value, grid)
        drop_repeated_pairs(graph)
        if dialect.is_all_integer:
            npu.match_operands(graph, activations)
            npu.respell_masks(graph)
        for node, spec, scale in marked.float_activations():
            floats.write_activation(graph, node, spec, scale)
        for stored, nodes in marked.stored().items():
            if stored.format == "int":
                write_stored(graph, stored, nodes, config.target.weight_limit, dialect)
            else:
                floats.write_weight(graph, stored, nodes)
        if marked.has_float4:
            marked.model.metadata_props[reference.KEY] = "reference"
        if dialect.rewrites:
            _hide_patterns(graph)
        if dialect.name == "openvino":
            openvino.keep_padded_pools_in_float(graph)
        take_and_give_codes(graph, set(flat.grids))
        tidy(marked.model)
        if dialect is dialects.ONNX_RUNTIME:  # it alone takes an initializer for the default of an input
            for value, first in zip(flat.parted(list(graph.inputs))[1], flat.parted(flat.example)[1], strict=True):
                value.const_value = ir.tensor(first.numpy(), name=value.name)
                graph.register_initializer(value)
        else:
            marked.model.metadata_props[dialects.KEY] = dialect.name
        return Written(companions=(*save(marked.model, request.path), *save_first_state(flat, request.path)))

    def load(self, path: Path) -> Runner:
        dialect, inputs, outputs = _header(path)
        if reference.is_needed(path):
            runner = reference.load(path)
        elif dialect == dialects.ONNX_RUNTIME.name:
            runner = runtime.load(path, inputs)
        elif _is_installed(dialect):
            runner = _RUNTIMES[dialect][2](path)
        else:
            if dialect in _RUNTIMES:
                package, extra, _ = _RUNTIMES[dialect]
                message = f"{package} is not installed, so {path.name} runs in ONNX Runtime, which may differ from it."
                warnings.warn(f"{message} Install it with: pip install 'lightning-qat[{extra}]'", QatWarning, 2)
            runner = runtime.load(path, inputs, as_written=True)
        return carrying(runner, path, inputs, outputs)

    def is_timed(self, config: QuantConfig) -> bool:
        dialect = dialect_of(config)
        if any(spec.format != "int" for _, spec in all_specs(config)):  # which only a GPU has kernels for
            return False
        return dialect is dialects.ONNX_RUNTIME or (dialect.name == "openvino" and _is_installed(dialect.name))

    def layer_values(self, path: Path, inputs: list[Tensor]) -> dict[str, Tensor] | None:
        dialect = _header(path)[0]
        return None if _is_installed(dialect) or reference.is_needed(path) else runtime.layer_values(path, inputs)

    def float_layers(self, path: Path, written: Written) -> tuple[str, ...]:
        return (openvino if _header(path)[0] == "openvino" else runtime).float_layers(path)


def _is_installed(dialect: str) -> bool:
    return dialect in _RUNTIMES and util.find_spec(_RUNTIMES[dialect][0]) is not None


def _header(path: Path) -> tuple[str, list[str], list[str]]:
    """A file's dialect, and the names of its inputs and outputs."""
    model = ir.load(path, format="protobuf")
    inputs, outputs = ([value.name or "" for value in values] for values in (model.graph.inputs, model.graph.outputs))
    return model.metadata_props.get(dialects.KEY, dialects.ONNX_RUNTIME.name), inputs, outputs


def _means_to_pools(graph: ir.Graph) -> None:
    """A mean over the whole image has an integer kernel only as GlobalAveragePool."""
    for node in [node for node in graph if node.op_type == "ReduceMean" and len(node.inputs) == 2]:
        source, readers = node.inputs[0], node.outputs[0].consumers()
        rank = source.shape.rank() if source is not None and source.shape is not None else 0
        is_global = rank > 2 and sorted(axis % rank for axis in values_of(node.inputs[1]) or ()) == [*range(2, rank)]
        if not (is_global and [reader.domain for reader in readers] == [DOMAIN]) or node.outputs[0].is_graph_output():
            continue
        keeps_axes = node.attributes.get_int("keepdims", 1)
        replace_node(node, insert(node, "GlobalAveragePool", [source], f"{node.name}/pooled"))
        if not keeps_axes:  # the quantizer goes ahead of the Flatten
            quantized = readers[0].outputs[0]
            flatten = ir.node("Flatten", [None], name=f"{node.name}/flat")
            flat = flatten.outputs[0]
            flat.name, flat.type, flat.shape = quantized.name, quantized.type, quantized.shape
            quantized.name = flatten.name
            readers[0].append(flatten)
            quantized.replace_all_uses_with(flat, replace_graph_outputs=True)
            flatten.replace_input_with(0, quantized)


def _pads_into_convs(graph: ir.Graph) -> None:
    """Zero lies on every grid, so a convolution can do the padding that stands ahead of its quantizer."""
    for conv in [node for node in graph if node.op_type == "Conv" and "pads" in node.attributes]:
        value, passed = conv.inputs[0], list[ir.Value]()
        while (
            value is not None and (node := value.producer()) and len(value.uses()) == 1 and not value.is_graph_output()
        ):
            if node.op_type == "Pad" and (pads := _zeros_around(node)) is not None and (source := node.inputs[0]):
                own = conv.attributes["pads"].as_ints()
                conv.attributes.add(ir.AttrInt64s("pads", [a + b for a, b in zip(own, pads, strict=True)]))
                replace_node(node, source)
                for each in passed:
                    each.shape = source.shape
            passed.append(value)
            value = node.inputs[0] if node.op_type == "Grid" else None


def _zeros_around(pad: ir.Node) -> list[int] | None:
    """How many it puts before each axis of an image and after each, if it does no more."""
    pads, fill = [int(amount) for amount in values_of(pad.inputs[1]) or ()], pad.inputs[2:]
    is_zero = len(fill) < 2 and all(value is None or values_of(value) == [0] for value in fill)
    if not (pads and is_zero and pad.attributes.get_string("mode", "constant") == "constant") or min(pads) < 0:
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return None if any(before[:2] + after[:2]) else before[2:] + after[2:]


def _hide_patterns(graph: ir.Graph) -> None:
    """Keep ONNX Runtime from rewrites that change the result. A `Max` of one input hides a pattern from it."""
    for node in list(graph):
        for slot in _misleading_inputs(node):
            node.replace_input_with(slot, insert(node, "Max", [node.inputs[slot]], f"{node.name}/as_trained{slot}"))


def _misleading_inputs(node: ir.Node) -> list[int]:
    if node.op_type == "QuantizeLinear":  # two grids of one type in a row are merged into a third
        if (codes := codes_of(node.inputs[0])) is None or (earlier := codes.producer()) is None:
            return []
        return [0] if earlier.inputs[1:] != node.inputs[1:] and codes.dtype == node.outputs[0].dtype else []
    if node.op_type == "Softmax":  # its integer kernel only approximates
        return [] if codes_of(node.inputs[0]) is None else [0]
    if node.op_type not in LAYERS or (data := codes_of(node.inputs[0])) is None:
        return []
    operands = list(node.inputs[1:])
    if node.op_type == "MatMul":  # it is merged with the Add of its bias
        operands += [value for add in node.outputs[0].consumers() if add.op_type == "Add" for value in add.inputs]
    # After a DequantizeLinear, it would round a float weight or bias on a grid of its own.
    slots = [0] if any(value is not None and value.is_initializer() for value in operands) else []
    # Without an integer kernel, it would choose MatMulNBits, which rounds the data once more, to 8 bits.
    has_kernel = data.dtype == Type.UINT8 and (not slots or _is_blocked(node.inputs[1]))
    weight = codes_of(node.inputs[1])
    if node.op_type in PRODUCTS and weight is not None and not is_activation(weight) and not has_kernel:
        slots.append(1)
    return slots


def _is_blocked(weight: ir.Value | None) -> bool:
    node = None if weight is None else weight.producer()
    return node is not None and "block_size" in node.attributes
