"""Small models, some built to need one remedy each."""

import copy
from collections import OrderedDict

import torch
from torch import nn

import qat

# Stated in full, so that these tests do not move with the presets' tuning.
PLAIN = [
    "methods.rounding=nearest",
    "activation.observer=minmax",
    "activation.learned=false",
    "weight.observer=minmax",
    "weight.learned=false",
    "methods.equalize=false",
    "methods.correct_bias=false",
]


def config(name="a8w8", *overrides, **options):
    return qat.get_config(name, overrides=[*PLAIN, *overrides], **options)


def quantized(model, settings, batches):
    return qat.calibrate(qat.prepare(copy.deepcopy(model).eval(), settings, batches[0]), batches)


def mlp(depth=3, width=16):
    layers = OrderedDict()
    for index in range(depth):
        layers[f"fc{index}"] = nn.Linear(width, width)
        nn.init.kaiming_normal_(layers[f"fc{index}"].weight)
        if index < depth - 1:
            layers[f"relu{index}"] = nn.ReLU()
    return nn.Sequential(layers).eval()


def vectors(count=2, size=128, width=16):
    return [torch.randn(size, width) for _ in range(count)]


def uneven_channels():
    """14 of the 16 channels of `dw` are a thousand times smaller than the others, and `last` makes up for it."""
    dw, last = (nn.Conv2d(16, 16, 3, groups=16, bias=False) for _ in range(2))
    bn = nn.BatchNorm2d(16)
    with torch.no_grad():
        bn.weight[2:] = 1e-3
        last.weight[2:] *= 1e3
    return nn.Sequential(OrderedDict(dw=dw, bn=bn, act=nn.ReLU(), last=last)).eval()


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return x + self.fc(x).tanh() * 0.1


def row(report, site, tensor):
    (found,) = (row for row in report.sites if (row["site"], row["tensor"]) == (site, tensor))
    return found


def train(model, steps, size=lambda step: 1.0):
    model.train()
    for step in steps:
        model(torch.linspace(-1, 1, 16)[None] * size(step))
        qat.step(model)
    return model.eval()
