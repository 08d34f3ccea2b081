"""The pretrained models and the data that `pretrained.py` measures."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 64
HELD_OUT = 256

Inputs = tuple[Tensor, ...]


class Task(NamedTuple):
    model: nn.Module  # from tensors by position to logits
    train: Inputs
    test: Inputs
    labels: Tensor | None
    augment: Callable[[Inputs], Inputs] = lambda batch: batch


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        return (self.net(values) if mask is None else self.net(values, attention_mask=mask)).logits


def photos(folder: Path, mean: tuple[float, ...], deviation: tuple[float, ...]) -> tuple[Tensor, list[Path]]:
    steps = [v2.ToImage(), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, deviation)]
    files = sorted(folder.iterdir())
    return torch.stack([v2.Compose(steps)(Image.open(file).convert("RGB")) for file in files]), files


def _crop_and_flip(batch: Inputs) -> Inputs:
    return (v2.RandomHorizontalFlip()(v2.RandomResizedCrop(224, scale=(0.5, 1.0))(batch[0])),)


def _vision(model: nn.Module, args: argparse.Namespace, mean: tuple[float, ...], deviation: tuple[float, ...]) -> Task:
    (train, _), (test, files) = (photos(args.photos / part, mean, deviation) for part in ("train", "test"))
    return Task(model, (train,), (test,), torch.tensor([int(file.stem) for file in files]), _crop_and_flip)


def _timm(name: str, args: argparse.Namespace, pretrained: bool = True) -> Task:
    model = timm.create_model(name, pretrained=pretrained)
    return _vision(model, args, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def _lite0(args: argparse.Namespace) -> Task:
    task = _timm("tf_efficientnet_lite0", args, pretrained=args.lite0_weights is None)
    if args.lite0_weights is not None:
        tensors = torch.load(args.lite0_weights).values()
        task.model.load_state_dict(dict(zip(task.model.state_dict(), tensors, strict=True)))
    return task


def _vit(args: argparse.Namespace) -> Task:
    net = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return _vision(_Logits(net), args, (0.5,) * 3, (0.5,) * 3)


def _distilbert(args: argparse.Namespace) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)

    def read(name: str) -> tuple[Inputs, Tensor]:
        rows = [line.rpartition("\t") for line in (args.sst2 / name).read_text(encoding="utf-8").splitlines()]
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        tokens = tokenizer([row[0] for row in rows], **options)
        return (tokens["input_ids"], tokens["attention_mask"]), torch.tensor([int(row[2]) for row in rows])

    net = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return Task(_Logits(net), read("train.tsv")[0], *read("dev.tsv"))


PRETRAINED: dict[str, Callable[[argparse.Namespace], Task]] = {
    "resnet18": lambda args: _timm("resnet18.a1_in1k", args),
    "lite0": _lite0,
    "distilbert": _distilbert,
    "vit": _vit,
}
# Time does not depend on the weights' values, so these have random ones.
TIMED_ONLY: dict[str, Callable[[argparse.Namespace], Task]] = {
    "mobilenet_v2": lambda args: _timm("mobilenetv2_100", args, pretrained=False),
    "mobilenet_v3": lambda args: _timm("mobilenetv3_small_100", args, pretrained=False),
}


def load(name: str, args: argparse.Namespace) -> Task:
    """With `args.held_out`, a part of the training inputs stands in for the test set. Settings are chosen on that."""
    torch.manual_seed(0)
    task = {**PRETRAINED, **TIMED_ONLY}[name](args)
    task.model.eval()
    order = torch.randperm(len(task.train[0]), generator=torch.Generator().manual_seed(0))
    if not args.held_out:
        return task._replace(train=tuple(part[order] for part in task.train))
    train, test = (tuple(part[rows] for part in task.train) for rows in (order[:-HELD_OUT], order[-HELD_OUT:]))
    return task._replace(train=train, test=test, labels=None)


def reordered(task: Task, seed: int) -> Task:
    """The seed orders the training inputs, and so chooses those that calibrate."""
    torch.manual_seed(seed)
    order = torch.randperm(len(task.train[0]))
    return task._replace(train=tuple(part[order] for part in task.train))
