"""Small models, and a loop, for the tests of the methods."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.simulation.core import simulation_of

# Spelled out, so that the tests do not depend on what the presets turn on.
PLAIN = {"activation": {"bits": 8}, "weight": {"bits": 4, "mapping": "symmetric"}, "per_channel": True}
LEARNED = [f"{part}.learned=true" for part in ("activation", "weight")] + [
    "activation.observer=histogram",
    "weight.observer=mse",
]


def config(*overrides, **options):
    return qat.get_config(PLAIN, overrides=overrides, **options)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False),
            nn.BatchNorm2d(6),
            nn.ReLU(inplace=True),
            nn.Conv2d(6, 6, 1, bias=False),
            nn.BatchNorm2d(6),
        )
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.branch(x))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def mlp(*widths):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def images(count=3, seed=0):
    return list(torch.randn(count, 8, 2, 5, 5, generator=torch.Generator().manual_seed(seed)))


def calibrated(model, settings, batches):
    return qat.calibrate(qat.prepare(model, settings, batches[0]), batches)


def train(model, batches, optimizer=None, first_step=0):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    model.train()
    for step, x in enumerate(batches, first_step):
        torch.manual_seed(step)
        optimizer.zero_grad()
        output = model(x)
        F.cross_entropy(output, torch.arange(len(x)) % output.shape[1]).backward()
        optimizer.step()
        qat.step(model)
    return model


def scales(model):
    return {name: found.scale for name, found in simulation_of(model).quantizers.ranges().items()}
