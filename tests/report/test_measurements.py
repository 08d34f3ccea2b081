import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.simulation.core import simulation_of
from tests.report.models import Residual, config, mlp, quantized, row, vectors
from tests.zoo import build, output, sqnr


def test_site_figures_agree_with_pytorchs_fake_quantizer():
    model = quantized(mlp(1), config("a4w4"), vectors())
    batches = [2 * batch for batch in vectors(3)]
    found = row(qat.report(model, iter(batches)), "fc0:linear", "input")
    x, scale = torch.cat(batches), found["scale"]
    expected = torch.fake_quantize_per_tensor_affine(x, scale, found["zero_point"], -8, 7)
    assert found["sqnr"] == pytest.approx(sqnr(x, expected), abs=1e-3)
    outside = (x < found["low"] - scale / 2) | (x > found["high"] + scale / 2)
    assert found["clipped"] == pytest.approx(float(outside.float().mean())) and found["clipped"] > 0.01
    assert found["levels_used"] == len(expected.unique())


def test_levels_and_histogram_worked_by_hand():
    model = quantized(mlp(1, 4), config("a4w4"), [torch.tensor([[0.0, 15.0, 1.0, 1.0]])])
    report = qat.report(model, [torch.tensor([[0.0, 1.0, 1.1, 40.0], [-1.0, math.nan, math.inf, 7.0]])])
    found = row(report, "fc0:linear", "input")
    assert (found["levels_used"], found["clipped"]) == (4, 2 / 6)
    histogram = report._contents.histograms[found["quantizer"]]
    assert {place: count for place, count in enumerate(histogram.counts) if count} == {6: 1, 12: 2, 30: 1, 63: 1}
    assert (histogram.least, histogram.greatest) == (-1, 40)
    assert any(finding["kind"] == "nonfinite" for finding in report.findings)


@pytest.mark.parametrize(
    "overrides",
    [[], ["per_channel=false"], ["weight.group_size=4"], ["weight.dynamic=true", "activation.granularity=token"]],
    ids=str,
)
def test_weight_sqnr_is_that_of_the_weight_in_use(overrides):
    exact = nn.Sequential(nn.Linear(16, 16, bias=False))
    model = quantized(exact, config("a8w4", "output_activation=null", *overrides), [torch.eye(16)])
    found = row(qat.report(model, [torch.eye(16)]), "0:linear", "weight")
    assert found["sqnr"] == pytest.approx(sqnr(exact[0].weight, model(torch.eye(16)).T), abs=1e-2)


@pytest.mark.parametrize("name", ["unet", "gpt2"])
def test_output_sqnr_is_that_of_eval_mode(name):
    exact, inputs = build(name)
    batches = [inputs(2, 16) for _ in range(2)]
    model = quantized(exact, config(), batches)
    with torch.no_grad():
        expected = sqnr(*(torch.cat([output(each(**batch)) for batch in batches]) for each in (exact, model)))
    assert qat.report(model, batches, sensitivity_passes=0).sqnr == pytest.approx(expected, abs=1e-2)


def test_sensitivity_is_that_of_a_model_with_only_that_part_quantized():
    exact, (x,) = mlp(), vectors(1)
    report = qat.report(quantized(exact, config("a8w4"), [x]), [x])
    alone = quantized(exact, config("a8w4", "placement=every_op", "include=[fc0,relu0]"), [x])
    layers = {row["layer"]: row["sqnr"] for row in report.layers}
    assert layers.keys() == {"fc0", "fc1", "fc2"} and list(layers.values()) == sorted(layers.values())
    assert layers["fc0"] == pytest.approx(sqnr(exact(x), alone(x)), abs=1e-2)
    activations = quantized(exact, config("a8w4", "weight=null"), [x])
    assert f"activations alone {sqnr(exact(x), activations(x)):.1f} dB" in report.summary()


