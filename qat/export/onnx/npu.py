"""Gives each op between quantizers the operands that an all-integer NPU needs to take it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qat.export.onnx.activations import Activations
from qat.export.onnx.graph import initializer, replace_node
from qat.export.onnx.nodes import LAYERS, LIMITS, Type, codes_of, insert

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Concat", "Max", "Min")
_NORMS = ("LayerNormalization", "InstanceNormalization", "RMSNormalization")
_CLIPS = ("Relu", "Clip")


def repeat_over_batch(graph: ir.Graph) -> None:
    """The HTP's compiler gets a position table wrong that is added to a whole batch ahead of a norm."""
    for node in [node for node in graph if node.op_type == "Add"]:
        shape = node.outputs[0].shape
        if shape is None or not shape.is_static() or shape.rank() != 3 or shape[0] == 1:
            continue
        for slot, value in enumerate(node.inputs):
            if value is None or value.shape is None or list(value.shape) not in ([1, *shape[1:]], list(shape[1:])):
                continue
            reader, place, passed = node, slot, list[ir.Value]()
            while (source := value.producer()) is not None and source.op_type in ("Grid", "Gather"):
                if len(value.uses()) > 1:
                    break
                reader, place, passed = source, len(source.inputs) - 1, [*passed, value]
                value = source.inputs[place]
                assert value is not None
            if (table := ir.convenience.get_const_tensor(value)) is not None:
                tiled = torch.tensor(table.numpy()).expand(shape.numpy()[: 2 if reader.op_type == "Gather" else 3])
                reader.replace_input_with(place, initializer(graph, f"{node.name}/table", tiled, table.dtype))
                for each in passed:
                    each.shape = shape.copy()


def match_operands(graph: ir.Graph, activations: Activations) -> None:
    """The activations must have their nodes already, and the weights not yet."""
    for node in [node for node in graph if node.op_type == "MatMul"]:
        _as_gemm(node, activations)
    for node in list(graph):
        quantize = _quantizer_after(node)
        slots = [slot for slot, value in enumerate(node.inputs) if value in activations.grids]
        if quantize is None or not slots or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            continue
        types = {_type_of(node.inputs[slot]) for slot in slots} | {quantize.outputs[0].dtype}
        has_gain = node.op_type in _NORMS  # which 8 bits would round more coarsely than the simulation's output
        dtype = Type.UINT16 if Type.UINT16 in types or has_gain else Type.UINT8
        for slot in slots:
            if (value := node.inputs[slot]) is not None and _type_of(value) != dtype:
                node.replace_input_with(slot, activations.pair(node, value, activations.grids[value], None, dtype))
        if quantize.outputs[0].dtype != dtype and (result := quantize.inputs[0]) is not None:
            grid = activations.grids[quantize.outputs[0].consumers()[0].outputs[0]]
            quantize.replace_input_with(0, activations.pair(quantize, result, grid, None, dtype))
        if node.op_type in (*_ELEMENTWISE, *_NORMS):
            _quantize_constants(node, dtype)


def _as_gemm(product: ir.Node, activations: Activations) -> None:
    """A linear layer on more than two axes is a MatMul and an Add, with a float between them. Make it one op."""
    (x, weight), readers, graph = product.inputs, product.outputs[0].consumers(), product.graph
    add = readers[0] if len(readers) == 1 and readers[0].op_type == "Add" else None
    quantize = None if add is None else _quantizer_after(add)
    if add is None or quantize is None or x not in activations.grids:
        return
    assert graph is not None and x is not None and weight is not None
    bias, shape = add.inputs[1], add.outputs[0].shape
    source = None if bias is None else bias.producer()
    if source is None or source.op_type != "Stored" or weight.shape is None or shape is None or not shape.is_static():
        return

    def reshaped(value: ir.Value, sizes: list[Any], name: str) -> ir.Value:
        target = initializer(graph, f"{name}/shape", torch.tensor(sizes), Type.INT64)
        return insert(add, "Reshape", [value, target], name)

    grid = activations.grids[quantize.outputs[0].consumers()[0].outputs[0]]
    rows = activations.pair(add, reshaped(x, [-1, weight.shape[0]], f"{product.name}/rows"), activations.grids[x], None)
    result = activations.pair(add, insert(add, "Gemm", [rows, weight, bias], f"{product.name}/gemm"), grid, None)
    result = reshaped(result, list(shape), f"{product.name}/result")
    replace_node(
        add, result if add.outputs[0].consumers()[0] is quantize else activations.pair(add, result, grid, None)
    )
    graph.remove(product, safe=True)


