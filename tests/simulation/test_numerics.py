"""The numbers of a prepared model: the "Values" that need one, and integer arithmetic as the oracle."""

import copy
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat
from qat.simulation.core import simulation_of
from qat.simulation.deployed import DeployedLayer
from tests.tools import Apply, Residual, config, gradients, levels, quantize, ranges
from tests.zoo import sqnr


def conv_norm_relu(gains=(1.5, -0.2, 0.0, 0.7)):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model[1].weight.data = torch.tensor(gains)
    model[1].bias.data.uniform_(0.2, 1)
    model[1].running_mean.normal_(0, 0.2)
    model[1].running_var.uniform_(0.2, 2)
    return model.eval()


def codes(x, scale, zero_point, spec):
    return ((x / scale).round() + zero_point).clamp(spec.qmin, spec.qmax).double() - zero_point


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("precision", ["a8w8", "a8w4", "a4w4"])
def test_eval_is_the_folded_integer_layer(precision, per_channel):
    model, x = conv_norm_relu(), torch.randn(8, 3, 10, 10)
    folded = nn.utils.fuse_conv_bn_eval(model[0], model[1])
    found = ranges(
        quantize(model, x, precision, "weight.mapping=affine", "methods.rounding=nearest", per_channel=per_channel)
    )
    source, weight, result = found["0:conv.input"], found["0.weight"], found["2:relu"]

    # The grid that min-max gives the folded weight, worked out here.
    rows = folded.weight.detach().flatten(1) if per_channel else folded.weight.detach().view(1, -1)
    low, high = rows.amin(1).clamp(max=0).view(-1, 1, 1, 1), rows.amax(1).clamp(min=0).view(-1, 1, 1, 1)
    scale = ((high - low) / (weight.spec.qmax - weight.spec.qmin)).clamp(min=1e-6)
    weight_codes = codes(folded.weight, scale, weight.spec.qmin - (low / scale).round(), weight.spec)
    step = (source.scale * scale).double().flatten()
    sums = F.conv2d(codes(x, source.scale, source.zero_point, source.spec), weight_codes, (folded.bias / step).round())
    expected = codes((sums * step.view(-1, 1, 1)).relu(), result.scale, result.zero_point, result.spec)

    difference = ((model(x) / result.scale).round() - expected).abs()
    assert difference.max() <= 1
    assert difference.mean() < 1e-3


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_gain_of_zero_or_below_trains(per_channel):
    model, x = conv_norm_relu(), torch.randn(8, 3, 10, 10)
    expected = gradients(copy.deepcopy(model).train(), x)
    found = gradients(quantize(model, x, "a8w8", "activation=null", per_channel=per_channel).train(), x)
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert found["1.weight"][2] != 0
    assert sqnr(expected["0.weight"], found["0.weight"]) > 15


def test_training_and_eval_compute_the_same():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    x = torch.randn(64, 8)
    assert torch.equal(quantize(model, x, "a4w4")(x), model.train()(x))


def test_a_bias_too_large_for_int32_stays_close_to_float():
    model, x = nn.Linear(4, 3), torch.randn(64, 4) * 0.01
    model.weight.data *= 0.01
    model.bias.data = torch.tensor([50.0, -3.0, 1e-4])
    expected = model(x)
    quantize(model, x, "a16w16", "output_activation=null")
    # The weight's step grows to |bias| / (1e-6 · 2^30), and the inputs sum to at most 0.1.
    torch.testing.assert_close(model(x), expected, atol=1e-6, rtol=5e-5)
    site = simulation_of(model).sites.all[0]
    assert (model.bias / DeployedLayer.of(site).bias_scale()).abs().max() < 2**31


def test_before_any_range_training_takes_its_own_and_eval_raises():
    model, x = Residual(), torch.randn(8, 3, 8, 8)
    qat.prepare(model, config("a4w4"), x)
    with pytest.raises(qat.QatError, match="calibrate"):
        model.eval()(x)
    assert 4 < levels(model.train()(x)) <= 16
    with pytest.raises(qat.QatError, match="calibrate"):
        model.eval()(x)
    qat.step(model)
    assert levels(model.eval()(x)) <= 16


def scales(model):
    return {name: found.scale for name, found in ranges(model).items()}


def test_only_a_step_moves_ranges_and_only_by_training_data():
    x = torch.randn(8, 3, 8, 8)
    model = quantize(Residual(), x)
    before, state = scales(model), copy.deepcopy(model.state_dict())
    model(100 * x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    qat.step(model)
    model.train()(100 * x)
    torch.testing.assert_close(scales(model), before, rtol=0, atol=0)
    qat.step(model)
    assert scales(model)["stem:conv.input"] > 2 * before["stem:conv.input"]

    simulation_of(model).frozen = True
    before = scales(model)
    model(1000 * x)
    qat.step(model)
    torch.testing.assert_close(scales(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("derived", [False, True])
def test_the_range_follows_shrinking_weights(derived):
    model = Apply(lambda self, x: x @ self.weight.T if derived else F.linear(x, self.weight), weight=torch.randn(4, 8))
    x = torch.randn(16, 8)
    (name,) = [name for name in scales(quantize(model, x)) if name.endswith("weight")]
    before = scales(model)[name]
    model.weight.data /= 10
    model.train()(x)
    qat.step(model)
    torch.testing.assert_close(scales(model)[name], before / 10)


@pytest.mark.parametrize("observer", ["minmax", "moving_average", "histogram"])
def test_non_finite_values_are_left_out_counted_and_logged(observer, caplog):
    clean = torch.randn(64, 4)
    dirty = clean.clone()
    dirty[:3, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    model = quantize(nn.Linear(4, 4), clean, "a8w8", f"activation.observer={observer}")
    expected = scales(model)
    with caplog.at_level(logging.WARNING, "qat"):
        qat.calibrate(model, [clean, dirty, clean])
    torch.testing.assert_close(scales(model), expected, rtol=0.05, atol=0)
    assert simulation_of(model).quantizers.nonfinite_steps() == {":linear.input": 1, ":linear": 1}
    assert ":linear.input" in caplog.text
    assert model(dirty)[0].isnan().all()


def test_zero_constant_and_empty_batches():
    for x in (torch.zeros(4, 64), torch.ones(4, 64)):
        model = quantize(nn.Linear(64, 4, bias=False), x)
        before = scales(model)
        assert all((scale > 0).all() and scale.isfinite().all() for scale in before.values())
        assert model(x[:0]).shape == model.train()(x[:0]).shape == (0, 4)
        qat.step(model)
        torch.testing.assert_close(scales(model), before, rtol=0, atol=0)


def test_any_batch_size_after_a_start_in_inference_mode():
    model = Residual()
    with torch.inference_mode():
        quantize(model, torch.randn(8, 3, 8, 8))(torch.randn(8, 3, 8, 8))
    for size in (8, 3, 16):
        assert gradients(model.train(), torch.randn(size, 3, 8, 8))["stem.weight"].isfinite().all()
        qat.step(model)


@pytest.mark.parametrize("overrides", [(), ("activation.learned=true", "weight.learned=true")])
def test_a_training_step_never_reads_a_value(overrides):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    x = torch.randn(8, 3, 8, 8)
    model = quantize(Residual(), x, "a8w8", *overrides).train()
    addresses = [buffer.data_ptr() for buffer in simulation_of(model).state.buffers()]
    with Watch():
        model(x).sum().backward()
        qat.step(model)
    assert "convolution" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
    assert [buffer.data_ptr() for buffer in simulation_of(model).state.buffers()] == addresses
