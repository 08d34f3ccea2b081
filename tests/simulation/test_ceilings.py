import pytest
import torch
from torch import nn

import qat


def heavy_tailed(gain=1.0):
    return gain * torch.randn(4096, 64) * torch.randn(4096, 64).mul(0.5).exp()


def scale_after(model, steps, gain):
    for _ in range(steps):
        model.train()(heavy_tailed(gain))
        qat.step(model)
    return qat.quantizers(model)["0:linear.input"].scale.item()


def calibrated(*overrides, wild=None):
    batches = [heavy_tailed() for _ in range(8)]
    batches[0][0, 0] = wild or 0
    config = qat.get_config("a4w8", overrides=["activation.learned=false", *overrides])
    return qat.calibrate(qat.prepare(nn.Sequential(nn.Linear(64, 4)), config, batches[1]), batches)


AVERAGE = "activation.observer=histogram_average"


def test_training_on_the_same_data_keeps_the_calibrated_range():
    model, extremes = calibrated(AVERAGE), calibrated("activation.observer=moving_average")
    start = scale_after(model, 0, 1)
    assert scale_after(extremes, 0, 1) > 2 * start
    assert scale_after(model, 60, 1) == pytest.approx(start, rel=0.1)


@pytest.mark.parametrize(("gain", "least", "most"), [(10, 5, 12), (0.01, 0.01, 0.06)])
def test_the_range_still_follows_data_that_grows_or_shrinks(gain, least, most):
    model = calibrated(AVERAGE)
    start = scale_after(model, 0, 1)
    assert least < scale_after(model, 100, gain) / start < most


def test_a_wild_value_in_calibration_does_not_stop_a_range_from_growing():
    model = calibrated(AVERAGE, wild=1e9)
    start = scale_after(model, 0, 1)
    assert scale_after(model, 100, 100) > 10 * start


def test_a_loaded_model_keeps_it_too():
    model = qat.load(nn.Sequential(nn.Linear(64, 4)), calibrated(AVERAGE).state_dict())
    start = scale_after(model, 0, 1)
    assert scale_after(model, 60, 1) == pytest.approx(start, rel=0.1)
