"""Changes to a graph of `quantized_decomposed` ops that move no value, but that ExecuTorch's partitioners need."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.operator_schemas import normalize_function

from qat.export.signature import FlatModel
from qat.torch_private import quantized_decomposed, tree_leaves

aten = torch.ops.aten
QUANTIZE = quantized_decomposed().quantize_per_tensor.default
DEQUANTIZE = quantized_decomposed().dequantize_per_tensor.default

# They select or rearrange values, so their result lies on the grid of their first operand.
VIEWS = {
    *("view", "reshape", "unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t"),
    *("expand", "clone", "contiguous", "repeat", "flip", "slice", "select"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
LAYERS = {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear"}
CLIPS = {"relu", "relu6", "hardtanh"}
_PADS = ("pad", "constant_pad_nd")
_NAMED_PADDING = {op.padding: op.default for op in (aten.conv1d, aten.conv2d, aten.conv3d)}


def op_name(node: fx.Node) -> str:
    """The op's name, without its namespace and overload."""
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.partition(".")[0].lstrip("_")


def is_delegate(node: fx.Node) -> bool:
    return op_name(node) == "executorch_call_delegate"


def replace(node: fx.Node, result: fx.Node) -> None:
    result.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def drop_checks(graph: fx.Graph) -> None:
    """Remove the assertions that tracing added: they keep float weights alive, and backends do not take them."""
    for node in list(graph.nodes):
        if node.op == "call_module" or op_name(node) == "assert_tensor_metadata":
            graph.erase_node(node)


def surround_with_pairs(graph: fx.Graph) -> None:
    """Give each op on quantized values its own DQ before it, and a Q after it: that is the pattern backends match."""
    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        pad = node.all_input_nodes[0]
        is_zero_pad = op_name(pad) in _PADS and _keeps_grid(pad) and len(pad.users) == 1
        if is_zero_pad and (source := pad.all_input_nodes[0]).target is not DEQUANTIZE:  # such as an input
            with graph.inserting_before(pad):
                pad.replace_input_with(source, pair(graph, source, node))
    for node in graph.nodes:
        mover = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not (node.users and (_keeps_grid(node) if mover is node else op_name(mover) in SPLITS)):
            continue
        source = mover.all_input_nodes[0]
        if source.target is DEQUANTIZE and source.all_input_nodes[0].target is QUANTIZE:
            users = list(node.users)
            with graph.inserting_before(node.next):
                values = pair(graph, node, source)
            for user in users:
                user.replace_input_with(node, values)
    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        source = node.all_input_nodes[0]
        if source.target is DEQUANTIZE and source.args[1:] == node.args[1:]:
            node.replace_all_uses_with(source.all_input_nodes[0])
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=DEQUANTIZE):
        for user in list(node.users)[1:]:
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.node_copy(node))


def _keeps_grid(node: fx.Node) -> bool:
    if op_name(node) not in _PADS:
        return op_name(node) in VIEWS
    call = arguments(node)
    return call.get("mode", "constant") == "constant" and not call["value"]


def take_and_give_codes(graph: fx.Graph, flat: FlatModel) -> list[Tensor]:
    """Take the Q off the inputs that have a grid, and the DQ off such outputs. Returns the example to match."""
    example = list(flat.example)
    for index, (name, node) in enumerate(zip(flat.input_names, graph.find_nodes(op="placeholder"), strict=True)):
        for user in [user for user in node.users if name in flat.grids and user.target is QUANTIZE]:
            example[index] = QUANTIZE(flat.example[index], *user.args[1:])
            user.replace_all_uses_with(node)
    end = graph.output_node()
    results = zip(flat.output_names, tree_leaves(end.args), strict=True)
    end.args = (tuple(node.args[0] if name in flat.grids else node for name, node in results),)
    graph.eliminate_dead_code()
    return example


