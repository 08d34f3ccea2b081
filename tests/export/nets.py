"""Small nets for scikit-learn's digits, and what their exports are compared with."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat
from qat.simulation.core import simulation_of


class Residual(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.relu, self.pool, self.head = nn.ReLU(inplace), nn.MaxPool2d(2), nn.Linear(128, 10)

    def forward(self, image):
        x = self.stem(image)
        return self.head(self.pool(self.relu(x + self.body(x))).flatten(1))


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(data.target)


def held_out(count=256):
    return digits()[0][-count:]


def train(model, count, rate, quantized=False):
    images, labels = digits()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model.train()
    for step in range(count):
        rows = (torch.arange(64) + 64 * step) % 1500
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        if quantized:
            qat.step(model)
    return model.eval()


@cache
def _float():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return train(Residual(), 80, 1e-2)


def float_net(inplace=False):
    model = Residual(inplace).eval()
    model.load_state_dict(_float().state_dict())
    return model


def calibrated(model, precision, x=None, target=None, overrides=()):
    x = digits()[0][:256] if x is None else x
    qat.prepare(model.eval(), qat.get_config(precision, target=target, overrides=overrides), x)
    return qat.calibrate(model, [x])


@cache
def _trained(precision, target, overrides):
    return train(calibrated(float_net(), precision, None, target, overrides), 10, 1e-3, quantized=True)


def trained(precision, target="onnx", *overrides):
    """After float training, calibration and a few steps of QAT."""
    return copy.deepcopy(_trained(precision, target, overrides))


class Mobile(nn.Module):
    """What phone-sized nets are made of: depthwise convs, ReLU6, hardswish, a gate, a concatenation, global pooling."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(inplace=True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 10))

    def forward(self, image):
        x = self.stem(image)
        y = self.depthwise(x)
        return self.head(torch.cat([x, y * self.gate(y)], 1).mean((2, 3)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
        self.head = nn.Linear(16, 10)

    def forward(self, image):
        return self.head(self.layer(self.embed(image[:, 0]))[:, 0])


def steps(model, x, deployed, output):
    """The largest gap between eval mode and a runtime's result, in steps of the named quantizer.

    Where that result stays in float, a step is what an activation's grid would have if it covered the result.
    """
    with torch.no_grad():
        expected, simulation = model(x), simulation_of(model)
    spec = simulation.config.output_activation
    span = expected.max().clamp(min=0) - expected.min().clamp(max=0)
    step = (
        simulation.quantizers.ranges()[output].scale
        if output in simulation.quantizers.ranges()
        else span / (spec.qmax - spec.qmin)
    )
    return round(float((expected - deployed).abs().max() / step))


def training_codes(model):
    """The weights that a training pass of `Residual` hands to PyTorch, in steps of their scale."""
    used = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.convolution.default:
                used.append(args[1].detach().clone())
            elif function is torch.ops.aten.addmm.default:
                used.append(args[2].detach().t().clone())
            return function(*args, **(kwargs or {}))

    twin = copy.deepcopy(model).train()
    ranges = simulation_of(twin).quantizers.ranges()
    with Spy():
        twin(held_out(4))
    signs = [twin.stem[1].weight.sign(), twin.body[1].weight.sign(), torch.ones(10)]  # folding flips those channels
    codes = {}
    for name, weight, sign in zip(("stem.0.weight", "body.0.weight", "head.weight"), used, signs, strict=True):
        scale = (ranges[name].scale.flatten() * sign.detach()).view(-1, *[1] * (weight.ndim - 1))
        codes[name] = (weight.double() / scale).round()
    return codes
