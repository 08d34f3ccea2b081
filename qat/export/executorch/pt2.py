"""`.pt2`: an ExportedProgram with `quantized_decomposed` ops, in the form that ExecuTorch's backends take."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from qat.config import Spec
from qat.export.executorch import rewrites
from qat.export.executorch.rewrites import DEQUANTIZE, QUANTIZE
from qat.export.file_format import GraphFormat, Request, Written
from qat.export.runner import Runner
from qat.export.stored import Stored
from qat.export.tracing import Emitter, dynamic_shapes, trace
from qat.files import atomic_path
from qat.simulation.deployed import ActivationGrid
from qat.torch_private import quantized_decomposed, tree_leaves

ops = quantized_decomposed()


class Pt2(GraphFormat):
    runtime = "PyTorch"

    def write(self, request: Request) -> Written:
        program = program_of(request)
        # The file keeps an example, which may be somebody's private data.
        program.example_inputs = (tuple(torch.zeros_like(tensor) for tensor in request.flat.example), {})
        with atomic_path(request.path) as scratch, scratch.open("wb") as file:
            torch.export.save(program, file)
        return Written()

    def load(self, path: Path) -> Runner:
        with path.open("rb") as file:
            program = torch.export.load(file)
        module = program.module()
        run = torch.no_grad()(lambda tensors: tree_leaves(module(*tensors)))
        return Runner(f"PyTorch {torch.__version__}", run, input_shapes(program))


def _dtype(qmin: int, qmax: int) -> torch.dtype:
    candidates = (torch.int8, torch.uint8, torch.int16, torch.int32)
    return next(dtype for dtype in candidates if torch.iinfo(dtype).min <= qmin and qmax <= torch.iinfo(dtype).max)


class _Decomposed(Emitter):
    def __init__(self, delegate: str | None) -> None:
        self.delegate = delegate
        self.buffers: dict[Stored, tuple[str, Stored, tuple[float, int] | None]] = {}

    def start(self, stored: list[Stored], constants: nn.Module) -> None:
        self.constants = constants
        for original in stored:
            item, name = original.unshifted(), re.sub(r"\W", "_", original.name)
            while hasattr(constants, name):
                name += "_"
            if item.is_int32 and self.delegate == "xnnpack":
                # XNNPACK delegates only layers with a float bias, and finds these codes again by dividing.
                assert item.codes is not None
                item = Stored(item.name, (item.codes.double() * item.scale.double()).float())
            tensors = {name: item.value if item.codes is None else item.codes.to(_dtype(item.qmin, item.qmax))}
            if item.axis is not None:
                tensors.update({f"{name}_scale": item.scale, f"{name}_zero_point": item.zero_point.long()})
            for key, tensor in tensors.items():
                constants.register_buffer(key, tensor.clone())
            scalars = (float(item.scale), int(item.zero_point)) if item.axis is None else None
            self.buffers[original] = name, item, scalars

    def activation(self, x: Tensor, grid: ActivationGrid, label: str | None) -> Tensor:
        parameters = (grid.scale, grid.zero_point, grid.qmin, grid.qmax, _dtype(grid.qmin, grid.qmax))
        return DEQUANTIZE(QUANTIZE(x, *parameters), *parameters)

    def dynamic(self, x: Tensor, spec: Spec) -> Tensor | None:
        limits = spec.qmin, spec.qmax, torch.int8
        is_int8_per_token = (spec.granularity, spec.mapping, spec.qmin, spec.qmax) == ("token", "affine", -128, 127)
        if self.delegate != "xnnpack" or not is_int8_per_token:
            return None
        grid = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        return ops.dequantize_per_token(ops.quantize_per_token(x, *grid, *limits), *grid, *limits, torch.float32)

    def constant(self, stored: Stored) -> Tensor:
        name, item, scalars = self.buffers[stored]
        codes = getattr(self.constants, name)
        if item.codes is None:
            return codes
        limits = (item.qmin, item.qmax, codes.dtype)
        if scalars is not None:
            return DEQUANTIZE(codes, *scalars, *limits)
        scale, zero_point = getattr(self.constants, f"{name}_scale"), getattr(self.constants, f"{name}_zero_point")
        if item.group is None:
            return ops.dequantize_per_channel(codes, scale, zero_point, item.axis, *limits)
        if (codes.ndim, item.axis) == (2, 1):
            return ops.dequantize_per_channel_group(codes, scale, zero_point, *limits, item.group, torch.float32)
        # That op takes only matrices whose groups lie along their rows.
        codes, scale, zero_point = (tensor.movedim(item.axis, -1) for tensor in (codes, scale, zero_point))
        rows = [tensor.flatten(0, -2) for tensor in (codes, scale, zero_point)]
        values = ops.dequantize_per_channel_group(*rows, *limits, item.group, torch.float32)
        return values.reshape(codes.shape).movedim(-1, item.axis)

    def needs_grid_before_clip(self, grid: ActivationGrid) -> bool:
        return self.delegate == "arm"


def program_of(request: Request) -> ExportedProgram:
    delegate, flat = request.simulation.config.target.delegate, request.flat
    traced = trace(request.simulation, flat, _Decomposed(delegate), request.dynamic_axes, request.in_float).module()
    graph = traced.graph
    rewrites.drop_checks(graph)
    if delegate == "arm":
        rewrites.means_to_pools(graph)
        rewrites.matmuls_to_bmm(graph)
    if delegate == "xnnpack":
        rewrites.look_up_codes(graph)
    rewrites.surround_with_pairs(graph)
    for node in graph.nodes:
        node.meta.pop("nn_module_stack", None)
    # A new module takes only the tensors that its graph reads, which leaves the float weights behind.
    module = fx.GraphModule(traced, graph)
    shapes = dynamic_shapes(flat, request.dynamic_axes)
    program = torch.export.export(module, tuple(flat.example), dynamic_shapes=shapes and shapes[0], strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    if delegate == "arm":
        rewrites.mark_for_arm(program.graph)
    return program


def input_shapes(program: ExportedProgram) -> list[list[int | None]]:
    names = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [[size if isinstance(size, int) else None for size in value.shape] for value in values]
