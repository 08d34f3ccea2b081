"""`.onnx`: QuantizeLinear and DequantizeLinear nodes, laid out to be right under ONNX Runtime's default options."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from qat.export.capture import INT32, Grid, Stored
from qat.export.job import Job, Runner, Written
from qat.export.onnx_graph import initializer, marked_model, replace_node, save, tidy

Type = ir.DataType

_CODES = "/codes"  # ends the name of a quantizer's integer result
_VIEWS = frozenset({"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"})
_LIMITS = {
    Type.INT4: (-8, 7),
    Type.UINT4: (0, 15),
    Type.INT8: (-128, 127),
    Type.UINT8: (0, 255),
    Type.INT16: (-32768, 32767),
    Type.UINT16: (0, 65535),
    Type.INT32: INT32,
}


def _container(qmin: int, qmax: int, *, is_weight: bool) -> tuple[Type, int]:
    """The type that holds a grid, and what to add to its codes and zero point.

    On x86 without VNNI, ONNX Runtime multiplies uint8 by int8 with sums that saturate at 16 bits, and it turns int8
    activations into uint8 first. So 8-bit grids are stored as uint8; weights of up to 7 bits cannot saturate.
    """
    signed = [Type.INT4, Type.UINT4, *([Type.INT8] if qmin >= -64 and qmax <= 63 else [])] if is_weight else []
    for dtype in (*signed, Type.UINT8, Type.INT16, Type.UINT16, Type.INT32):
        low, high = _LIMITS[dtype]
        lift = 128 if dtype is Type.UINT8 and qmin < 0 else 0
        if low <= qmin + lift and qmax + lift <= high:
            return dtype, lift
    raise AssertionError((qmin, qmax))


def _insert(before: ir.Node, op_type: str, inputs: list[Any], name: str, **attributes: Any) -> ir.Value:
    node = ir.node(op_type, inputs, {key: value for key, value in attributes.items() if value is not None}, name=name)
    node.outputs[0].name = name
    before.prepend(node)
    return node.outputs[0]


class _Activations:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.parameters: dict[Grid, list[ir.Value]] = {}

    def pair(self, before: ir.Node, x: ir.Value, grid: Grid, label: str | None) -> ir.Value:
        dtype, lift = _container(grid.qmin, grid.qmax, is_weight=False)
        name = label or f"{x.name}/same_grid"
        if grid not in self.parameters:
            self.parameters[grid] = [
                initializer(self.graph, f"{name}/scale", torch.tensor(grid.scale)),
                initializer(self.graph, f"{name}/zero_point", torch.tensor(grid.zero_point + lift), dtype),
            ]
        if label is not None and (grid.qmin + lift, grid.qmax + lift) != _LIMITS[dtype]:
            # QuantizeLinear saturates only at the ends of its type.
            ends = (torch.tensor([grid.qmin, grid.qmax]) - grid.zero_point) * torch.tensor(grid.scale)
            bounds = [initializer(self.graph, f"{name}/{end}", ends[i]) for i, end in enumerate(("min", "max"))]
            x = _insert(before, "Clip", [x, *bounds], f"{name}/clipped")
        codes = _insert(before, "QuantizeLinear", [x, *self.parameters[grid]], name + (_CODES if label else "/q"))
        codes.dtype = dtype
        return _insert(before, "DequantizeLinear", [codes, *self.parameters[grid]], f"{name}/values")

    def carry_over_views(self, value: ir.Value, grid: Grid) -> None:
        """Repeat the pair after each view, so that the next layer finds a DequantizeLinear to fuse with."""
        for node in [node for node, slot in value.uses() if slot == 0 and node.op_type in _VIEWS]:
            view = node.outputs[0]
            users = list(view.uses())
            if users:
                first = next(later for later in self.graph if any(later is user for user, _ in users))
                again = self.pair(first, view, grid, None)
                for user, slot in users:
                    user.replace_input_with(slot, again)
                self.carry_over_views(again, grid)


def _write_stored(graph: ir.Graph, stored: Stored, nodes: list[ir.Node]) -> None:
    if stored.codes is None:
        value = initializer(graph, stored.name, stored.value)
        for node in nodes:
            replace_node(node, value)
        return
    stored = stored.unshifted()
    users = [user for node in nodes for user in node.outputs[0].consumers()]
    if stored.value.ndim == 2 and all(_swaps_axes(user) for user in users):
        # MatMul wants [in, out], and becomes an integer kernel only with the DequantizeLinear right before it.
        stored, nodes = stored.transposed(), users
    assert stored.codes is not None
    dtype, lift = _container(stored.qmin, stored.qmax, is_weight=True)
    inputs = [
        initializer(graph, stored.name, stored.codes + lift, dtype),
        initializer(graph, f"{stored.name}/scale", stored.scale),
    ]
    if not stored.is_int32:
        inputs.append(initializer(graph, f"{stored.name}/zero_point", stored.zero_point + lift, dtype))
    for number, node in enumerate(nodes):
        name = f"{inputs[0].name}/values{number or ''}"
        replace_node(node, _insert(node, "DequantizeLinear", inputs, name, axis=stored.axis, block_size=stored.group))


def _swaps_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _dequantized(value: ir.Value | None) -> ir.Value | None:
    """The codes behind a value, if it comes from a DequantizeLinear, at most through views."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type in _VIEWS:
        return _dequantized(node.inputs[0])
    return node.inputs[0] if node is not None and node.op_type == "DequantizeLinear" else None


