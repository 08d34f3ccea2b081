"""What the graph tests share."""

import torch
from torch import nn

import qat
from qat.simulation.core import simulation_of

# Observed ranges at every op and no accuracy method, whatever the presets choose.
PLAIN = [
    "placement=every_op",
    "methods.correct_bias=false",
    "activation.learned=false",
    "activation.observer=moving_average",
    "weight.learned=false",
    "weight.observer=minmax",
    "methods.equalize=false",
    "methods.reestimate_batchnorm=false",
    "methods.oscillation=none",
    "methods.distill=0",
]


def config(precision="a8w8", *overrides, **options):
    return qat.get_config(precision, overrides=[*PLAIN, *overrides], **options)


def quantize(model, inputs, precision="a8w8", *overrides, **options):
    """Prepared and calibrated on these very inputs, in eval mode."""
    qat.prepare(model, config(precision, *overrides, **options), inputs)
    return qat.calibrate(model, [inputs]).eval()


def sites(model):
    return {site.name: site for site in simulation_of(model).plan.sites}


def ranges(model):
    return simulation_of(model).quantizers.ranges()


def levels(tensor):
    return tensor.detach().unique().numel()


def gradients(model, *inputs, **keywords):
    model.zero_grad()
    torch.manual_seed(1)
    result = model(*inputs, **keywords)
    getattr(result, "logits", result).float().square().mean().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


class Apply(nn.Module):
    """A module from a function of itself and its inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv, self.relu, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(inplace=True), nn.Linear(8, 5)
        self.swish = nn.Hardswish()

    def forward(self, x):
        x = self.relu(self.norm(self.stem(x)))
        y = self.swish(self.conv(x))
        y += x
        return self.head(self.relu(y).mean((2, 3)))
