"""Writes each weight and bias of an `.onnx` file in the form that its reader runs fastest.

ONNX Runtime runs a DequantizeLinear that no kernel absorbs in every call, which takes longer than the layer. Plain
arithmetic on constants it does once, when it loads the file. So only a kernel's operands stand behind that node.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import onnx_ir as ir
import torch

from qat.export.onnx.dialects import Dialect
from qat.export.onnx.graph import OPSET, initializer, replace_node
from qat.export.onnx.nodes import LAYERS, PRODUCTS, VIEWS, Type, codes_of, container, insert
from qat.export.stored import Stored

_SAFE_LIMIT = 64  # larger int8 weights saturate on x86 without VNNI, and so are stored as uint8
_BLOCKS = (16, 32, 64, 128, 256)  # that MatMulNBits takes
_NIBBLES = (Type.INT4, Type.UINT4)


def write_stored(
    graph: ir.Graph, stored: Stored, nodes: list[ir.Node], weight_limit: int | None, dialect: Dialect
) -> None:
    """Replace the markers of one tensor. The activations must have their nodes already."""
    if stored.codes is None:
        value = initializer(graph, stored.name, stored.value)
        for node in nodes:
            replace_node(node, value)
        return
    stored, values = stored.unshifted(), [node.outputs[0] for node in nodes]
    users = [user for value in values for user in value.consumers()]
    if stored.value.ndim == 2 and all(map(_swaps_axes, users)):
        # MatMul wants [in, out], and becomes an integer kernel only with the DequantizeLinear right before it.
        stored, values = stored.transposed(), [user.outputs[0] for user in users]
    limit = weight_limit or _SAFE_LIMIT
    is_small = limit == 127 or max(-stored.qmin, stored.qmax) <= limit
    cannot_saturate = all(map(_is_depthwise, users)) and not stored.zero_point.any()
    is_table = all(user.op_type == "Gather" for user in users)
    tensor = _Codes(graph, stored, is_small or cannot_saturate or not dialect.rewrites, dialect, is_table)
    for value in values:
        for user, slot in list(value.uses()):
            tensor.serve(user, slot)
        if value.is_graph_output():
            replace_node(_node_of(value), tensor.folded(_node_of(value)))


class _Codes:
    def __init__(self, graph: ir.Graph, stored: Stored, signed: bool, dialect: Dialect, is_table: bool) -> None:
        assert stored.codes is not None
        self.graph, self.stored, self.dialect = graph, stored, dialect
        self.has_blocks = graph.opset_imports[""] >= OPSET
        types = [*(_NIBBLES if self.has_blocks else ()), *[Type.INT8] * signed]
        self.is_activation = dialect.is_all_integer and is_table and stored.axis is None
        self.dtype, self.lift = container(
            stored.qmin, stored.qmax, *dialect.activations if self.is_activation else types
        )
        self.codes = initializer(graph, stored.name, stored.codes + self.lift, self.dtype)
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self._names: Counter[str] = Counter()

    def serve(self, user: ir.Node, slot: int) -> None:
        if self.is_activation:
            user.replace_input_with(slot, self._dequantized(user, self.codes, None))
        elif user.op_type == "Gather" and slot == 0 and self._has_rows(user):
            replace_node(user, self._gathered(user))
        elif self.stored.value.ndim == 2 and _swaps_axes(user) and self.stored.group is None and self._is_fused(user):
            # A table that is also the output layer. The runtime transposes its codes as it loads them.
            codes = self._node(user, "Transpose", [self._bytes(user)], perm=[1, 0])
            axis = None if self.stored.axis is None else 1 - self.stored.axis
            replace_node(user, self._dequantized(user, codes, axis))
        elif self.stored.is_int32 or self._is_fused(user):
            data = _data_of(user)
            in_bytes = self.stored.group is None and data is not None and data.dtype == Type.UINT8
            in_bytes = in_bytes and self.dialect.widens_nibbles
            codes = self._bytes(user) if in_bytes else self.codes
            user.replace_input_with(slot, self._dequantized(user, codes, self.stored.axis))
        else:
            user.replace_input_with(slot, self.folded(user))

    def _is_fused(self, user: ir.Node) -> bool:
        """Whether some runtime has a kernel that reads the codes."""
        layer, group = _layer_of(user), self.stored.group
        takes_blocks = layer.op_type in PRODUCTS and self.dtype in _NIBBLES and group in _BLOCKS
        return takes_blocks or (_data_of(user) is not None and (group is None or self.has_blocks))

    def _has_rows(self, gather: ir.Node) -> bool:
        indices = gather.inputs[1]
        is_lookup = gather.attributes.get_int("axis", 0) == 0 and indices is not None and indices.shape is not None
        return is_lookup and self.stored.value.ndim == 2 and self.stored.axis in (None, 1 if self.stored.group else 0)

    def _node(self, before: ir.Node, op_type: str, inputs: list[Any], **attributes: Any) -> ir.Value:
        stem = "values" if op_type == "DequantizeLinear" else op_type.lower()
        name = f"{self.codes.name}/{stem}{self._names[stem] or ''}"
        self._names[stem] += 1
        return insert(before, op_type, inputs, name, **attributes)

    def _constant(self, name: str, tensor: torch.Tensor, dtype: Type = Type.FLOAT) -> ir.Value:
        key = name, dtype, tuple(tensor.tolist()) if name == "shape" else tensor.shape
        if key not in self._constants:
            self._constants[key] = initializer(self.graph, f"{self.stored.name}/{name}", tensor, dtype)
        return self._constants[key]

    def _reshaped(self, before: ir.Node, value: ir.Value, shape: list[int]) -> ir.Value:
        return self._node(before, "Reshape", [value, self._constant("shape", torch.tensor(shape), Type.INT64)])

    def _bytes(self, before: ir.Node) -> ir.Value:
        """The codes at a byte each, as the integer kernels take them. The file holds 4-bit ones at two to a byte."""
        if self.dtype not in _NIBBLES:
            return self.codes
        widened = self._node(before, "Cast", [self.codes], to=Type.INT8)
        widened.dtype = Type.INT8
        return widened

    def _dequantized(self, before: ir.Node, codes: ir.Value, axis: int | None) -> ir.Value:
        codes.dtype = codes.dtype or (Type.INT8 if self.dtype in _NIBBLES else self.dtype)
        inputs = [codes, self._constant("scale", self.stored.scale)]
        if not self.stored.is_int32:
            assert codes.dtype is not None
            inputs.append(self._constant("zero_point", self.stored.zero_point + self.lift, codes.dtype))
        return self._node(before, "DequantizeLinear", inputs, axis=axis, block_size=self.stored.group)

    def _grid(self) -> tuple[list[int], list[ir.Value]]:
        """The shape in which the codes broadcast against their scale; and that, with their zero point if any."""
        stored, shape = self.stored, list(self.stored.value.shape)
        scale, zero_point = stored.scale, stored.zero_point + self.lift
        if stored.axis is not None and stored.group is not None:
            shape[stored.axis : stored.axis + 1] = [-1, stored.group]
            scale, zero_point = (tensor.unsqueeze(stored.axis + 1) for tensor in (scale, zero_point))
        elif stored.axis is not None:
            spread = [-1 if axis == stored.axis else 1 for axis in range(len(shape))]
            scale, zero_point = scale.view(spread), zero_point.view(spread)
        zero_points = [self._constant("zero_point", zero_point)] if zero_point.any() else []
        return shape, [self._constant("scale", scale), *zero_points]

    def _scaled(self, before: ir.Node, codes: ir.Value, grid: list[ir.Value]) -> ir.Value:
        steps = self._node(before, "Cast", [codes], to=Type.FLOAT)
        steps = self._node(before, "Sub", [steps, grid[1]]) if len(grid) > 1 else steps
        return self._node(before, "Mul", [steps, grid[0]])

    def folded(self, before: ir.Node) -> ir.Value:
        shape, grid = self._grid()
        if self.stored.group is None:
            return self._scaled(before, self.codes, grid)
        values = self._scaled(before, self._reshaped(before, self._bytes(before), shape), grid)
        return self._reshaped(before, values, list(self.stored.value.shape))

    def _gathered(self, gather: ir.Node) -> ir.Value:
        """Only the rows that are looked up are dequantized."""
        (shape, grid), indices, codes = self._grid(), gather.inputs[1], self._bytes(gather)
        assert indices is not None and indices.shape is not None
        codes = codes if self.stored.group is None else self._reshaped(gather, codes, shape)
        if self.stored.axis is not None:
            grid = [self._node(gather, "Gather", [part, indices]) for part in grid]
        values = self._scaled(gather, self._node(gather, "Gather", [codes, indices]), grid)
        if self.stored.group is None:
            return values
        return self._reshaped(gather, values, [*[0] * indices.shape.rank(), self.stored.value.shape[1]])


def _node_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _layer_of(user: ir.Node) -> ir.Node:
    """The node that reads a weight, behind any views of it."""
    readers = user.outputs[0].consumers()
    return _layer_of(readers[0]) if user.op_type in VIEWS and len(readers) == 1 else user


def _data_of(user: ir.Node) -> ir.Value | None:
    """The codes of the activation that a layer applies this weight to, if that is quantized."""
    layer = _layer_of(user)
    found = (codes_of(value) for value in layer.inputs[:2]) if layer.op_type in LAYERS else ()
    return next((codes for codes in found if codes is not None and is_activation(codes)), None)


def is_activation(codes: ir.Value) -> bool:
    node = codes.producer()
    return node is not None and node.op_type == "QuantizeLinear"


def _swaps_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _is_depthwise(node: ir.Node) -> bool:
    groups = node.attributes.get_int("group", 1) if node.op_type == "Conv" else 1
    weight = node.inputs[1] if groups > 1 else None
    return weight is not None and weight.shape is not None and tuple(weight.shape[:2]) == (groups, 1)
