"""Changes to a graph of `quantized_decomposed` ops that move no value, but that ExecuTorch's partitioners need."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from qat.export.signature import FlatModel
from qat.torch_private import quantized_decomposed, tree_leaves

aten = torch.ops.aten
QUANTIZE = quantized_decomposed().quantize_per_tensor.default
DEQUANTIZE = quantized_decomposed().dequantize_per_tensor.default

# They select or rearrange values, so their result lies on the grid of their first operand.
_VIEWS = {
    *("view", "reshape", "unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t"),
    *("expand", "clone", "contiguous", "repeat", "flip", "slice", "select"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
_LAYERS = {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear"}
_CLIPS = {"relu", "relu6", "hardtanh"}
_BINARY = {"add", "sub", "mul", "bmm", "mm"}
# What Arm lowers as one integer op. It splits the rest, such as softmax, into parts that need ranges of their own.
_ARM_OPS = {
    *(_VIEWS | _SPLITS | _LAYERS | _CLIPS | _BINARY),
    *("cat", "stack", "clamp", "max_pool2d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d", "abs", "neg"),
    *("sigmoid", "tanh", "gelu", "silu", "hardswish", "hardsigmoid", "exp", "log", "rsqrt", "erf", "sin", "cos"),
}


def _op(node: fx.Node) -> str:
    """The op's name, without its namespace and overload."""
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.partition(".")[0].lstrip("_")


def _replace(node: fx.Node, result: fx.Node) -> None:
    result.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def drop_checks(graph: fx.Graph) -> None:
    """Remove the assertions that tracing added: they keep float weights alive, and backends do not take them."""
    for node in list(graph.nodes):
        if node.op == "call_module" or _op(node) == "assert_tensor_metadata":
            graph.erase_node(node)


def surround_with_pairs(graph: fx.Graph) -> None:
    """Give each op on quantized values its own DQ before it, and a Q after it: that is the pattern backends match."""
    for node in graph.nodes:
        view = node.all_input_nodes[0] if node.target is operator.getitem else node
        if _op(view) not in (_VIEWS if view is node else _SPLITS) or not node.users:
            continue
        source = view.all_input_nodes[0]
        if source.target is DEQUANTIZE and source.all_input_nodes[0].target is QUANTIZE:
            users = list(node.users)
            with graph.inserting_before(node.next):
                values = _pair(graph, node, source)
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
        if _op(table) not in ("dequantize_per_tensor", "dequantize_per_channel"):
            continue
        with graph.inserting_before(node):

            def in_float(value: fx.Node) -> fx.Node:
                return graph.call_function(aten.to.dtype, (value, torch.float32))

            def rows(value: fx.Node, indices: fx.Node = indices) -> fx.Node:
                return graph.call_function(aten.embedding.default, (value, indices))

            scale, zero_point = table.args[1:3]
            if isinstance(scale, fx.Node) and isinstance(zero_point, fx.Node):
                scale, zero_point = (
                    in_float(rows(graph.call_function(aten.view.default, (part, [-1, 1]))))
                    for part in (scale, zero_point)
                )
            steps = graph.call_function(aten.sub.Tensor, (in_float(rows(table.all_input_nodes[0])), zero_point))
            result = graph.call_function(aten.mul.Tensor, (steps, scale))
        _replace(node, result)


