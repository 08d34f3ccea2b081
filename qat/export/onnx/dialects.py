"""How the runtimes that read ONNX differ in what they want of a file. A target's `runtime` chooses one."""

from __future__ import annotations

from typing import NamedTuple

from qat.config import QuantConfig
from qat.export.onnx.nodes import Type


class Dialect(NamedTuple):
    name: str  # as a target's `runtime` has it
    activations: tuple[Type, ...] = ()  # the types that it prefers for their codes
    # It fuses a layer with the Q and DQ around it, and then runs other kernels than the graph says.
    rewrites: bool = False
    # Each op must have a DQ on all of its inputs and a Q of the same type on its output, or it runs in float.
    is_all_integer: bool = False
    carries_grids: bool = True  # whether a view needs a Q and DQ of its own
    widens_nibbles: bool = True  # its integer kernels take a 4-bit weight at a byte each
    dynamic_batch: bool = True


ONNX_RUNTIME = Dialect("onnxruntime", rewrites=True)
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        ONNX_RUNTIME,
        Dialect("openvino", carries_grids=False),
        Dialect("qnn", (Type.UINT8, Type.UINT16), is_all_integer=True, widens_nibbles=False, dynamic_batch=False),
        Dialect("tensorrt", (Type.INT8,)),
    )
}
KEY = "qat.runtime"  # under which a file's metadata names its dialect


def dialect_of(config: QuantConfig) -> Dialect:
    return DIALECTS.get(config.target.runtime or "", ONNX_RUNTIME)
