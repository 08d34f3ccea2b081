"""`.encodings`: the ranges in AIMET's 2.0.0 layout, beside the float ONNX model whose tensors they name."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qat.config import QuantConfig
from qat.errors import QatError
from qat.export.file_format import GraphFormat, Request, Written, all_specs
from qat.export.onnx.dialects import dialect_of
from qat.export.onnx.graph import OPSETS, MarkedModel, initializer, marked_model, replace_node, save, tidy
from qat.export.onnx.nodes import VIEWS, insert
from qat.export.state import save_first_state
from qat.export.stored import Stored
from qat.simulation.deployed import ActivationGrid

_UNQUANTIZED = VIEWS | {"Gather", "Split", "Tile", "Identity"}  # the ops after which AIMET has no quantizer


class Encodings(GraphFormat):
    opsets = OPSETS

    def has_dynamic_batch(self, config: QuantConfig) -> bool:
        return dialect_of(config).dynamic_batch

    def check(self, config: QuantConfig) -> None:
        super().check(config)
        for part, spec in all_specs(config):
            if part != "weight" and (spec.dynamic or spec.zero_point_shift):
                message = f"An .encodings file has no entry for a dynamic or shifted {part}. Export .onnx or .pt2."
                raise QatError(message)

    def write(self, request: Request) -> Written:
        marked = marked_model(request, fusing=False)
        entries = _markers_to_entries(marked)
        tidy(marked.model)
        # Not STEM.onnx, which would overwrite the quantized file of the same model.
        float_path = request.path.with_suffix(".float.onnx")
        producer = {"package": "lightning-qat", "version": _version()}
        request.path.write_text(json.dumps({"producer": producer, "version": "2.0.0", "encodings": entries}, indent=1))
        data = save(marked.model, float_path)
        return Written(companions=(float_path, *data, *save_first_state(request.flat, float_path)))


def _entry(name: str | None, scale: Tensor, zero_point: Tensor, qmin: int, qmax: int, **layout: Any) -> dict[str, Any]:
    bits = max(qmax, ~qmin).bit_length() + 1 if qmin < 0 else qmax.bit_length()
    entry = {"name": name, "output_dtype": f"{'int' if qmin < 0 else 'uint'}{bits}", "y_scale": scale.tolist()}
    if zero_point.any():
        entry["y_zero_point"] = zero_point.tolist()
    return {**entry, **{key: value for key, value in layout.items() if value is not None}}


def _markers_to_entries(marked: MarkedModel) -> list[dict[str, Any]]:
    graph, entries = marked.model.graph, []
    grids: dict[ir.Value, ActivationGrid | Stored] = {}
    for stored, nodes in marked.stored().items():
        # An entry names only a type, whose ends may lie beyond the grid's. So the weights are rounded beforehand.
        value = initializer(graph, stored.name, stored.dequantized())
        for node in nodes:
            replace_node(node, value)
        if stored.codes is not None:
            grids[value] = stored
            zero_point = stored.zero_point - stored.shift if stored.shift else stored.zero_point
            layout = {"axis": stored.axis, "block_size": stored.group}
            entries.append(_entry(value.name, stored.scale, zero_point, stored.qmin, stored.qmax, **layout))
    for node, grid, label in marked.activations():
        source = node.inputs[0]
        assert source is not None
        value = source
        views = list(_back_through_views(value))
        if next((grids[each] for each in views if each in grids), None) == grid:
            replace_node(node, value)
            continue
        # An entry holds for all readers of a tensor, and AIMET moves a view's entry to the tensor that it shows. Where
        # either would be wrong, a clip at the grid's own ends makes a tensor for it.
        is_shared = any(each in grids or len(each.uses()) > 1 or each.is_graph_output() for each in views)
        if is_shared or (value.is_graph_input() and node.outputs[0].is_graph_output()):
            ends = (torch.tensor([grid.qmin, grid.qmax]) - grid.zero_point) * torch.tensor(grid.scale)
            bounds = [initializer(graph, f"{node.name}/end", end) for end in ends]
            value = insert(node, "Clip", [value, *bounds], f"{node.name}/clipped")
        replace_node(node, value)
        if label is not None and value.producer() is not None and not value.is_graph_output():
            value.name = label
        grids[value] = grid
        entries.append(
            _entry(value.name, torch.tensor(grid.scale), torch.tensor(grid.zero_point), grid.qmin, grid.qmax)
        )
    return entries


def _back_through_views(value: ir.Value | None) -> Iterator[ir.Value]:
    while value is not None:
        yield value
        node = value.producer()
        value = node.inputs[0] if node is not None and node.op_type in _UNQUANTIZED else None


def _version() -> str:
    try:
        return metadata.version("lightning-qat")
    except metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return "unknown"
