"""What the writers of activations and of weights share: integer types, new nodes, and looking through views."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from qat.export.stored import INT32

Type = ir.DataType

CODES = "/codes"  # ends the name of a quantizer's integer result
# They select or rearrange the values of their first input.
VIEWS = frozenset({"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"})
PRODUCTS = ("Gemm", "MatMul")
LAYERS = ("Conv", "ConvTranspose", *PRODUCTS)
LIMITS = {
    Type.INT4: (-8, 7),
    Type.UINT4: (0, 15),
    Type.INT8: (-128, 127),
    Type.UINT8: (0, 255),
    Type.INT16: (-32768, 32767),
    Type.UINT16: (0, 65535),
    Type.INT32: INT32,
}


def container(qmin: int, qmax: int, *preferred: Type) -> tuple[Type, int]:
    """The type that holds a grid, and what to add to its codes and zero point.

    ONNX Runtime's fast kernels on x86 take uint8 activations, so that is the type of 8 bits unless one is preferred.
    """
    for dtype in (*preferred, Type.UINT8, Type.INT16, Type.UINT16, Type.INT32):
        low, high = LIMITS[dtype]
        is_lifted = dtype is Type.UINT8 or (dtype is Type.UINT16 and dtype in preferred)
        lift = (high + 1) // 2 if is_lifted and qmin < 0 else 0
        if low <= qmin + lift and qmax + lift <= high:
            return dtype, lift
    raise AssertionError((qmin, qmax))


def insert(before: ir.Node, op_type: str, inputs: list[Any], name: str, **attributes: Any) -> ir.Value:
    node = ir.node(op_type, inputs, {key: value for key, value in attributes.items() if value is not None}, name=name)
    node.outputs[0].name = name
    before.prepend(node)
    return node.outputs[0]


def values_of(value: ir.Value | None) -> list[float] | None:
    constant = None if value is None else ir.convenience.get_const_tensor(value)
    return None if constant is None else constant.numpy().flatten().tolist()


def codes_of(value: ir.Value | None) -> ir.Value | None:
    """The codes behind a value, if it comes from a DequantizeLinear, at most through views."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type in VIEWS:
        return codes_of(node.inputs[0])
    return node.inputs[0] if node is not None and node.op_type == "DequantizeLinear" else None
