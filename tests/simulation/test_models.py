"""The promises that hold for any model, on a dozen common ones."""

import copy
import inspect
import warnings

import pytest
import torch

import qat
from qat.simulation.core import simulation_of
from tests.zoo import ZOO, build, output, sqnr


def quantized(model, inputs, precision, *overrides):
    batches = [inputs() for _ in range(8)]
    config = qat.get_config(precision, overrides=["strict=true", *overrides])
    qat.prepare(model, config, batches[0])
    qat.calibrate(model, batches)
    return batches[0]


def with_gradients(model, batch):
    model.train().zero_grad()
    torch.manual_seed(1)
    output(model(**batch)).square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("name", ZOO)
def test_any_model(name):
    model, inputs = build(name)
    original = copy.deepcopy(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    signature = inspect.signature(model.forward)

    batch = quantized(model, inputs, "a16w16")
    assert type(model) is type(original)
    assert not any(module.training for module in model.modules())
    assert inspect.signature(model.forward) == signature
    assert [name for name, _ in model.named_modules()] == [name for name, _ in original.named_modules()]
    assert all(parameters[name] is tensor for name, tensor in model.named_parameters(remove_duplicate=False))
    state = {key: value for key, value in model.state_dict().items() if not key.startswith("_qat.")}
    torch.testing.assert_close(state, dict(original.state_dict()), rtol=0, atol=0)

    with torch.no_grad():
        expected = output(original(**batch))
        assert 40 < sqnr(expected, output(model(**batch))) < 110
        other = inputs(3, 24)
        assert sqnr(output(original(**other)), output(model(**other))) > 15

    plan = simulation_of(model).plan
    assert [name for name in plan.float_parameters if parameters[name].ndim > 1] == (
        ["cls_token", "pos_embed"] if name == "vit" else []  # they join the residual stream, which is float
    )

    qat.remove(model)
    with torch.no_grad():
        assert torch.equal(output(model(**batch)), expected)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*far from its float ones")  # as 4 bits leave them before training
        batch = quantized(model, inputs, "a4w4", "methods.equalize=false", "methods.rounding=nearest", "strict=false")
    with torch.no_grad():
        assert sqnr(output(original(**batch)), output(model(**batch))) < 25
    gradients = with_gradients(model, batch)
    assert gradients.keys() == with_gradients(original, batch).keys()
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    qat.step(model)
    assert output(model(**inputs(3, 24))).isfinite().all()
