"""The networks, data and training runs behind `accuracy.py`."""

from __future__ import annotations

import functools
import json
import logging
import math
import multiprocessing
import time
import warnings
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import qat
from qat.files import atomic_path
from qat.tasks.data import FashionMNIST
from qat.tasks.models import DepthwiseNet, torchvision_model


def small_resnet() -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    def halving(inputs: int, outputs: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        return BasicBlock(inputs, outputs, 2, shortcut)

    stem = nn.Conv2d(1, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, halving(12, 16), halving(16, 32), *head)


def inverted_residuals() -> nn.Module:
    from torchvision.models import MobileNetV2

    stages = [[1, 16, 1, 1], [4, 32, 2, 2], [4, 64, 2, 2]]  # expansion, channels, blocks, stride
    network = MobileNetV2(10, width_mult=0.5, inverted_residual_setting=stages, dropout=0.0)
    network.features[0][0] = nn.Conv2d(1, 16, 3, 2, 1, bias=False)
    return network


class SmallViT(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.positions = nn.Parameter(torch.randn(16, width) * 0.02)
        options: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.layers(tokens)).mean(1))


def for_small_images(name: str) -> nn.Module:
    """A torchvision classifier whose first convolution has stride 1."""
    network = torchvision_model(name, num_classes=10, in_channels=1)
    next(module for module in network.modules() if isinstance(module, nn.Conv2d)).stride = (1, 1)
    return network


NETWORKS = {
    "depthwise": DepthwiseNet,
    "inverted": inverted_residuals,
    "resnet6": small_resnet,
    "vit": SmallViT,
    "resnet18": functools.partial(for_small_images, "resnet18"),
    "mobilenet_v2": functools.partial(for_small_images, "mobilenet_v2"),
}


# Every op is rounded, as on an NPU, and nothing but the method under test makes up for it.
HARDEST = ("placement=every_op", "weight.mapping=affine", "methods.correct_bias=false")


@dataclass(frozen=True)
class Run:
    """Adam with cosine decay on Fashion-MNIST. With 0 steps, the weights are only calibrated and scored."""

    network: str
    weights: str | None = None  # a safetensors file to start from
    precision: str = "float"
    overrides: tuple[str, ...] = ()
    seed: int = 0
    steps: int = 300
    batch_size: int = 32
    lr: float = 1e-3
    augment: bool = False
    device: str = "cpu"
    splits: tuple[str, ...] = ("val",)
    save_to: str | None = None

    def config(self) -> qat.QuantConfig:
        return qat.get_config(self.precision, overrides=[*HARDEST, *self.overrides])

    def key(self) -> str:
        """Runs with the same key give the same result, however their configs were spelled."""
        weights = self.weights and Path(self.weights).name
        recipe = {**asdict(self), "weights": weights, "precision": None, "overrides": None, "save_to": None}
        return json.dumps([recipe, {**self.config().to_dict(), "name": None}], sort_keys=True)


@functools.cache
def fashion_mnist(root: str, device: str) -> dict[str, tuple[Tensor, Tensor]]:
    """55,000 images to train on, 5,000 to validate on, and the official 10,000 to test on."""
    data = FashionMNIST(root)
    data.prepare_data()
    parts = zip(("train", "val", "test"), data.read(), strict=True)
    return {split: (images.to(device), labels.to(device)) for split, (images, labels) in parts}


def normalized(images: Tensor) -> Tensor:
    return (images / 255 - 0.286) / 0.353


class Launches(Dataset):
    """A run's training batches, made on the device that holds the images."""

    def __init__(self, images: Tensor, labels: Tensor, run: Run, count: int) -> None:
        self.images, self.labels, self.augment = images, labels, run.augment
        generator, needed = torch.Generator().manual_seed(run.seed), count * run.batch_size
        epochs = [torch.randperm(len(labels), generator=generator) for _ in range(math.ceil(needed / len(labels)))]
        self.order = torch.cat(epochs)[:needed].view(count, -1).to(labels.device)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images = self.images[self.order[index]]
        if self.augment:  # shifts of up to two pixels, and flips
            count, device = len(images), images.device
            rows, columns = torch.randint(5, (2, count, 1), device=device) + torch.arange(28, device=device)
            columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
            which = torch.arange(count, device=device)[:, None, None]
            images = F.pad(images[:, 0], (2, 2, 2, 2))[which, rows[:, :, None], columns[:, None, :]][:, None]
        return normalized(images), self.labels[self.order[index]]


class Task(lightning.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.net = run, NETWORKS[run.network]()
        if run.weights is not None:
            self.net.load_state_dict(load_file(run.weights))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.run.lr, fused=self.run.device == "cuda")
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.run.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def perform(run: Run, data_root: str) -> dict[str, float]:
    """Accuracy in percent and loss on each of the run's splits. Scoring is in float32, after the last step."""
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    started, config, data = time.perf_counter(), run.config(), fashion_mnist(data_root, run.device)
    torch.manual_seed(run.seed)
    task = Task(run).to(run.device, memory_format=torch.channels_last if run.device == "cuda" else None)
    batches = Launches(*data["train"], run, run.steps or config.schedule.calibration_batches)
    if run.steps:
        trainer = lightning.Trainer(
            accelerator=run.device,
            devices=1,
            precision="bf16-mixed" if run.device == "cuda" else "32-true",
            max_epochs=1,
            callbacks=[qat.QuantizationAwareTraining(config, capture=run.device == "cuda")],
            barebones=True,
        )
        trainer.fit(task, DataLoader(batches, batch_size=None))
    elif config.enabled:
        images = [batches[index][0] for index in range(len(batches))]
        qat.calibrate(qat.prepare(task, config, images[0], forward=task.net), images, forward=task.net)

    result = qat.methods.statistics(task)
    task.to(run.device).eval()
    for split in run.splits:
        images, labels = data[split]
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = torch.cat([task.net(normalized(part)) for part in images.split(250 if images.is_cpu else 2500)])
        result[split] = 100 * (logits.argmax(1) == labels).double().mean().item()
        result[f"{split}_loss"] = F.cross_entropy(logits, labels).item()
    if run.save_to is not None:
        with atomic_path(run.save_to) as path:
            save_file({name: value.cpu().contiguous() for name, value in task.net.state_dict().items()}, path)
    return {**result, "seconds": time.perf_counter() - started}


class Results:
    """Performs runs in parallel processes, and appends each result to a file, from which a later call resumes."""

    def __init__(self, path: Path, data_root: str, jobs: int) -> None:
        self.path, self.data_root, self.jobs = path, data_root, jobs
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_text().splitlines() if path.exists() else []
        self.done = {row["key"]: row["result"] for row in map(json.loads, lines)}

    def __getitem__(self, run: Run) -> dict[str, float]:
        return self.done[run.key()]

    def complete(self, runs: Iterable[Run], again: bool = False) -> None:
        missing = {key: run for run in runs if (key := run.key()) not in self.done or again}
        if not missing:
            return
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["__main__", __name__])
        with ProcessPoolExecutor(self.jobs, context) as pool:
            futures = {pool.submit(perform, run, self.data_root): key for key, run in missing.items()}
            for future in as_completed(futures):
                key, run = futures[future], missing[futures[future]]
                self.done[key] = result = future.result()
                with self.path.open("a") as file:
                    file.write(json.dumps({"run": asdict(run), "result": result, "key": key}) + "\n")
                scores = " ".join(f"{name}={value:.4g}" for name, value in result.items())
                logging.getLogger("accuracy").info(
                    "%s %s %s seed=%d: %s", run.network, run.precision, " ".join(run.overrides), run.seed, scores
                )
