"""`.tflite`: converted by LiteRT's own `litert-torch`, from a graph of `quantized_decomposed` ops."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.export.executorch import rewrites
from qat.export.executorch.pt2 import Decomposed, ops
from qat.export.executorch.rewrites import DEQUANTIZE, QUANTIZE, aten
from qat.export.failures import explained
from qat.export.file_format import GraphFormat, Request, Written, all_specs
from qat.export.litert import flatbuffer, runtime
from qat.export.options import AskedAxes
from qat.export.runner import Runner
from qat.export.state import save_first_state
from qat.export.tracing import trace
from qat.simulation.deployed import ActivationGrid


class Tflite(GraphFormat):
    runtime = "LiteRT"

    def check(self, config: QuantConfig) -> None:
        super().check(config)
        if config.enabled and config.target.runtime != "litert":
            raise QatError(
                f"A .tflite file needs the grids of LiteRT's kernels, which the target '{config.target.name}' does "
                "not ask for. Train with target=litert."
            )
        for part, spec in all_specs(config):
            if spec.group_size or spec.dynamic or spec.bits > 8:
                raise QatError(f"A .tflite file holds no {part} that is in groups, dynamic, or beyond 8 bits.")

    def check_options(self, config: QuantConfig, dynamic_axes: AskedAxes | None, accelerator: str | None) -> None:
        super().check_options(config, dynamic_axes, accelerator)
        if dynamic_axes:
            raise QatError("A .tflite file has the shapes of the example inputs, and takes no dynamic_axes.")

    def integer_type(self, config: QuantConfig, grid: ActivationGrid) -> tuple[torch.dtype, int]:
        return torch.int8, 0

    def write(self, request: Request) -> Written:
        flat = request.flat
        traced = trace(request, Decomposed("xnnpack")).module()  # whose kernels LiteRT runs on a CPU
        rewrites.drop_checks(traced.graph)
        rewrites.pad_explicitly(traced.graph)
        rewrites.look_up_codes(traced.graph)
        rewrites.surround_with_pairs(traced.graph)
        _weights_in_float(traced.graph)
        _gates_in_integers(traced.graph)
        with explained("litert-torch cannot convert it"):
            model = flatbuffer.parse(_convert(fx.GraphModule(traced, traced.graph), flat.example))
        flatbuffer.name_ends(model, flat.input_names, flat.output_names)
        types = zip(
            flat.input_names + flat.output_names, [x.dtype for x in flat.example] + flat.output_types, strict=True
        )
        flatbuffer.take_and_give_floats(model, {name for name, own in types if own.is_floating_point} - set(flat.grids))
        if any(weight.spec.bits <= 4 for weight in request.simulation.quantizers.weights):
            flatbuffer.pack_nibbles(model)
        if request.integer_io and (left := flatbuffer.float_ops(model)):
            message = f"{request.path.name} takes and gives integers, but these of its ops run in float"
            warnings.warn(f"{message}: {', '.join(left)}. A chip without floats cannot run it.", QatWarning, 2)
        flatbuffer.save(model, request.path)
        return Written(save_first_state(flat, request.path), float_layers=flatbuffer.float_layers(model))

    def load(self, path: Path) -> Runner:
        return runtime.load(path)

    def is_timed(self, config: QuantConfig) -> bool:
        return True


def _weights_in_float(graph: fx.Graph) -> None:
    """The converter takes each weight as floats with a Q and a DQ after them, and finds the codes again."""
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if (grid := rewrites.stored_grid(node)) is None:
            continue
        values = (rewrites.value_of(node.all_input_nodes[0]) - grid[1]).float() * grid[0]
        settings = *node.args[1:-3], -127, 127, torch.int8
        with graph.inserting_before(node):
            quantize = QUANTIZE if node.target is DEQUANTIZE else ops.quantize_per_channel.default
            node.args = graph.call_function(quantize, (rewrites.constant(graph, values), *settings)), *settings
    graph.eliminate_dead_code()


def _gates_in_integers(graph: fx.Graph) -> None:
    """The converter would split SiLU and hardsigmoid into ops with no grid between them, and so run those in float."""

    def rounded(value: fx.Node, scale: float, zero_point: int) -> fx.Node:
        grid = scale, zero_point, -128, 127, torch.int8
        return graph.call_function(DEQUANTIZE, (graph.call_function(QUANTIZE, (value, *grid)), *grid))

    def number(value: float) -> fx.Node:
        return rounded(rewrites.constant(graph, torch.tensor([value])), value / 255, -128)

    for node in [node for node in graph.nodes if node.target in (aten.silu.default, aten.hardsigmoid.default)]:
        x = node.all_input_nodes[0]
        if x.target is not DEQUANTIZE or any(user.target is not QUANTIZE for user in node.users):
            continue
        with graph.inserting_before(node):
            if node.target is aten.silu.default:
                gate = rounded(graph.call_function(aten.sigmoid.default, (x,)), 1 / 256, -128)
                result = graph.call_function(aten.mul.Tensor, (x, gate))
            else:  # the grid from 0 to 6 does the clipping
                clipped = rounded(graph.call_function(aten.add.Tensor, (x, number(3.0))), 6 / 255, -128)
                result = graph.call_function(aten.mul.Tensor, (clipped, number(1 / 6)))
        rewrites.replace(node, result)


def _convert(module: nn.Module, example: list[Tensor]) -> bytes:
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer
    from litert_torch.quantize.quant_config import QuantConfig as Scheme

    # Only the kind of scheme is read. Without one, the converter writes float layers between the quantizers.
    quantizer = pt2e_quantizer.PT2EQuantizer().set_global(pt2e_quantizer.get_symmetric_quantization_config())
    converted = litert_torch.convert(module.eval(), tuple(example), quant_config=Scheme(pt2e_quantizer=quantizer))
    return converted.model_content()
