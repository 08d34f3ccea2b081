"""Floating-point grids in standard ONNX operators.

An MX scale is computed in float32, and stored as its exponent's byte: no runtime takes FLOAT8E8M0 scales yet.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qat.backends import minifloats
from qat.config import Spec
from qat.config.schema import FLOATS
from qat.export.onnx.graph import initializer, replace_node
from qat.export.onnx.nodes import Type, insert
from qat.export.stored import Stored

TYPES = {"e4m3": Type.FLOAT8E4M3FN, "e5m2": Type.FLOAT8E5M2, "e2m1": Type.FLOAT4E2M1}


class _Writer:
    """Puts nodes ahead of a marker."""

    def __init__(self, graph: ir.Graph, marker: ir.Node) -> None:
        self.graph, self.marker, self.numbers = graph, marker, itertools.count()

    def _name(self, stem: str) -> str:
        return f"{self.marker.name}/{stem.lower()}{next(self.numbers)}"

    def constant(self, value: Any, dtype: Type = Type.FLOAT) -> ir.Value:
        return initializer(self.graph, self._name("constant"), torch.as_tensor(value), dtype)

    def op(self, op_type: str, *operands: ir.Value | float | list[int], **attributes: Any) -> ir.Value:
        inputs = [
            x if isinstance(x, ir.Value) else self.constant(x, Type.INT64 if isinstance(x, list) else Type.FLOAT)
            for x in operands
        ]
        return insert(self.marker, op_type, inputs, self._name(op_type), **attributes)

    def rounded(self, x: ir.Value, scale: ir.Value | float, format: str, axis: int | None = None) -> ir.Value:
        elements = self.op("QuantizeLinear", x, scale, axis=axis, output_dtype=int(TYPES[format]))
        return self.op("DequantizeLinear", elements, scale, axis=axis)


def write_activation(graph: ir.Graph, marker: ir.Node, spec: Spec, stored: float | None) -> None:
    """`stored` is the tensor's scale, where the spec has one."""
    new, x = _Writer(graph, marker), marker.inputs[0]
    assert x is not None
    if not spec.dynamic:
        assert stored is not None
        replace_node(marker, new.rounded(x, stored, spec.format))
        return
    if spec.granularity == "token":
        blocks = new.op("Flatten", x, axis=-1)
    else:
        blocks = new.op("Reshape", x, [-1, spec.group_size] if spec.group_size else [1, -1])
    peak = new.op("ReduceMax", new.op("Abs", blocks), [1], keepdims=0)
    values = new.rounded(blocks, _scale(new, peak, spec, stored), spec.format, axis=0)
    replace_node(marker, new.op("Reshape", values, new.op("Shape", x)))


def _scale(new: _Writer, peak: ir.Value, spec: Spec, unit: float | None) -> ir.Value:
    """The rules of `qat.backends.minifloats`."""
    largest = FLOATS[spec.format].largest
    if unit is not None:
        scale = new.rounded(new.op("Div", peak, largest), unit, "e4m3")
        return new.op("Where", new.op("Equal", scale, 0.0), unit, scale)
    if spec.scale_dtype != "e8m0":
        return new.op("Max", new.op("Div", peak, largest), minifloats.LEAST_SCALE)
    # The least power of two above this. A logarithm is not exact, so it only narrows the choice to two.
    bound = new.op("Max", new.op("Div", peak, 1.75 * 2 ** (largest.bit_length() - 1)), minifloats.LEAST_SCALE)
    power = new.op("Pow", 2.0, new.op("Round", new.op("Div", new.op("Log", bound), math.log(2))))
    return new.op("Where", new.op("Greater", power, bound), power, new.op("Add", power, power))


def write_weight(graph: ir.Graph, stored: Stored, markers: list[ir.Node]) -> None:
    assert stored.codes is not None
    new = _Writer(graph, markers[0])

    def constant(name: str, tensor: Tensor, dtype: Type = Type.FLOAT) -> ir.Value:
        return initializer(graph, stored.name + name, tensor, dtype)

    if stored.scale_dtype == "e4m3":
        unit = minifloats.tensor_scale(stored.scale.max())
        multiples = constant("/scale", stored.scale / unit, TYPES["e4m3"])
        scale = new.op("DequantizeLinear", multiples, constant("/tensor_scale", unit))
    elif stored.scale_dtype == "e8m0":
        biased = new.op("Cast", constant("/scale", stored.scale.view(torch.int32) >> 23, Type.UINT8), to=Type.FLOAT)
        scale = new.op("Pow", 2.0, new.op("Sub", biased, 127.0))
    else:
        scale = constant("/scale", stored.scale)
    elements = constant("", stored.codes, TYPES[stored.format])
    values = new.op("DequantizeLinear", elements, scale, axis=stored.axis, block_size=stored.group)
    for marker in markers:
        replace_node(marker, values)
