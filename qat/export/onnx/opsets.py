"""Takes a graph of opset 18, the oldest that PyTorch writes, down to an older one."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from qat.export.failures import BadFile
from qat.export.onnx.nodes import values_of

# Attributes that later opsets added, at the values that give the earlier behaviour.
_DEFAULTS = {
    "allowzero": (0, 1),  # only an empty tensor tells them apart
    "noop_with_empty_axes": (0,),
    "antialias": (0,),
    "keep_aspect_ratio_policy": ("stretch",),
    "training_mode": (0,),
    "layout": (0,),
    "reduction": ("none",),
}


def lower_opset(model: ir.Model, opset: int) -> None:
    """ONNX's own converter has no way down for Pad, Resize, Split or Shape, which most models hold."""
    for node in [node for node in model.graph if node.domain == ""]:
        if not onnx.defs.has(node.op_type, opset):
            raise BadFile(f"Opset {opset} has no {node.op_type}. Choose a later one.")
        schema = onnx.defs.get_schema(node.op_type, opset)
        if "axes" in schema.attributes and len(node.inputs) == 2 and (axes := values_of(node.inputs[1])) is not None:
            node.attributes.add(ir.AttrInt64s("axes", [int(axis) for axis in axes]))
            node.resize_inputs(1)
        if node.op_type == "Shape" and "start" not in schema.attributes:
            _slice_shape(node)
        if node.op_type == "Split":
            node.attributes.pop("num_outputs", None)  # the earlier op counts them
        for name in node.attributes.keys() - schema.attributes.keys():
            if node.attributes.pop(name).value not in _DEFAULTS.get(name, ()):
                raise BadFile(f"In opset {opset}, {node.op_type} has no '{name}'. Choose a later one.")
        if len(node.inputs) > schema.max_input:
            raise BadFile(f"In opset {opset}, {node.op_type} takes fewer inputs. Choose a later one.")
        node.version = opset
    model.opset_imports[""] = opset


def _slice_shape(node: ir.Node) -> None:
    limits = [node.attributes.get_int(name, default) for name, default in (("start", 0), ("end", 2**31))]
    whole = ir.node("Shape", [node.inputs[0]])
    ends = [ir.node("Constant", [], {"value_ints": [limit]}) for limit in limits]
    node.prepend([whole, *ends])
    node.op_type = "Slice"
    node.attributes.clear()
    node.resize_inputs(3)
    for slot, source in enumerate([whole, *ends]):
        node.replace_input_with(slot, source.outputs[0])
