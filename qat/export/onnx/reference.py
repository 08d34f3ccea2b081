"""Runs an `.onnx` file in ONNX's reference evaluator. That is slow, but has the FLOAT4E2M1 that ONNX Runtime lacks."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from qat.export.runner import Runner

KEY = "qat.evaluator"  # in the metadata of a file that needs it


def is_needed(path: Path) -> bool:
    return KEY in ir.load(path, format="protobuf").metadata_props


def load(path: Path) -> Runner:
    from onnx.reference import ReferenceEvaluator

    model = onnx.load(path, format="protobuf")
    evaluator, inputs = ReferenceEvaluator(model), model.graph.input

    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {value.name: tensor.numpy() for value, tensor in zip(inputs, tensors, strict=True)}
        return [torch.tensor(output) for output in evaluator.run(None, feed)]

    shapes = [[axis.dim_value or None for axis in value.type.tensor_type.shape.dim] for value in inputs]
    return Runner(f"the reference evaluator of ONNX {onnx.__version__}", run, shapes)
