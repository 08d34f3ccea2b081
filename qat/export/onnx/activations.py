"""Writes the QuantizeLinear and DequantizeLinear nodes of an `.onnx` file's activations."""

from __future__ import annotations

import onnx_ir as ir
import torch

from qat.export.onnx.dialects import Dialect
from qat.export.onnx.graph import initializer
from qat.export.onnx.nodes import CODES, LIMITS, VIEWS, Type, container, insert, values_of
from qat.simulation.deployed import ActivationGrid

_KEEP_GRID = VIEWS | {"Slice", "Split", "Pad", "Gather", "DepthToSpace"}
_ALSO_ON_NPU = {"Expand", "Tile"}


class Activations:
    def __init__(self, graph: ir.Graph, dialect: Dialect) -> None:
        self.graph, self.dialect = graph, dialect
        self.parameters: dict[tuple[ActivationGrid, Type], list[ir.Value]] = {}
        self.grids: dict[ir.Value, ActivationGrid] = {}  # of the result of each pair
        self._names: set[str] = set()

    def pair(
        self, before: ir.Node, x: ir.Value, grid: ActivationGrid, label: str | None, wide: Type | None = None
    ) -> ir.Value:
        """`wide` is a larger type to hold the same codes in."""
        dtype, lift = container(grid.qmin, grid.qmax, *self.dialect.activations)
        name = label or f"{x.name}/same_grid"
        while name in self._names:
            name += "_"
        self._names.add(name)
        if label is not None and (grid.qmin + lift, grid.qmax + lift) != LIMITS[dtype]:
            # QuantizeLinear saturates only at the ends of its type.
            ends = (torch.tensor([grid.qmin, grid.qmax]) - grid.zero_point) * torch.tensor(grid.scale)
            bounds = [initializer(self.graph, f"{name}/{end}", ends[i]) for i, end in enumerate(("min", "max"))]
            x = insert(before, "Clip", [x, *bounds], f"{name}/clipped")
        dtype = wide or dtype
        if (grid, dtype) not in self.parameters:
            self.parameters[grid, dtype] = [
                initializer(self.graph, f"{name}/scale", torch.tensor(grid.scale)),
                initializer(self.graph, f"{name}/zero_point", torch.tensor(grid.zero_point + lift), dtype),
            ]
        parameters = self.parameters[grid, dtype]
        codes = insert(before, "QuantizeLinear", [x, *parameters], name + (CODES if label else "/q"))
        codes.dtype = dtype
        values = insert(before, "DequantizeLinear", [codes, *parameters], f"{name}/values")
        self.grids[values] = grid
        return values

    def carry_over_views(self, value: ir.Value, grid: ActivationGrid) -> None:
        """Repeat the pair after each view, so that the next layer finds a DequantizeLinear to fuse with."""
        if not (self.dialect.is_all_integer or (self.dialect.carries_grids and grid.qmax - grid.qmin <= 255)):
            return
        for node in [node for node, slot in value.uses() if slot == 0 and self._keeps_grid(node)]:
            for view in node.outputs:
                users = list(view.uses())
                if view.is_graph_output() and self.dialect.is_all_integer:
                    node.append(end := ir.node("Identity", [view], name=f"{view.name}/end"))
                    result = end.outputs[0]
                    result.name, result.type, result.shape, view.name = view.name, view.type, view.shape, end.name
                    self.graph.outputs[self.graph.outputs.index(view)] = result
                    users = list(view.uses())
                if users:
                    first = next(later for later in self.graph if any(later is user for user, _ in users))
                    again = self.pair(first, view, grid, None)
                    for user, slot in users:
                        user.replace_input_with(slot, again)
                    self.carry_over_views(again, grid)

    def _keeps_grid(self, node: ir.Node) -> bool:
        fill = node.inputs[2] if node.op_type == "Pad" and len(node.inputs) > 2 else None
        is_view = node.op_type in _KEEP_GRID or (self.dialect.is_all_integer and node.op_type in _ALSO_ON_NPU)
        return is_view and (fill is None or values_of(fill) == [0])


def drop_repeated_pairs(graph: ir.Graph) -> None:
    """A Q right after a DQ of the same grid gives the codes that this has read."""
    for node in [node for node in graph if node.op_type == "QuantizeLinear"]:
        source = None if node.inputs[0] is None else node.inputs[0].producer()
        is_repeated = (
            source is not None and source.op_type == "DequantizeLinear" and source.inputs[1:] == node.inputs[1:]
        )
        if source is not None and is_repeated and not (node.name or "").endswith(CODES):
            node.outputs[0].replace_all_uses_with(source.inputs[0])  # type: ignore[arg-type]
            graph.remove(node, safe=True)


def take_and_give_codes(graph: ir.Graph, names: set[str]) -> None:
    """Take the Q off these inputs, and the DQ off these outputs."""
    for value in [value for value in graph.inputs if value.name in names]:
        for node in value.consumers():
            value.dtype = node.outputs[0].dtype  # type: ignore[assignment]
            node.outputs[0].replace_all_uses_with(value)
            graph.remove(node, safe=True)
    for index, value in enumerate(list(graph.outputs)):
        if value.name in names:
            last = value.producer()
            while last is not None and last.op_type == "Identity" and last.inputs[0] is not None:
                last = last.inputs[0].producer()
            codes = None if last is None else last.inputs[0]
            assert last is not None and codes is not None
            if codes.is_graph_input() or codes.is_graph_output():
                dtype, codes = codes.dtype, insert(last, "Identity", [codes], f"{value.name}/copy")
                codes.dtype = dtype  # type: ignore[assignment]
            codes.name, codes.shape, value.name = value.name, value.shape, f"{value.name}/values"
            graph.outputs[index] = codes