def look_up_codes(graph: fx.Graph) -> None:
    """Have an embedding pick its rows first and dequantize only those, where it would dequantize the whole table."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, indices = node.all_input_nodes
        if (grid := stored_grid(table)) is None:
            continue
        with graph.inserting_before(node):
            scale, zero_point = (
                graph.call_function(aten.embedding.default, (constant(graph, part.float()), indices))
                if part.unique().numel() > 1
                else float(part.flatten()[0])
                for part in grid
            )
            codes = graph.call_function(aten.embedding.default, (table.args[0], indices))
            steps = graph.call_function(aten.to.dtype, (codes, torch.float32))
            steps = graph.call_function(aten.sub.Tensor, (steps, zero_point)) if zero_point else steps
            replace(node, graph.call_function(aten.mul.Tensor, (steps, scale)))


def stored_grid(node: fx.Node) -> tuple[Tensor, Tensor] | None:
    """If the node dequantizes a weight: its scale and zero point, which broadcast against its codes."""
    if (
        op_name(node) not in ("dequantize_per_tensor", "dequantize_per_channel")
        or node.all_input_nodes[0].op != "get_attr"
    ):
        return None
    if node.target is DEQUANTIZE:
        return torch.tensor(node.args[1]), torch.tensor(node.args[2])
    codes, scale, zero_point = map(value_of, node.all_input_nodes)
    shape = [-1 if axis == node.args[3] else 1 for axis in range(codes.ndim)]
    return scale.view(shape), zero_point.view(shape)


def float_layers(program: ExportedProgram) -> tuple[str, ...]:
    """The weights of the layers that are not handed both their data and their weight as integers."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    found = []
    for node in program.graph.nodes:
        if op_name(node) in LAYERS and not all(
            op_name(source).startswith("dequantize") for source in node.all_input_nodes[:2]
        ):
            weight = node.all_input_nodes[1]
            while weight.all_input_nodes:
                weight = weight.all_input_nodes[0]
            found.append(names.get(weight.name, weight.name).partition(".")[2] or node.name)
    return tuple(dict.fromkeys(found))


def pair(graph: fx.Graph, value: fx.Node, like: fx.Node) -> fx.Node:
    codes = graph.call_function(QUANTIZE, (value, *like.args[1:]))
    return graph.call_function(DEQUANTIZE, (codes, *like.args[1:]))


def reshaped(graph: fx.Graph, value: fx.Node, replaced: fx.Node, shape: Any, op: Any = aten.reshape.default) -> fx.Node:
    """`value` in the shape of the node that it replaces, with that node's quantizer moved ahead of the reshape."""
    users = list(replaced.users)
    if len(users) == 1 and users[0].target is QUANTIZE:
        value = pair(graph, value, users[0])
    return graph.call_function(op, (value, shape))


def pad_explicitly(graph: fx.Graph) -> None:
    """Turn `padding="same"` into numbers. ExecuTorch would pad an even kernel's input itself, without a grid."""
    for node in [node for node in graph.nodes if node.target in _NAMED_PADDING]:
        call = arguments(node)
        kernel, source = call["weight"].meta["val"].shape[2:], call["input"]
        dilation = list(call["dilation"]) * (len(kernel) // len(call["dilation"]))
        totals = [step * (size - 1) * (call["padding"] == "same") for step, size in zip(dilation, kernel, strict=True)]
        with graph.inserting_before(node):
            if any(total % 2 for total in totals):
                extra = [amount for total in reversed(totals) for amount in (0, total % 2)]
                source = view(graph, aten.constant_pad_nd.default, source, extra)
        call |= {"input": source, "padding": [total // 2 for total in totals]}
        node.target, node.args, node.kwargs = _NAMED_PADDING[node.target], tuple(call.values()), {}


def norms_to_products(graph: fx.Graph) -> None:
    """Spell a BatchNorm that is not folded as x × gain + shift. ExecuTorch would make it a layer with no grids."""
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        x, *tensors, _, eps = arguments(node).values()
        if not all(tensor is None or tensor.op == "get_attr" for tensor in tensors):
            continue
        weight, bias, mean, variance = (None if tensor is None else value_of(tensor) for tensor in tensors)
        assert mean is not None and variance is not None
        gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift, shape = (0 if bias is None else bias) - mean * gain, [-1, *[1] * (x.meta["val"].ndim - 2)]
        with graph.inserting_before(node):
            product = graph.call_function(aten.mul.Tensor, (x, constant(graph, gain.view(shape))))
            result = graph.call_function(aten.add.Tensor, (product, constant(graph, shift.view(shape))))
        for user in [user for user in node.users if user.args[1] == 0]:
            replace(user, result)


def value_of(node: fx.Node) -> Tensor:
    """Of a parameter or a buffer."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module).detach()


def constant(graph: fx.Graph, value: Tensor) -> fx.Node:
    owner = graph.owning_module
    assert owner is not None
    name = f"constant_{len(list(owner.buffers(recurse=False)))}"
    owner.register_buffer(name, value.clone())
    return graph.get_attr(name)


def arguments(node: fx.Node) -> dict[str, Any]:
    """Of an ATen op, by name and with their defaults."""
    found = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert found is not None
    return found.kwargs


def view(graph: fx.Graph, op: Any, source: fx.Node, *args: Any) -> fx.Node:
    """An op that moves values, with its result on the grid of `source` if that has one."""
    result = graph.call_function(op, (source, *args))
    return pair(graph, result, source) if source.target is DEQUANTIZE else result