def respell_masks(graph: ir.Graph) -> None:
    """The NPU neither gathers booleans nor reduces 64-bit integers, which is how attention masks are exported."""
    for node in list(graph):
        source = node.inputs[0] if node.inputs else None
        if source is None or source.dtype != Type.BOOL:
            continue
        if node.op_type == "GatherND":
            _gather_flat(node, source)
        elif node.op_type == "Cast" and all(_is_any(reader) for reader in node.outputs[0].consumers()):
            node.attributes.add(ir.AttrInt64("to", Type.FLOAT))
            for changed in (node, *node.outputs[0].consumers()):
                changed.outputs[0].dtype = Type.FLOAT


def _is_any(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers()
    return node.op_type == "ReduceMax" and bool(readers) and all(reader.op_type == "Cast" for reader in readers)


def _gather_flat(node: ir.Node, source: ir.Value) -> None:
    graph, places = node.graph, None if node.inputs[1] is None else ir.convenience.get_const_tensor(node.inputs[1])
    if graph is None or places is None or source.shape is None or not source.shape.is_static():
        return
    if places.shape[-1] != source.shape.rank() or node.attributes.get_int("batch_dims") not in (None, 0):
        return
    flat = np.ravel_multi_index(tuple(np.moveaxis(places.numpy(), -1, 0)), source.shape.numpy(), mode="wrap")

    def step(op_type: str, value: ir.Value, *constants: Any, **attributes: Any) -> ir.Value:
        name = f"{value.name}/{node.name}/{op_type}"
        operands = [initializer(graph, f"{name}/operand", torch.tensor(each), Type.INT64) for each in constants]
        return insert(node, op_type, [value, *operands], name, **attributes)

    values = step("Cast", source, to=Type.FLOAT)
    if flat.flatten().tolist() != list(range(np.prod(source.shape.numpy()))):
        values = step("Gather", step("Reshape", values, [-1]), flat.flatten())
    replace_node(node, step("Cast", step("Reshape", values, flat.shape), to=Type.BOOL))


def _quantizer_after(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    if len(readers) != 1:
        return None
    is_fused = readers[0].op_type in _CLIPS and node.op_type in (*LAYERS, "Add")
    return readers[0] if readers[0].op_type == "QuantizeLinear" else _quantizer_after(readers[0]) if is_fused else None


def _type_of(value: ir.Value | None) -> Type | None:
    codes = codes_of(value)
    return None if codes is None else codes.dtype


def _quantize_constants(node: ir.Node, dtype: Type) -> None:
    graph = node.graph
    assert graph is not None
    for slot, value in enumerate(node.inputs):
        constant = None if value is None else ir.convenience.get_const_tensor(value)
        if constant is None or constant.dtype != Type.FLOAT:
            continue
        x, name = torch.from_numpy(constant.numpy().copy()).double(), f"{node.name}/operand{slot}"
        if not x.isfinite().all():
            continue
        if node.op_type in _NORMS and slot == 2:  # a bias, as of a layer
            own, scale = Type.INT32, _scale_of(node.inputs[0]) * _scale_of(node.inputs[1])
            scale, zero_point = max(scale, float(x.abs().max()) / 2**30), 0
        elif node.op_type in _NORMS:  # it takes a gain of 16 bits only on a symmetric grid
            own, scale, zero_point = dtype, float(x.abs().max()) / (2**15 - 1) or 1.0, 2**15
        else:
            low, high = min(float(x.min()), 0.0), max(float(x.max()), 0.0)
            own, scale = dtype, (high - low) / LIMITS[dtype][1] or 1.0
            zero_point = round(-low / scale)
        parts = [
            initializer(graph, name, ((x / scale).round() + zero_point).clamp(*LIMITS[own]), own),
            initializer(graph, f"{name}/scale", torch.tensor(scale)),
            initializer(graph, f"{name}/zero_point", torch.tensor(zero_point), own),
        ]
        node.replace_input_with(slot, insert(node, "DequantizeLinear", parts, f"{name}/values"))


def _scale_of(value: ir.Value | None) -> float:
    node = None if value is None else value.producer()
    scale = node.inputs[1] if node is not None and node.op_type == "DequantizeLinear" else None
    return 1.0 if scale is None or scale.const_value is None else float(scale.const_value.numpy())
