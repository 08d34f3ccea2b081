"""Runs a `.tflite` file in LiteRT's interpreter."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

from qat.export.runner import Runner
from qat.export.state import carrying


def load(path: Path) -> Runner:
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        for port, tensor in zip(inputs, tensors, strict=True):
            interpreter.set_tensor(port["index"], tensor.numpy().astype(port["dtype"], copy=False))
        interpreter.invoke()
        return [torch.as_tensor(interpreter.get_tensor(port["index"])) for port in outputs]

    runner = Runner(f"LiteRT {metadata.version('ai-edge-litert')}", run, [port["shape"].tolist() for port in inputs])
    return carrying(runner, path, *([port["name"] for port in ports] for ports in (inputs, outputs)))
