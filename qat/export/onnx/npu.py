"""Gives each op between quantizers the operands that an all-integer NPU needs to take it."""

from __future__ import annotations

import onnx_ir as ir
import torch

from qat.export.onnx.activations import Activations
from qat.export.onnx.graph import initializer
from qat.export.onnx.nodes import LAYERS, LIMITS, Type, codes_of, insert

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Concat", "Max", "Min")
_NORMS = ("LayerNormalization", "InstanceNormalization", "RMSNormalization")
_CLIPS = ("Relu", "Clip")


def match_operands(graph: ir.Graph, activations: Activations) -> None:
    """The activations must have their nodes already, and the weights not yet."""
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
