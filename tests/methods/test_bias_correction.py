import copy

import pytest
import torch
from torch import nn

import qat

LAYERS = {
    "linear": (lambda: nn.Linear(32, 8), (512, 32)),
    "folded": (lambda: nn.Sequential(nn.Conv2d(32, 8, 1, bias=False), nn.BatchNorm2d(8)), (32, 32, 4, 4)),
}


def calibrated(model, x, corrects=True):
    overrides = [f"methods.correct_bias={corrects}", "weight.observer=minmax", "weight.learned=false"]
    overrides.append("methods.rounding=nearest")
    model = qat.prepare(copy.deepcopy(model).eval(), qat.get_config("a16w4", overrides=overrides), x)
    return qat.calibrate(model, [x])


def mean_error(model, exact, x):
    return (model(x) - exact.eval()(x)).transpose(0, 1).flatten(1).mean(1).norm()


@pytest.mark.parametrize("name", LAYERS)
def test_the_mean_error_goes_and_the_parameters_stay(name, tmp_path):
    make, shape = LAYERS[name]
    exact, x, unseen = make(), torch.rand(shape), torch.rand(shape)
    corrected = calibrated(exact, x)
    assert mean_error(corrected, exact, unseen) < 0.15 * mean_error(calibrated(exact, x, False), exact, unseen)
    assert all(map(torch.equal, corrected.parameters(), exact.parameters()))

    torch.save(corrected.state_dict(), tmp_path / "model.pt")
    assert torch.equal(qat.load(make(), tmp_path / "model.pt").eval()(x), corrected(x))


def test_one_wild_input_does_not_carry_it_off():
    exact, x = nn.Linear(32, 8), torch.rand(512, 32)
    wild = x.clone()
    wild[7] = 300
    assert mean_error(calibrated(exact, wild), exact, x) < 0.4 * mean_error(calibrated(exact, wild, False), exact, x)


@pytest.mark.parametrize("name", LAYERS)
def test_the_first_step_moves_it_into_the_bias(name):
    make, shape = LAYERS[name]
    exact, x = make(), torch.rand(shape)
    model = calibrated(exact, x).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    model(x)
    qat.step(model)
    assert not all(map(torch.equal, model.parameters(), exact.parameters()))
    assert mean_error(model.eval(), exact, x) < 0.15 * mean_error(calibrated(exact, x, False), exact, x)


def test_after_a_step_eval_computes_what_training_does():
    exact, x = nn.Linear(32, 8), torch.rand(512, 32)
    model = calibrated(exact, x).train()
    model(x)
    qat.step(model)
    torch.testing.assert_close(model.train()(x), model.eval()(x), atol=1e-4, rtol=0)
    qat.calibrate(model, [x])
    torch.testing.assert_close(model.train()(x), model.eval()(x), atol=1e-4, rtol=0)
