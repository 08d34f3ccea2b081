"""Spells a graph of `quantized_decomposed` ops as ExecuTorch's XNNPACK backend takes it."""

from __future__ import annotations

from torch import fx

from qat.export.executorch.rewrites import (
    CLIPS,
    arguments,
    aten,
    constant,
    op_name,
    replace,
    reshaped,
    stored_grid,
    value_of,
    view,
)

LARGEST_RESCALE = 255.5  # it loads no layer whose input scale × weight scale / output scale reaches 256
_PLANAR = {aten.conv1d.default: aten.conv2d.default, aten.conv_transpose1d.default: aten.conv_transpose2d.input}
_UNIT_AXIS = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}


def rewrite(graph: fx.Graph) -> None:
    _convolve_in_planes(graph)


def _convolve_in_planes(graph: fx.Graph) -> None:
    """ExecuTorch would give a 1-D convolution a second axis itself, but parts it from its ReLU and its grid."""
    for node in [node for node in graph.nodes if node.target in _PLANAR]:
        call, last = arguments(node), node
        weight = call["weight"]
        if stored_grid(weight) is None:
            continue
        if len(node.users) == 1 and op_name(clip := next(iter(node.users))) in CLIPS:
            last = clip
        with graph.inserting_before(last):
            codes = constant(graph, value_of(weight.all_input_nodes[0]).unsqueeze(2))
            call["weight"] = graph.call_function(weight.target, (codes, *weight.args[1:]))
            call["input"] = view(graph, aten.unsqueeze.default, call["input"], -2)
            call |= {key: [unit, *call[key]] for key, unit in _UNIT_AXIS.items() if key in call}
            result = graph.call_function(_PLANAR[node.target], tuple(call.values()))
            if last is not node:
                result = graph.call_function(last.target, (result, *last.args[1:]), last.kwargs)  # type: ignore[arg-type]
            result = reshaped(graph, result, last, -2, aten.squeeze.dim)
        replace(last, result)
