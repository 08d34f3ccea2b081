"""A model that quantization has wrecked is never returned in silence."""

import re
import warnings

import pytest
import torch
from torch import nn

import qat
from qat.errors import QatError, QatWarning


def net():
    """One channel of its stream is huge, as in pretrained transformers, and the last layer ignores that one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 16)).eval()
    model[2].bias.data[0], model[3].weight.data[:, 0] = 1000, 0
    return model


def calibrated(model, *overrides):
    x = torch.randn(64, 8)
    qat.prepare(model, qat.get_config("a8w8", overrides=overrides), x)
    return qat.calibrate(model, [x])


def test_the_warning_names_the_tensor_and_an_override_that_mends_it():
    with pytest.warns(QatWarning, match="far from its float ones") as caught:
        calibrated(net())
    message = str(caught[0].message)
    assert "1 tensor in float: 2:linear." in message
    assert "would run in float" in message
    override = re.search(r"with the override (\S+), or", message)[1]
    with warnings.catch_warnings(action="error", category=QatWarning):
        mended = calibrated(net(), override)
    x = torch.randn(64, 8)
    assert (mended(x) - net()(x)).std() < 0.1 * net()(x).std()


def test_strict_makes_it_an_error():
    with pytest.raises(QatError, match="far from its float ones"):
        calibrated(net(), "strict=true")


def test_a_healthy_model_draws_no_word():
    with warnings.catch_warnings(action="error"):
        calibrated(net()[:2])


def test_training_that_turns_nan_says_so_once():
    model = calibrated(net()[:2]).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    warned = []
    for step in range(6):
        optimizer.zero_grad()
        (model(torch.randn(4, 8)).sum() * (torch.nan if step == 2 else 1)).backward()
        optimizer.step()
        with warnings.catch_warnings(record=True, action="always") as caught:
            qat.step(model)
        warned += [step for warning in caught if "turned the weights NaN" in str(warning.message)]
    assert warned in ([2], [3])
