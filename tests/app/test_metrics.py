import math

import pytest
import torch

from qat.metrics import SQNR


def test_hand_worked_value():
    # Signal 9 + 16, noise 0.25.
    assert SQNR()(torch.tensor([3.0, 4.5]), torch.tensor([3.0, 4.0])) == pytest.approx(20.0)


def test_batches_are_pooled_not_averaged():
    target = torch.randn(1000) * torch.logspace(-2, 2, 1000)
    preds = target.round()
    metric = SQNR()
    for part in zip(preds.split(70), target.split(70), strict=True):
        metric.update(*part)
    exact = 10 * math.log10(target.double().square().sum() / (preds - target).double().square().sum())
    assert metric.compute() == pytest.approx(exact, abs=1e-3)


def test_half_precision_does_not_overflow():
    target = torch.full((10,), 1000.0, dtype=torch.float16)
    assert SQNR()(target + 1, target) == pytest.approx(60.0)


def test_no_noise_is_infinite():
    assert SQNR()(torch.zeros(3), torch.zeros(3)) == math.inf


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\[3, 1\] and \[3\]"):
        SQNR().update(torch.zeros(3, 1), torch.zeros(3))
