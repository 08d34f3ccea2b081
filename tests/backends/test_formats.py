"""A number format takes one class and one call, and then serves from `prepare` to the `state_dict`."""

import pytest
import torch
from torch import nn

import qat
from qat.backends import formats
from qat.config import Spec
from qat.config.schema import FORMATS
from qat.errors import ConfigError


class E2M1(formats.NumberFormat):
    elements = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)

    def round(self, x):
        step = torch.exp2(x.abs().clamp(1, 8).log2().floor() - 1)
        return (x / step).round() * step


@pytest.fixture(autouse=True)
def registered():
    formats.register("fp4", E2M1)
    yield
    del FORMATS["fp4"], formats._CLASSES["fp4"]


PART = {"format": "fp4", "observer": "minmax"}
# The rows' scales are 1 and 0.5. Integers from -7 to 7 would give other values, and so would 1.25 or 2.5 rounded up.
WEIGHT = [[6.0, 2.5, -0.7, 4.9], [-3.0, 0.625, 1.8, 0.1]]
ROUNDED = [[6.0, 2.0, -0.5, 4.0], [-3.0, 0.5, 2.0, 0.0]]
CALIBRATION = torch.tensor([[12.0, -1.0, 0.0, 3.0]])  # a scale of 2
X, ROUNDED_X = torch.tensor([[5.0, 9.0, -1.2, 20.0]]), torch.tensor([[4.0, 8.0, -1.0, 12.0]])


def layer():
    model = nn.Sequential(nn.Linear(4, 2, bias=False))
    model[0].weight.data = torch.tensor(WEIGHT)
    return model


def calibrated(weight=PART, activation=PART, **settings):
    config = qat.get_config({"weight": weight, "input_activation": activation, **settings})
    return qat.calibrate(qat.prepare(layer(), config, (CALIBRATION,)), [CALIBRATION])


def test_it_trains_evaluates_and_is_restored():
    model, x = calibrated(), X.clone().requires_grad_()
    y = model(x)
    assert y.tolist() == model.eval()(X).tolist() == [[88.5, -10.0]]
    y.sum().backward()
    assert x.grad.tolist() == [[3.0, 2.5, 1.5, 0.0]]  # the last input is clamped
    assert torch.equal(model[0].weight.grad, ROUNDED_X.expand(2, 4))

    # The step halves the weight, whose scales follow. The input's range now reaches 20.
    model[0].weight.data /= 2
    qat.step(model.train())
    expected = torch.tensor([[1.5, 3.0, -0.5, 6.0]]) * 20 / 6 @ torch.tensor(ROUNDED).T / 2
    torch.testing.assert_close(model.eval()(X), expected)
    restored = qat.prepare(layer(), "a8w8", (X,))
    restored.load_state_dict(model.state_dict())
    assert torch.equal(restored.eval()(X), model(X))


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    model = calibrated()
    y = torch.compile(model, backend="aot_eager", fullgraph=True)(X)
    y.sum().backward()
    assert y.tolist() == [[88.5, -10.0]]
    assert torch.equal(model[0].weight.grad, ROUNDED_X.expand(2, 4))


def test_each_token_can_bring_its_own_scale():
    model = nn.Sequential(nn.Linear(8, 8, bias=False))  # a width that the integer kernel would take
    nn.init.eye_(model[0].weight)
    x = torch.tensor(WEIGHT).repeat(1, 2)
    qat.prepare(model, qat.get_config({"input_activation": {"format": "fp4", "granularity": "token"}}), (x,))
    assert torch.equal(model(x), torch.tensor(ROUNDED).repeat(1, 2))


def test_a_learned_scale_gets_the_rounding_errors_as_its_gradient():
    model = calibrated(activation={**PART, "learned": True})
    model(X).sum().backward()
    (gradient,) = (buffer for name, buffer in model._qat.state.named_buffers() if name.endswith("learner.gradient"))
    assert gradient[0].item() == pytest.approx(3 * (2 - 2.5) + 2.5 * (4 - 4.5) + 1.5 * (-0.5 + 0.6) + 4 * 6)


@pytest.mark.parametrize("observer", ["histogram", "mse"])
def test_a_searched_range_is_about_the_best_one(observer):
    x, elements = torch.randn(5000, generator=torch.Generator().manual_seed(0)), torch.tensor(E2M1.elements)
    best = min((x[:, None] - elements * s).square().amin(1).mean() for s in torch.linspace(0.2, 1, 161))
    quantizer = qat.FakeQuantize(Spec(format="fp4", observer=observer)).calibrate(x).eval()
    assert (quantizer(x) - x).square().mean() < 1.01 * best


@pytest.mark.parametrize(
    ("format", "scale", "offset", "below", "above"),
    [
        (E2M1(-6, 6, "symmetric"), 2.0, 0.0, [-12, -3, 0, 8, 12], [-12, -2, 1, 12, 12]),
        (formats.Integers(0, 7), 2.0, -2.0, [-4, -4, 0, 8, 10], [-4, -2, 2, 10, 10]),
        (formats.Integers(-8, 7, "symmetric_signed"), -2.0, 0.0, [-14, -4, 0, 8, 16], [-14, -2, 2, 10, 16]),
        (formats.Integers(-2, 1, "symmetric", shift=0.5), 2.0, 0.0, [-3, -3, -1, 3, 3], [-3, -1, 1, 3, 3]),
    ],
)
def test_the_neighbours_of_a_value(format, scale, offset, below, above):
    found = format.neighbours(torch.tensor([-20, -2.5, 0.3, 9, 20]), torch.tensor(scale), torch.tensor(offset))
    assert [values.tolist() for values in found] == [below, above]


def test_gptq_leaves_the_weights_on_its_elements():
    weight = calibrated(methods={"compensate": True})[0].weight / torch.tensor([[1.0], [0.5]])
    assert set(weight.flatten().tolist()) <= set(E2M1.elements)


@pytest.mark.parametrize("name", ["model.onnx", "model.pte"])
def test_a_file_of_integers_refuses_it(name, tmp_path):
    pytest.importorskip("executorch" if name.endswith("pte") else "onnx")
    with pytest.raises(qat.QatError, match="only integers, not the number format 'fp4'"):
        qat.export(calibrated(), tmp_path / name, X)
    assert not list(tmp_path.iterdir())


def test_what_cannot_work_with_it_is_refused():
    with pytest.raises(ConfigError, match="'fp4' has mapping=symmetric"):
        qat.get_config({"weight": {"format": "fp4", "mapping": "affine"}})
    with pytest.raises(ConfigError, match="'fp4' has qmin=-7"):
        qat.get_config({"weight": PART, "rules": [{"op": "conv", "weight": {"bits": 8}}]})
    with pytest.raises(ConfigError, match="'fp4' has 4 bits, not 8"):
        qat.get_config({"weight": PART}, overrides=["weight.bits=8"])
    with pytest.raises(ConfigError, match=r"weight\.format.*fp4"):
        qat.get_config({"weight": {"format": "e3m0"}})
    with pytest.raises(ConfigError, match=r"methods\.oscillation takes only integers"):
        calibrated(methods={"oscillation": "track"})
    with pytest.raises(ConfigError, match="already registered"):
        formats.register("INT", E2M1)
