"""Vela's command stream needs an NPU, so a file for Arm is checked on the TOSA graphs that Vela was given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from qat.export.executorch.rewrites import is_delegate
from qat.export.runner import Runner, Shape
from qat.torch_private import tree_leaves


@contextmanager
def kept() -> Iterator[dict[bytes, bytes]]:
    """The graph of each command stream that is compiled inside. To lower the model again would take as long."""
    from executorch.backends.arm.ethosu import backend

    graphs, original = {}, backend.vela_compile

    def vela_compile(graph: bytes, *args: Any, **kwargs: Any) -> Any:
        result = original(graph, *args, **kwargs)
        graphs[result.processed_bytes] = graph
        return result

    with patch.object(backend, "vela_compile", vela_compile):
        yield graphs


class _Interpreter(fx.Interpreter):
    """Runs each delegate in the TOSA reference model, and what is left in PyTorch."""

    def __init__(self, module: fx.GraphModule, graphs: Mapping[bytes, bytes]) -> None:
        super().__init__(module)
        self.graphs, self.extra_traceback = graphs, False

    def run_node(self, node: fx.Node) -> Any:
        import tosa_reference_model as reference

        if not is_delegate(node):
            return super().run_node(node)
        (delegate, *inputs), _ = self.fetch_args_kwargs_from_env(node)
        outputs, status = reference.run(self.graphs[delegate.processed_bytes], [x.contiguous().numpy() for x in inputs])
        if status != reference.GraphStatus.TOSA_VALID:
            raise ValueError(f"It rejects the lowered graph: {status}")
        expected = tree_leaves(node.meta["val"])
        return [torch.from_numpy(output).reshape(like.shape) for output, like in zip(outputs, expected, strict=True)]


def runner(program: ExportedProgram, graphs: Mapping[bytes, bytes], shapes: Sequence[Shape]) -> Runner:
    interpreter = _Interpreter(program.module(), graphs)

    @torch.no_grad()
    def run(tensors: list[Tensor]) -> list[Tensor]:
        return tree_leaves(interpreter.run(*tensors))

    return Runner("the TOSA reference model", run, shapes)
