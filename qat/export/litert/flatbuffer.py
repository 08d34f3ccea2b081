"""Reads a `.tflite` file's graph, and makes the changes that the converter has no option for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

Model = Any  # the schema's ModelT
Type = schema.TensorType

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")
# The layers with a kernel for 4-bit weights, and the version of each that has it.
_NIBBLE_VERSIONS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}


class Op(NamedTuple):
    name: str
    operator: Any
    inputs: list[Any]  # tensors
    outputs: list[Any]


def parse(data: bytes) -> Model:
    return flatbuffer_utils.read_model_from_bytearray(bytearray(data))


def save(model: Model, path: Path) -> None:
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def ops_of(model: Model) -> Iterator[Op]:
    graph = model.subgraphs[0]
    for operator in list(graph.operators or ()):
        inputs, outputs = ([graph.tensors[i] for i in side if i >= 0] for side in (operator.inputs, operator.outputs))
        yield Op(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex), operator, inputs, outputs)


def _ends(model: Model) -> tuple[list[Any], list[Any]]:
    (signature,) = model.signatureDefs
    return signature.inputs, signature.outputs


def name_ends(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Give the inputs and outputs the model's names and order. The converter has numbered them."""
    graph = model.subgraphs[0]
    for number, tensor in enumerate(graph.tensors):
        tensor.name = str(number).encode()  # in place of the classes of all modules around it
    for ends, names in zip(_ends(model), (inputs, outputs), strict=True):
        ends.sort(key=lambda end: int(end.name.rpartition(b"_")[2]))
        for end, name in zip(ends, names, strict=True):
            end.name = graph.tensors[end.tensorIndex].name = name.encode()
    graph.inputs, graph.outputs = ([end.tensorIndex for end in ends] for ends in _ends(model))


def take_and_give_floats(model: Model, names: set[str]) -> None:
    """The converter makes integers of the inputs and outputs that lie on a grid. Undo that for these."""
    graph = model.subgraphs[0]
    for ends, is_input in zip(_ends(model), (True, False), strict=True):
        for end in ends:
            codes = graph.tensors[end.tensorIndex]
            if end.name.decode() not in names or codes.type == Type.FLOAT32:
                continue
            values, operator, code = schema.TensorT(), schema.OperatorT(), schema.OperatorCodeT()
            values.name, values.shape, values.type, codes.name = (
                end.name,
                codes.shape,
                Type.FLOAT32,
                end.name + b"/codes",
            )
            code.builtinCode = schema.BuiltinOperator.QUANTIZE if is_input else schema.BuiltinOperator.DEQUANTIZE
            code.deprecatedBuiltinCode, code.version = code.builtinCode, 2
            pair = [len(graph.tensors)], [end.tensorIndex]
            operator.inputs, operator.outputs = pair if is_input else pair[::-1]
            operator.opcodeIndex, end.tensorIndex = len(model.operatorCodes), len(graph.tensors)
            model.operatorCodes.append(code)
            graph.tensors.append(values)
            graph.operators.insert(0 if is_input else len(graph.operators), operator)
    graph.inputs, graph.outputs = ([end.tensorIndex for end in ends] for ends in _ends(model))


def pack_nibbles(model: Model) -> None:
    """Store two to a byte the weights that fit 4 bits, where all their readers have a kernel for that."""
    readers: dict[int, list[tuple[Op, int]]] = {}
    for op in ops_of(model):
        for slot, tensor in enumerate(op.inputs):
            readers.setdefault(tensor.buffer, []).append((op, slot))
    for index, found in readers.items():
        data = model.buffers[index].data
        if data is None or not all(_takes_nibbles(op, slot) for op, slot in found):
            continue
        codes = np.frombuffer(data, np.int8)
        if codes.min() < -7 or codes.max() > 7:
            continue
        nibbles = np.pad(codes, (0, codes.size % 2)).view(np.uint8) & 15
        model.buffers[index].data = nibbles[::2] | nibbles[1::2] << 4
        for op, _ in found:
            op.inputs[1].type = Type.INT4
            code = model.operatorCodes[op.operator.opcodeIndex]
            code.version = max(code.version, _NIBBLE_VERSIONS[op.name])


def _takes_nibbles(op: Op, slot: int) -> bool:
    return op.name in _NIBBLE_VERSIONS and slot == 1 and op.inputs[0].type == op.inputs[1].type == Type.INT8


def is_integer(op: Op) -> bool:
    return all(tensor.type != Type.FLOAT32 for tensor in (*op.inputs, *op.outputs))


def float_ops(model: Model) -> list[str]:
    return sorted({op.name for op in ops_of(model) if not is_integer(op) and "QUANTIZE" not in op.name})


def float_layers(model: Model) -> tuple[str, ...]:
    found = [op for op in ops_of(model) if op.name in _LAYERS and not is_integer(op)]
    return tuple(f"{op.name} with weights of the shape {tuple(op.inputs[1].shape)}" for op in found)
