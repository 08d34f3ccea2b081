import copy

import pytest
import torch
from torch import nn

import qat
from tests.methods.nets import calibrated, config

PLAIN = config("weight.bits=8", "activation.observer=minmax")
CLIP = qat.get_config(PLAIN, overrides=["methods.clip=true"])


def with_outlier(weight):
    """One hidden neuron is 16 times as large as the others, and the next layer gives it this weight."""
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    model[0].weight.data[0] *= 16
    model[2].weight.data[:, 0] = weight
    return model.eval()


def hidden_scale(model):
    return qat.quantizers(model)["2:linear.input"].scale


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_outlier_that_the_outputs_ignore_is_clipped(mode):
    reference, (*batches, x) = with_outlier(0.0), torch.randn(4, 64, 8)
    plain, clipped = (qat.prepare(copy.deepcopy(reference), each, x) for each in (PLAIN, CLIP))
    with mode():
        for model in (plain, clipped):
            qat.calibrate(model, [batch.clone() for batch in batches])
        errors = [(model(x) - reference(x)).square().mean() for model in (plain, clipped)]
    assert errors[1] < errors[0] / 8
    assert not qat.quantizers(clipped)["2:linear.input"].frozen
    torch.testing.assert_close(list(clipped.parameters()), list(reference.parameters()), rtol=0, atol=0)


def test_one_that_they_need_keeps_its_range():
    reference, batches = with_outlier(0.3), list(torch.randn(3, 64, 8))
    plain, clipped = (calibrated(copy.deepcopy(reference), each, batches) for each in (PLAIN, CLIP))
    assert hidden_scale(clipped) == hidden_scale(plain)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in clipped.parameters())


def test_a_frozen_range_stays():
    batches = list(torch.randn(3, 64, 8))
    model = qat.prepare(with_outlier(0.0), CLIP, batches[0])
    qat.quantizers(model)["2:linear.input"].set(0, 255)
    assert hidden_scale(qat.calibrate(model, batches)) == 1


def test_a_model_without_gradients_keeps_its_ranges_and_is_told(caplog):
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    reference, batches = Detached(*with_outlier(0.0)), list(torch.randn(2, 64, 8))
    plain, clipped = (calibrated(copy.deepcopy(reference), each, batches) for each in (PLAIN, CLIP))
    assert hidden_scale(clipped) == hidden_scale(plain)
    assert "no output has a gradient" in caplog.text
