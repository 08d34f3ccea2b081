"""`.onnx`: QuantizeLinear and DequantizeLinear nodes, laid out to be right and fast under ONNX Runtime's defaults."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from qat.config import QuantConfig
from qat.export.file_format import GraphFormat, Request, Written
from qat.export.onnx import runtime
from qat.export.onnx.graph import DOMAIN, initializer, marked_model, replace_node, save, tidy
from qat.export.onnx.nodes import LAYERS, LIMITS, PRODUCTS, VIEWS, Type, codes_of, container, insert
from qat.export.onnx.weights import is_activation, write_stored
from qat.export.runner import Runner
from qat.simulation.deployed import ActivationGrid

_KEEP_GRID = VIEWS | {"Slice", "Split", "Pad", "Gather", "DepthToSpace"}


class Onnx(GraphFormat):
    runtime = "ONNX Runtime"
    dynamic_batch = True

    def write(self, request: Request) -> Written:
        marked = marked_model(request, fusing=True)
        graph = marked.model.graph
        _means_to_pools(graph)
        activations = _Activations(graph)
        for node, grid, label in marked.activations():
            assert node.inputs[0] is not None
            value = activations.pair(node, node.inputs[0], grid, label)
            replace_node(node, value)
            if grid.qmax - grid.qmin <= 255:
                activations.carry_over_views(value, grid)
        for stored, nodes in marked.stored().items():
            write_stored(graph, stored, nodes, request.simulation.config.target.weight_limit)
        _hide_patterns(graph)
        tidy(marked.model)
        return Written(companions=save(marked.model, request.path))

    def load(self, path: Path) -> Runner:
        return runtime.load(path)

    def is_timed(self, config: QuantConfig) -> bool:
        return True

    def layer_values(self, path: Path, inputs: list[Tensor]) -> dict[str, Tensor]:
        return runtime.layer_values(path, inputs)

    def float_layers(self, path: Path, written: Written) -> tuple[str, ...]:
        return runtime.float_layers(path)


class _Activations:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.parameters: dict[ActivationGrid, list[ir.Value]] = {}

    def pair(self, before: ir.Node, x: ir.Value, grid: ActivationGrid, label: str | None) -> ir.Value:
        dtype, lift = container(grid.qmin, grid.qmax)
        name = label or f"{x.name}/same_grid"
        if grid not in self.parameters:
            self.parameters[grid] = [
                initializer(self.graph, f"{name}/scale", torch.tensor(grid.scale)),
                initializer(self.graph, f"{name}/zero_point", torch.tensor(grid.zero_point + lift), dtype),
            ]
        if label is not None and (grid.qmin + lift, grid.qmax + lift) != LIMITS[dtype]:
            # QuantizeLinear saturates only at the ends of its type.
            ends = (torch.tensor([grid.qmin, grid.qmax]) - grid.zero_point) * torch.tensor(grid.scale)
            bounds = [initializer(self.graph, f"{name}/{end}", ends[i]) for i, end in enumerate(("min", "max"))]
            x = insert(before, "Clip", [x, *bounds], f"{name}/clipped")
        codes = insert(before, "QuantizeLinear", [x, *self.parameters[grid]], name + (runtime.CODES if label else "/q"))
        codes.dtype = dtype
        return insert(before, "DequantizeLinear", [codes, *self.parameters[grid]], f"{name}/values")

    def carry_over_views(self, value: ir.Value, grid: ActivationGrid) -> None:
        """Repeat the pair after each view, so that the next layer finds a DequantizeLinear to fuse with."""
        for node in [node for node, slot in value.uses() if slot == 0 and _keeps_grid(node)]:
            for view in node.outputs:
                if users := list(view.uses()):
                    first = next(later for later in self.graph if any(later is user for user, _ in users))
                    again = self.pair(first, view, grid, None)
                    for user, slot in users:
                        user.replace_input_with(slot, again)
                    self.carry_over_views(again, grid)


def _keeps_grid(node: ir.Node) -> bool:
    fill = node.inputs[2] if node.op_type == "Pad" and len(node.inputs) > 2 else None
    return node.op_type in _KEEP_GRID and (fill is None or _values_of(fill) == [0])


def _values_of(value: ir.Value | None) -> list[float] | None:
    constant = None if value is None else ir.convenience.get_const_tensor(value)
    return None if constant is None else constant.numpy().flatten().tolist()


def _means_to_pools(graph: ir.Graph) -> None:
    """A mean over the whole image has an integer kernel only as GlobalAveragePool."""
    for node in [node for node in graph if node.op_type == "ReduceMean" and len(node.inputs) == 2]:
        source, readers = node.inputs[0], node.outputs[0].consumers()
        rank = source.shape.rank() if source is not None and source.shape is not None else 0
        is_global = rank > 2 and sorted(axis % rank for axis in _values_of(node.inputs[1]) or ()) == [*range(2, rank)]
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
