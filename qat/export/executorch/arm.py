"""Spells a graph of `quantized_decomposed` ops as ExecuTorch's Arm backend takes it."""

from __future__ import annotations

import operator

from torch import Tensor, fx

from qat.export.executorch import arm_parts
from qat.export.executorch.rewrites import (
    CLIPS,
    LAYERS,
    QUANTIZE,
    SPLITS,
    VIEWS,
    aten,
    op_name,
    replace,
    reshaped,
    surround_with_pairs,
)
from qat.torch_private import tree_leaves

_BINARY = {"add", "sub", "mul", "bmm", "mm"}
# What Arm lowers as one integer op. It splits the rest, such as softmax, into parts that need ranges of their own.
_ARM_OPS = {
    *(VIEWS | SPLITS | LAYERS | CLIPS | _BINARY),
    *(
        "cat",
        "stack",
        "pad",
        "constant_pad_nd",
        "clamp",
        "max_pool2d",
        "avg_pool2d",
        "upsample_nearest2d",
        "upsample_bilinear2d",
        "abs",
        "neg",
    ),
    *("sigmoid", "tanh", "gelu", "silu", "hardswish", "hardsigmoid", "exp", "log", "rsqrt", "erf", "sin", "cos"),
    *("amax", "sum", "reciprocal", "leaky_relu", "elu", "pow"),
}


def rewrite(graph: fx.Graph) -> None:
    _means_to_pools(graph)
    _matmuls_to_bmm(graph)
    surround_with_pairs(graph)
    arm_parts.split(graph)


def _means_to_pools(graph: fx.Graph) -> None:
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
                result = reshaped(graph, result, node, [-1, before[1]])
        replace(node, result)


def _matmuls_to_bmm(graph: fx.Graph) -> None:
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
            result = reshaped(graph, product, node, [*left[:-1], right[-1]])
        replace(node, result)


def mark(graph: fx.Graph) -> None:
    """Arm's partitioner takes only nodes that carry its quantizer's mark, and says nothing about the rest."""
    for node in graph.nodes:
        if node.target is QUANTIZE or op_name(node).startswith("dequantize") or _is_integer_op(node):
            node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}


def _is_integer_op(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_integer_op(node.all_input_nodes[0])
    if op_name(node) in CLIPS and op_name(node.all_input_nodes[0]) in LAYERS:
        return _is_integer_op(node.all_input_nodes[0])
    if op_name(node) in _BINARY and not all(isinstance(operand, fx.Node) for operand in node.args):
        return False  # a Python number has no range
    floats = [source for source in node.all_input_nodes if _is_float(source)]
    has_inputs = bool(floats) and all(op_name(source).startswith("dequantize") for source in floats)
    return op_name(node) in _ARM_OPS and has_inputs and _ends_quantized(node)


def _ends_quantized(node: fx.Node) -> bool:
    def passes_on(user: fx.Node) -> bool:
        return user.target is operator.getitem or (op_name(node) in LAYERS and op_name(user) in CLIPS)

    return all(user.target is QUANTIZE or (passes_on(user) and _ends_quantized(user)) for user in node.users)


def _is_float(node: fx.Node) -> bool:
    return any(isinstance(value, Tensor) and value.is_floating_point() for value in tree_leaves(node.meta.get("val")))