def float_layers(program: ExportedProgram) -> tuple[str, ...]:
    """The weights of the layers that are not handed both their data and their weight as integers."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    found = []
    for node in program.graph.nodes:
        if _op(node) in _LAYERS and not all(
            _op(source).startswith("dequantize") for source in node.all_input_nodes[:2]
        ):
            weight = node.all_input_nodes[1]
            while weight.all_input_nodes:
                weight = weight.all_input_nodes[0]
            found.append(names.get(weight.name, weight.name).partition(".")[2] or node.name)
    return tuple(dict.fromkeys(found))


def means_to_pools(graph: fx.Graph) -> None:
    """Spell an average over height and width as `avg_pool2d`, the only form in which Arm needs no further range."""
    for node in list(graph.nodes):
        if node.target not in (aten.adaptive_avg_pool2d.default, aten.mean.dim):
            continue
        source = node.all_input_nodes[0]
        before, after = source.meta["val"].shape, node.meta["val"].shape
        if len(before) != 4 or not all(isinstance(size, int) for size in before[2:]):
            continue
        if node.target is aten.mean.dim and sorted(axis % 4 for axis in node.args[1] or ()) != [2, 3]:
            continue
        pooled = after[2:] if len(after) == 4 else (1, 1)
        if any(size % part for size, part in zip(before[2:], pooled, strict=True)):
            continue
        kernel = [size // part for size, part in zip(before[2:], pooled, strict=True)]
        with graph.inserting_before(node):
            result = graph.call_function(aten.avg_pool2d.default, (source, kernel, kernel))
            if len(after) == 2:
                result = _reshaped(graph, result, node, [-1, before[1]])
        _replace(node, result)


def matmuls_to_bmm(graph: fx.Graph) -> None:
    """ExecuTorch would split a `matmul` into `bmm` and views itself, but without a Q and DQ between them."""
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        left, right = (tuple(operand.meta["val"].shape) for operand in node.args)
        if len(left) < 3 or not all(isinstance(size, int) for size in left + right) or left[:-2] != right[:-2]:
            continue
        with graph.inserting_before(node):
            operands = [
                graph.call_function(aten.reshape.default, (operand, [-1, *shape[-2:]]))
                for operand, shape in zip(node.args, (left, right), strict=True)
            ]
            product = graph.call_function(aten.bmm.default, tuple(operands))
            result = _reshaped(graph, product, node, [*left[:-1], right[-1]])
        _replace(node, result)


def _reshaped(graph: fx.Graph, value: fx.Node, replaced: fx.Node, shape: list[int]) -> fx.Node:
    """`value` in the shape of the node that it replaces, with that node's quantizer moved ahead of the reshape."""
    users = list(replaced.users)
    if len(users) == 1 and users[0].target is QUANTIZE:
        value = _pair(graph, value, users[0])
    return graph.call_function(aten.reshape.default, (value, shape))


def _pair(graph: fx.Graph, value: fx.Node, like: fx.Node) -> fx.Node:
    codes = graph.call_function(QUANTIZE, (value, *like.args[1:]))
    return graph.call_function(DEQUANTIZE, (codes, *like.args[1:]))


def mark_for_arm(graph: fx.Graph) -> None:
    """Arm's partitioner takes only nodes that carry its quantizer's mark, and says nothing about the rest."""
    for node in graph.nodes:
        if node.target is QUANTIZE or _op(node).startswith("dequantize") or _is_integer_op(node):
            node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}


def _is_integer_op(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_integer_op(node.all_input_nodes[0])
    if _op(node) in _CLIPS and _op(node.all_input_nodes[0]) in _LAYERS:
        return _is_integer_op(node.all_input_nodes[0])
    if _op(node) in _BINARY and not all(isinstance(operand, fx.Node) for operand in node.args):
        return False  # a Python number has no range
    floats = [source for source in node.all_input_nodes if _is_float(source)]
    has_inputs = bool(floats) and all(_op(source).startswith("dequantize") for source in floats)
    return _op(node) in _ARM_OPS and has_inputs and _ends_quantized(node)


def _ends_quantized(node: fx.Node) -> bool:
    def passes_on(user: fx.Node) -> bool:
        return user.target is operator.getitem or (_op(node) in _LAYERS and _op(user) in _CLIPS)

    return all(user.target is QUANTIZE or (passes_on(user) and _ends_quantized(user)) for user in node.users)


def _is_float(node: fx.Node) -> bool:
    return any(isinstance(value, Tensor) and value.is_floating_point() for value in tree_leaves(node.meta.get("val")))