def test_the_output_s_sqnr_counts_the_corrected_biases():
    exact, (x,) = mlp(), vectors(1)
    model = quantized(exact, config("a8w4", "methods.correct_bias=true"), [x])
    assert qat.report(model, [x]).sqnr == pytest.approx(sqnr(exact(x), model(x)), abs=1e-2)


def test_few_passes_still_find_the_worst_layer():
    exact = nn.Sequential(*(Residual(16) for _ in range(12)))
    model = quantized(
        exact, config("a16w16", "placement=every_op", "rules=[{match:'7.fc',weight:{bits:2}}]"), vectors(1)
    )
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    batches = vectors(1)
    assert qat.report(model, batches, sensitivity_passes=0).layers == []
    fixed = len(calls)
    layers = qat.report(model, batches, sensitivity_passes=10).layers
    assert len(calls) - 2 * fixed <= 10 and len(layers) == 24
    assert (layers[0]["layer"], layers[0]["alone"]) == ("7.fc", True) and sum(row["alone"] for row in layers) == 5


def test_forward_may_return_a_loss_or_nothing():
    model, batches = quantized(mlp(), config(), vectors()), vectors()
    pairs = [(x, torch.randint(16, (len(x),))) for x in batches]
    expected = qat.report(model, batches).sqnr
    assert qat.report(model, pairs, forward=lambda pair: F.cross_entropy(model(pair[0]), pair[1])).sqnr == expected
    assert qat.report(model, pairs, forward=lambda pair: model(pair[0]).argmax(1)).sqnr == expected


def test_a_model_without_float_output_says_so():
    class Classes(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(1)

    report = qat.report(quantized(Classes(16, 4), config(), vectors()), vectors())
    assert report.sqnr is None and [finding["kind"] for finding in report.findings] == ["no_output"]
    assert row(report, ":linear", "weight")["sqnr"] > 40


class Restless(nn.Module):
    """Draws random numbers, counts its calls and overwrites its input, also in eval mode."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 16))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        return self.net(x.mul_(2)) + torch.randn(len(x), 16)


def test_a_report_changes_nothing_even_between_a_pass_and_its_step():
    model = quantized(Restless(), config("a4w4", "per_channel=false"), vectors()).train()
    model(3 * vectors()[0])
    twin, batches = copy.deepcopy(model), vectors()
    originals, random = copy.deepcopy(batches), torch.get_rng_state()
    with torch.inference_mode():
        report = qat.report(model, batches)
    assert any(finding["sqnr_after"] for finding in report.findings), "trials must have run"
    assert torch.equal(random, torch.get_rng_state()) and all(module.training for module in model.modules())
    torch.testing.assert_close(batches, originals, rtol=0, atol=0)
    for each in (model, twin):
        qat.step(each)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    model(batches[0]).sum().backward()


def test_noise_that_the_model_draws_is_not_counted():
    batches = vectors()
    model = quantized(Restless(), config("a16w16"), [3 * batch for batch in batches])
    assert qat.report(model, batches).sqnr > 50


def test_an_error_in_forward_leaves_the_model_usable():
    model, (x,) = quantized(mlp(), config(), vectors()), vectors(1)
    before = model(x)
    with pytest.raises(RuntimeError, match="shapes"):
        qat.report(model, [x, torch.randn(4, 3)])
    assert simulation_of(model).executor is None and torch.equal(model(x), before)


def test_half_precision_and_empty_batches():
    model = quantized(mlp(), config("a4w8"), vectors()).bfloat16()
    report = qat.report(model, [vectors()[0].bfloat16(), torch.empty(0, 16, dtype=torch.bfloat16)])
    assert 5 < report.sqnr < 30 and row(report, "fc0:linear", "input")["levels_used"] > 10


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_it_says_when_its_float_weights_are_rounded_ones(rounding):
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(64, 32)
    qat.prepare(model, qat.get_config("w4g32", overrides=[f"methods.rounding={rounding}"]), (x,))
    summary = qat.report(qat.calibrate(model, [x]), [x]).summary()
    assert ("has rewritten the float weights" in summary) == (rounding == "compensated")
