"""`.pte`: lowered by ExecuTorch for XNNPACK, or for Arm's Ethos-U through TOSA and Vela."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from qat.config import QuantConfig
from qat.errors import QatError
from qat.export.executorch import pt2, rewrites, tosa
from qat.export.failures import explained
from qat.export.file_format import Request, Written
from qat.export.formats import require
from qat.export.options import AskedAxes
from qat.export.runner import Runner
from qat.export.signature import STATE

DEFAULT_ACCELERATOR = "ethos-u85-256"
_DYNAMIC = "dynamic_axes"  # a method of the file, which gives the input and the axis of each


class Pte(pt2.Pt2):
    runtime = "ExecuTorch"

    def check(self, config: QuantConfig) -> None:
        super().check(config)
        if config.target.delegate is None:
            raise QatError(
                f"A .pte file is lowered for a delegate, and the target '{config.target.name}' names none. Train "
                "with target=xnnpack or target=arm, or export .pt2 and lower that with your vendor's tools."
            )
        if _is_for_arm(config):
            require(("ethosu", "tosa_serializer", "tosa_reference_model"), "arm", "Lowering for Arm")

    def check_options(self, config: QuantConfig, dynamic_axes: AskedAxes | None, accelerator: str | None) -> None:
        if not _is_for_arm(config):
            super().check_options(config, dynamic_axes, accelerator)
        if dynamic_axes and _is_for_arm(config):
            raise QatError("An Ethos-U has the shapes of the example inputs, so its file takes no dynamic_axes.")
        for name, axes in (dynamic_axes or {}).items():
            if not isinstance(axes, Mapping):
                raise QatError(
                    "A .pte file plans its memory ahead, so each of its dynamic_axes needs a largest size, as in "
                    f"{{'{name}': {{0: 8}}}}."
                )

    def write(self, request: Request) -> Written:
        import executorch.kernels.quantized  # noqa: F401  (the Q and DQ ops that stay outside a delegate)

        for_arm = _is_for_arm(request.simulation.config)
        what = (request.accelerator or DEFAULT_ACCELERATOR) if for_arm else "XNNPACK"
        program = pt2.program_of(request)
        float_layers = rewrites.float_layers(program)
        with explained(f"ExecuTorch cannot lower it for {what}"), ExitStack() as stack:
            graphs = stack.enter_context(tosa.kept()) if for_arm else {}
            lowered = _lower(program, _ethos_u(request) if for_arm else _xnnpack(), _dynamic_axes(program))
            module = lowered.exported_program().graph_module
            undelegated = tuple(f"{name} ({count}×)" for name, count in _work(module.graph).items())
            delegates = [
                getattr(module, node.args[0].target) for node in module.graph.nodes if rewrites.is_delegate(node)
            ]
            if not any(_work(delegate.original_module.graph) for delegate in delegates):
                left = ", ".join(undelegated)
                raise QatError(f"Nothing was delegated to {what}, so no file was written. Left: {left}.")
            runner = tosa.runner(lowered.exported_program(), graphs, pt2.input_shapes(program)) if for_arm else None
            data = lowered.to_executorch(_backend_config(request)).buffer
        request.path.write_bytes(data)
        return Written(undelegated=undelegated, float_layers=float_layers, runner=runner)

    def load(self, path: Path) -> Runner:
        import executorch.kernels.quantized  # noqa: F401
        from executorch.runtime import Runtime

        data = path.read_bytes()
        if b"EthosUBackend" in data:
            raise QatError(
                f"{path} holds code for an Ethos-U NPU. qat.export(verify=...) runs its TOSA graph on a CPU."
            )
        program = Runtime.get().load_program(data)
        method, meta = program.load_method("forward"), program.metadata("forward")
        shapes = [list(meta.input_tensor_meta(index).sizes()) for index in range(meta.num_inputs())]
        if _DYNAMIC in program.method_names:
            for index, axis in program.load_method(_DYNAMIC).execute([])[0].tolist():
                shapes[index][axis] = range(1, shapes[index][axis] + 1)
        # The method reads from the program and its bytes without owning them, so the runner must keep them alive.
        return Runner("ExecuTorch", partial(_execute, method, (program, data)), shapes)

    def is_timed(self, config: QuantConfig) -> bool:
        return not _is_for_arm(config)


def _is_for_arm(config: QuantConfig) -> bool:
    return config.target.delegate == "arm"


def _xnnpack() -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


def _ethos_u(request: Request) -> Any:
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner

    return EthosUPartitioner(EthosUCompileSpec(request.accelerator or DEFAULT_ACCELERATOR))


def _dynamic_axes(program: ExportedProgram) -> dict[str, Tensor] | None:
    shapes = pt2.input_shapes(program)
    axes = [(index, axis) for index, shape in enumerate(shapes) for axis, size in enumerate(shape) if size is None]
    return {_DYNAMIC: torch.tensor(axes)} if axes else None


def _backend_config(request: Request) -> Any:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    # By default, a buffer that the model writes starts with whatever its memory holds.
    return ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([STATE])] if request.flat.state else [])


def _lower(program: ExportedProgram, partitioner: Any, methods: dict[str, Tensor] | None = None) -> Any:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    # The check knows only core ATen ops, and would refuse the Q and DQ ops.
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(
        program, partitioner=[partitioner], compile_config=config, constant_methods=methods
    )


def _work(graph: fx.Graph) -> Counter[str]:
    """How often each op runs in a graph, leaving out delegates and the conversions to and from integers."""
    calls = [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
    names = [getattr(node.target, "__name__", "") for node in calls if not rewrites.is_delegate(node)]
    return Counter(name.removesuffix(".default") for name in names if not name.startswith("quantized_decomposed"))


def _execute(method: Any, owners: object, tensors: list[Tensor]) -> list[Tensor]:
    return [output.clone() for output in method.execute(tensors)]
