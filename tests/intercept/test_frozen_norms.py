"""A BatchNorm with fixed statistics folds, whatever its class and however it is spelled."""

import copy

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import qat
from tests.tools import quantize, ranges


class Spelled(nn.Module):
    def __init__(self, channels, power=0.5):
        super().__init__()
        self.power = power
        for name in ("a", "b", "c", "d"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        weight, bias, mean, variance = (tensor[:, None, None] for tensor in self.buffers())
        return (x - mean) / (variance + 1e-5) ** self.power * weight + bias


def nets(norm):
    """One with this norm, and one with PyTorch's own."""
    own = nn.BatchNorm2d(8)
    for mine, theirs in zip(norm.buffers(), (own.weight, own.bias, own.running_mean, own.running_var), strict=True):
        theirs.data.copy_(mine.uniform_(0.2, 3))
    conv, head = nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 4, 1)
    return [nn.Sequential(copy.deepcopy(conv), each, nn.ReLU(), copy.deepcopy(head)).eval() for each in (norm, own)]


@pytest.mark.parametrize("make", [FrozenBatchNorm2d, DetrFrozenBatchNorm2d, Spelled])
def test_it_is_quantized_as_pytorchs_own_is(make, tmp_path):
    x = torch.randn(4, 3, 8, 8)
    frozen, own = nets(make(8))
    fresh = copy.deepcopy(frozen)
    frozen, own = quantize(frozen, x), quantize(own, x)
    assert ranges(frozen).keys() == ranges(own).keys()
    assert torch.equal(frozen(x), own(x))
    assert type(frozen[1]) is make

    torch.save(frozen.state_dict(), tmp_path / "model.pt")
    assert torch.equal(qat.load(fresh, tmp_path / "model.pt")(x), own(x))


def test_a_look_alike_computes_what_it_did():
    x = torch.randn(4, 3, 8, 8)
    model = nets(Spelled(8, power=1))[0]
    exact = model(x)
    torch.testing.assert_close(quantize(model, x, "a16w16")(x), exact, atol=2e-3, rtol=0)