def _hide_patterns(graph: ir.Graph) -> None:
    """Keep ONNX Runtime from rewrites that change the result. A `Max` of one input hides a pattern from it."""
    for node in list(graph):
        for slot in _misleading_inputs(node):
            node.replace_input_with(slot, _insert(node, "Max", [node.inputs[slot]], f"{node.name}/as_trained{slot}"))


def _misleading_inputs(node: ir.Node) -> list[int]:
    if node.op_type == "Softmax":  # its integer kernel only approximates
        return [] if _dequantized(node.inputs[0]) is None else [0]
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return []
    data, weight = (_dequantized(value) for value in node.inputs[:2])
    operands = list(node.inputs[1:])
    if node.op_type == "MatMul":  # it is merged with the Add of its bias
        operands += [value for add in node.outputs[0].consumers() if add.op_type == "Add" for value in add.inputs]
    # After a DequantizeLinear, it would round a float weight or bias on a grid of its own.
    slots = [0] if data is not None and any(value is not None and value.is_initializer() for value in operands) else []
    # Without an integer kernel, it would choose MatMulNBits, which rounds the other factor to 8 bits.
    has_kernel = data is not None and data.dtype == Type.UINT8 and not slots and _suits_kernel(node.inputs[1])
    if node.op_type in ("Gemm", "MatMul") and weight is not None and weight.is_initializer() and not has_kernel:
        slots.append(1)
    return slots


def _suits_kernel(weight: ir.Value | None) -> bool:
    node = None if weight is None else weight.producer()
    if node is None or node.op_type != "DequantizeLinear" or "block_size" in node.attributes:
        return False
    return node.inputs[0] is not None and node.inputs[0].dtype in (Type.INT8, Type.UINT8)


def write(job: Job) -> Written:
    marked = marked_model(job, fusing=True)
    graph = marked.model.graph
    for stored, nodes in marked.stored().items():
        _write_stored(graph, stored, nodes)
    activations = _Activations(graph)
    for node, grid, label in marked.activations():
        assert node.inputs[0] is not None
        value = activations.pair(node, node.inputs[0], grid, label)
        replace_node(node, value)
        if grid.qmax - grid.qmin <= 255:
            activations.carry_over_views(value, grid)
    _hide_patterns(graph)
    tidy(marked.model)
    return Written(companions=save(marked.model, job.path))


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load(path: Path) -> Runner:
    session = _session(path)
    inputs = session.get_inputs()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {value.name: tensor.numpy() for value, tensor in zip(inputs, tensors, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    shapes = [[size if isinstance(size, int) else None for size in value.shape] for value in inputs]
    return Runner(f"ONNX Runtime {onnxruntime.__version__}", run, shapes)


def layer_values(path: Path, inputs: list[Tensor]) -> dict[str, Tensor]:
    """The result of each quantizer of the file, by its label."""
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    nodes = [node for node in model.graph if node.op_type == "QuantizeLinear" and (node.name or "").endswith(_CODES)]
    # The codes, since integer kernels produce them anyway: asking for them changes no fusion.
    model.graph.outputs.extend(node.outputs[0] for node in nodes)
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder) / "layers.onnx")
        outputs = load(Path(folder) / "layers.onnx")(*inputs)
    values = {}
    for node, codes in zip(nodes, outputs[len(outputs) - len(nodes) :], strict=True):
        scale, zero_point = (value.const_value.numpy().item() for value in node.inputs[1:])  # type: ignore[union-attr]
        values[(node.name or "").removesuffix(_CODES)] = (codes.float() - zero_point) * scale
    return values
