"""Measuring each phase's checkpoint. What the table shows is thus what a user gets by loading the file."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from torch import Tensor, nn

import qat
from qat.app.calls import Call, replay
from qat.app.job import Job, splits_of
from qat.app.scores import evaluate
from qat.export.signature import named_tensors
from qat.intercept.dataflow import PARAMETER, reachable
from qat.metrics import SQNR
from qat.simulation.core import simulation_of


def load_phase(job: Job, data: LightningDataModule, phase: str) -> LightningModule:
    module = job.module(data)
    qat.load(module, job.checkpoint(phase))
    return module.eval()


def measure(job: Job, module: LightningModule, data: LightningDataModule) -> dict[str, Any]:
    trainer = job.evaluator()
    figures: dict[str, Any] = {split: evaluate(job, trainer, module, data, split) for split in splits_of(module, data)}
    figures["size_bytes"] = stored_size(module)
    # Lightning hands the module back on the CPU.
    module.to(trainer.strategy.root_device).eval()
    return figures


def stored_size(module: nn.Module) -> int:
    """Bytes of the parameters: quantized ones at their bit width with scales and zero points, the rest as float32."""
    floats = {PARAMETER + name: 32 * parameter.numel() for name, parameter in module.named_parameters()}
    quantized = {}
    simulation = simulation_of(module)
    for site in simulation.plan.sites if simulation else ():
        assert simulation is not None
        for slot, index in site.weights.items():
            quantizer = simulation.plan.quantizers[index]
            weight, spec = quantizer.weight, quantizer.spec
            assert weight is not None
            per_range = spec.scale_bits + spec.bits * (spec.mapping == "affine")
            bits = spec.bits * math.prod(weight.layout.shape) + per_range * math.prod(weight.scale_shape)
            quantized[weight.tensor or index] = bits
            # A computed weight, as with LoRA or weight norm, is stored in place of the parameters that it is made of.
            for source in reachable(simulation.flow.nodes[site.node].operands[slot].sources, simulation.flow.sources):
                floats.pop(source, None)
    return math.ceil((sum(floats.values()) + sum(quantized.values())) / 8)


class Reference:
    """The outputs of the float model, as it was before any quantization, on a few validation steps."""

    def __init__(self, module: nn.Module, steps: list[list[Call]]) -> None:
        self.steps = steps
        self.outputs = list(self._run(module))

    @torch.no_grad()
    def _run(self, module: nn.Module) -> Iterator[list[Tensor]]:
        for calls in self.steps:
            yield [tensor.cpu() for tensor in tensors_in(replay(module, calls))]

    def sqnr(self, module: nn.Module) -> float:
        metric = SQNR()
        for outputs, exact in zip(self._run(module), self.outputs, strict=True):
            for preds, target in zip(outputs, exact, strict=False):
                if target.is_floating_point() and preds.shape == target.shape:
                    metric.update(preds, target)
        return float(metric.compute()) if metric.update_count else math.nan


def tensors_in(structure: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(structure)]
