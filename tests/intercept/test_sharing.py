"""Models that hold one and the same activation module, as every YOLO block does through a class attribute."""

import copy

import pytest
import torch
from torch import nn

import qat
from tests.tools import quantize

X = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def make():
    shared = nn.ReLU()

    def make():
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Sequential(shared), nn.Conv2d(4, 4, 1))
        return nn.Sequential(nn.Conv2d(3, 4, 1), shared, nn.Conv2d(4, 4, 1), inner).eval()

    return make


def test_a_float_model_stays_float(make, tmp_path):
    teacher = make()
    expected = teacher(X * 9)
    quantize(make(), X)
    assert torch.equal(teacher(X * 9), expected)
    assert torch.equal(make()(X * 9), expected)
    with pytest.raises(qat.QatError, match="not prepared"):
        qat.export(teacher, tmp_path / "net.onnx", X)


def test_each_prepared_model_has_its_own_ranges(make):
    alone = [quantize(copy.deepcopy(make()), x) for x in (X, X * 9)]
    first, second = quantize(make(), X), quantize(make(), X * 9)
    loaded = qat.load(make(), second.state_dict())
    assert torch.equal(second(X), alone[1](X))
    qat.remove(second)
    assert torch.equal(first(X), alone[0](X))
    assert torch.equal(loaded(X), alone[1](X))


def test_a_slice_of_the_prepared_model_is_still_quantized(make):
    model = quantize(make(), X, "a4w4")
    assert model[:2](X).unique().numel() <= 16
