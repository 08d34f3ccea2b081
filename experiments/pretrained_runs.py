"""How `pretrained.py` calibrates and trains a model."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from pretrained_models import Inputs, Task
from torch import Tensor, nn

import qat

BATCH, CALIBRATION = 32, 512
DISTIL = ("methods.distill=1", "methods.distill_blocks=10")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batches(inputs: Inputs, size: int, count: int | None = None, device: str = "cpu") -> list[Inputs]:
    return list(zip(*(part[:count].to(device).split(size) for part in inputs), strict=True))


def divergence(logits: Tensor, exact: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True)


class Distillation(lightning.LightningModule):
    """Trains on the float model's predictions and blocks, with dropout off and BatchNorm's statistics fixed."""

    def __init__(self, task: Task, steps: int, rate: float) -> None:
        super().__init__()
        self.net, self.steps, self.rate = copy.deepcopy(task.model), steps, rate

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(*inputs)

    def training_step(self, batch: Inputs) -> Tensor:
        return qat.methods.distillation_loss(self.net, tuple(batch))

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.net.parameters(), self.rate, fused=True)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


class Shuffled:
    def __init__(self, task: Task, steps: int) -> None:
        self.inputs, self.augment, self.steps = [part.to(DEVICE) for part in task.train], task.augment, steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Inputs]:
        for _ in range(self.steps):
            rows = torch.randperm(len(self.inputs[0]), device=DEVICE)[:BATCH]
            yield self.augment(tuple(part[rows] for part in self.inputs))


def calibrate(task: Task, config: qat.QuantConfig) -> nn.Module:
    data = batches(task.train, BATCH, CALIBRATION, DEVICE)
    return qat.calibrate(qat.prepare(copy.deepcopy(task.model).to(DEVICE), config, data[0]), data)


def distil(module: Distillation, task: Task, config: qat.QuantConfig, precision: Any = None) -> nn.Module:
    """The config's paths begin with `net`. The callback calibrates the module, unless that has been done."""
    callback = qat.QuantizationAwareTraining(config, calibration_data=batches(task.train, BATCH, CALIBRATION))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_steps=module.steps, devices=1, precision=precision, callbacks=[callback], **quiet)
    trainer.fit(module, Shuffled(task, module.steps))
    return module.net
