"""`.pt2`: an ExportedProgram with `quantized_decomposed` ops, in the form that ExecuTorch's backends take."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from qat.config import QuantConfig, Spec
from qat.export.executorch import arm, rewrites, xnnpack
from qat.export.executorch.rewrites import DEQUANTIZE, QUANTIZE
from qat.export.file_format import GraphFormat, Request, Written
from qat.export.runner import Runner
from qat.export.signature import FlatModel
from qat.export.spellings import Table
from qat.export.stored import Stored
from qat.export.tracing import Emitter, dynamic_shapes, trace
from qat.simulation.deployed import ActivationGrid
from qat.torch_private import quantized_decomposed, tree_leaves

ops = quantized_decomposed()


class Pt2(GraphFormat):
    runtime = "PyTorch"

    def integer_type(self, config: QuantConfig, grid: ActivationGrid) -> tuple[torch.dtype, int]:
        return dtype_of(grid.qmin, grid.qmax), 0

    def write(self, request: Request) -> Written:
        program = program_of(request)
        # The file keeps an example, which may be somebody's private data.
        program.example_inputs = (tuple(map(torch.zeros_like, program.example_inputs[0])), {})
        with request.path.open("wb") as file:
            torch.export.save(program, file)
        return Written()

    def load(self, path: Path) -> Runner:
        with path.open("rb") as file:
            program = torch.export.load(file)
        module = program.module()
        run = torch.no_grad()(lambda tensors: [output.clone() for output in tree_leaves(module(*tensors))])
        return Runner(f"PyTorch {torch.__version__}", run, input_shapes(program))


def dtype_of(qmin: int, qmax: int) -> torch.dtype:
    candidates = (torch.int8, torch.uint8, torch.int16, torch.int32)
    return next(dtype for dtype in candidates if torch.iinfo(dtype).min <= qmin and qmax <= torch.iinfo(dtype).max)


class Decomposed(Emitter):
    def __init__(self, delegate: str | None) -> None:
        self.delegate = delegate
        self.largest_rescale = xnnpack.LARGEST_RESCALE if delegate == "xnnpack" else None
        self.buffers: dict[Stored, tuple[str, Stored, tuple[float, int] | None]] = {}

    def start(self, stored: list[Stored], constants: nn.Module) -> None:
        self.constants = constants
        for original in stored:
            item, name = original.unshifted(), re.sub(r"\W", "_", original.name)
            while hasattr(constants, name):
                name += "_"
            if item.is_int32 and self.delegate == "xnnpack":
                # XNNPACK delegates only layers with a float bias, and finds these codes again by dividing.
                item = Stored(item.name, item.dequantized())
            tensors = {name: item.value if item.codes is None else item.codes.to(dtype_of(item.qmin, item.qmax))}
            if item.axis is not None:
                tensors.update({f"{name}_scale": item.scale, f"{name}_zero_point": item.zero_point.long()})
            for key, tensor in tensors.items():
                constants.register_buffer(key, tensor.clone())
            scalars = (float(item.scale), int(item.zero_point)) if item.axis is None else None
            self.buffers[original] = name, item, scalars

    def activation(self, x: Tensor, grid: ActivationGrid, label: str | None) -> Tensor:
        parameters = (grid.scale, grid.zero_point, grid.qmin, grid.qmax, dtype_of(grid.qmin, grid.qmax))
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

    def spellings(self, graph: fx.Graph) -> Table:
        return super().spellings(graph) if self.delegate else {}

    def needs_grid_before_clip(self, grid: ActivationGrid) -> bool:
        return self.delegate == "arm"


class _Stateful(nn.Module):
    """Keeps in buffers the state that a graph takes and gives last."""

    def __init__(self, graph: fx.GraphModule, flat: FlatModel) -> None:
        super().__init__()
        self.step, self.names = graph, flat.parted(flat.input_names)[1]
        for name, first in zip(self.names, flat.parted(flat.example)[1], strict=True):
            self.register_buffer(name, first.clone())

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        buffers = [self.get_buffer(name) for name in self.names]
        outputs = self.step(*tensors, *buffers)
        own, state = outputs[: -len(buffers)], outputs[-len(buffers) :]
        for buffer, value in zip(buffers, state, strict=True):
            buffer.copy_(value)
        return own[0] if len(own) == 1 else own


def program_of(request: Request) -> ExportedProgram:
    delegate, flat = request.simulation.config.target.delegate, request.flat
    traced = trace(request, Decomposed(delegate)).module()
    graph = traced.graph
    rewrites.drop_checks(graph)
    if delegate is not None:
        rewrites.pad_explicitly(graph)
        rewrites.look_up_codes(graph)
        rewrites.norms_to_products(graph)
        (arm if delegate == "arm" else xnnpack).rewrite(graph)
    rewrites.surround_with_pairs(graph)
    example = rewrites.take_and_give_codes(graph, flat)
    for node in graph.nodes:
        node.meta.pop("nn_module_stack", None)
    # A new module takes only the tensors that its graph reads, which leaves the float weights behind.
    module: nn.Module = fx.GraphModule(traced, graph)
    shapes = dynamic_shapes(flat, request.dynamic_axes)
    shapes = shapes and shapes[0]
    if flat.state:
        module, example = _Stateful(module, flat), flat.parted(example)[0]  # type: ignore[arg-type]
        shapes = shapes and (tuple(flat.parted(shapes)[0]),)
    program = torch.export.export(module, tuple(example), dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    if delegate == "arm":
        arm.mark(program.graph)
    return program


def input_shapes(program: ExportedProgram) -> list[list[int | None]]:
    names = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [[size if isinstance(size, int) else None for size in value.shape] for value in values]
