"""Each remedy is judged as a user would apply it: prepare anew with its overrides, and compare on unseen data."""

import shlex
from collections import OrderedDict

import pytest
import torch
from torch import nn

import qat
from tests.report.models import PLAIN, config, mlp, quantized, train, uneven_channels, vectors
from tests.zoo import sqnr


def diagnose(exact, settings, batches, kind, unseen, calibration=None):
    """The first finding, and what its overrides gain."""
    model = quantized(exact, settings, calibration or batches)
    finding = qat.report(model, batches).findings[0]
    assert finding["kind"] == kind
    mended = quantized(exact, qat.get_config(settings, overrides=finding["overrides"]), calibration or batches)
    with torch.no_grad():
        return finding, sqnr(exact(unseen), mended(unseen)) - sqnr(exact(unseen), model(unseen))


def images(count=2):
    return [torch.randn(8, 16, 8, 8) for _ in range(count)]


def test_a_healthy_model_has_no_findings():
    batches = vectors()
    report = qat.report(quantized(mlp(), config(), batches), batches)
    assert report.findings == [] and "No findings" in str(report)


@pytest.mark.parametrize("outlier_in_batches", [True, False])
def test_one_1e9_among_a_million_under_minmax(outlier_in_batches):
    exact, dirty = mlp(2), torch.randn(62_500, 16)
    dirty[123, 4] = 1e9
    batches = [dirty[: 4000 if outlier_in_batches else 100]]
    finding, gain = diagnose(exact, config(), batches, "outliers", vectors(1)[0], calibration=[dirty])
    assert finding["names"][0] == "fc0:linear.input" and finding["overrides"] == ["activation.observer=histogram"]
    assert gain > 25 and finding["sqnr_after"] > finding["sqnr_before"] + 25


def test_an_absurd_range_is_flagged_without_batches():
    (x,) = vectors(1)
    x[0, 0] = 1e9
    (finding,) = qat.report(quantized(mlp(), config(), [x])).findings
    assert (finding["kind"], finding["names"][0], finding["sqnr_after"]) == ("outliers", "fc0:linear.input", None)


def test_an_observer_that_a_rule_sets_is_mended_by_a_rule():
    (x,) = vectors(1, 4000)
    x[0, 0] = 1e9
    settings = config("a8w8", "activation.observer=histogram", "rules=[{match:fc0,activation:{observer:minmax}}]")
    finding, gain = diagnose(mlp(), settings, [x], "outliers", vectors(1)[0])
    assert finding["overrides"][0].startswith("rules=") and gain > 20


def test_channels_that_round_to_zero():
    finding, gain = diagnose(
        uneven_channels(), config("a16w8", "per_channel=false"), images(), "lost_channels", images()[0]
    )
    assert finding["message"].startswith("14 of 16 channels of dw round to zero")
    assert finding["overrides"] == ["weight.granularity=channel"] and gain > 20
    assert finding["sqnr_after"] - finding["sqnr_before"] == pytest.approx(gain, abs=3)


def test_a_target_without_per_channel_weights_gets_equalization():
    target = {"base": "onnx", "weight": [{"qmin": -128, "qmax": 127, "granularities": ["tensor"]}]}
    settings = config("a16w8", "per_channel=false", target=target)
    finding, gain = diagnose(uneven_channels(), settings, images(), "lost_channels", images()[0])
    assert finding["overrides"] == ["methods.equalize=true"] and gain > 20


def test_an_observer_that_clips_too_much():
    settings = config("a8w8", "activation.observer=percentile", "activation.percentile=90")
    finding, gain = diagnose(mlp(), settings, vectors(4), "clipping", vectors(1)[0])
    assert finding["overrides"] == ["activation.observer=minmax"] and gain > 15


def test_calibration_data_unlike_the_real_data():
    exact, batches = mlp(), vectors()
    model = quantized(exact, config(), [batch / 10 for batch in batches])
    finding = qat.report(model, batches).findings[0]
    assert (finding["kind"], finding["overrides"]) == ("clipping", []) and "Calibrate again" in finding["fix"]
    x = torch.cat(batches)
    assert finding["sqnr_after"] == pytest.approx(sqnr(exact(x), qat.calibrate(model, batches)(x)), abs=0.01)
    assert finding["sqnr_after"] > finding["sqnr_before"] + 20


def test_trained_ranges_are_not_to_be_calibrated_away():
    settings = config("a8w8", "activation.learned=true")
    model = train(quantized(mlp(), settings, [batch / 10 for batch in vectors()]), range(3))
    report = qat.report(model, vectors())
    assert report.sqnr < 10 and not any("Calibrate" in finding["fix"] for finding in report.findings)


def fragile(name):
    """In one layer, each channel has one huge weight, on an input that is always zero."""
    layers = OrderedDict([("first", nn.Linear(16, 16)), (name, nn.Linear(16, 16)), ("last", nn.Linear(16, 16))])
    with torch.no_grad():
        layers["first"].weight[0] = layers["first"].bias[0] = 0
        layers[name].weight[:, 0] = 5
    return nn.Sequential(layers)


@pytest.mark.parametrize("name", ["middle", "007", "null", "a, 'b' \"[c]*\" ${d} $(e) é\\"])
def test_one_sensitive_layer_gets_more_bits(name):
    finding, gain = diagnose(fragile(name), config("a8w4"), vectors(), "sensitive_layers", vectors(1)[0])
    assert finding["names"] == [name] and gain > 10
    mended = qat.get_config(config("a8w4"), overrides=finding["overrides"])
    assert [mended.resolve(path, "linear").weight.bits for path in ("first", name, "last")] == [4, 8, 4]


def test_the_printed_override_keeps_the_rules_that_it_replaces():
    own = [*PLAIN, "rules=[{match:last,skip:true}]"]
    report = qat.report(quantized(fragile("middle"), qat.get_config("a8w4", overrides=own), vectors()), vectors())
    printed = next(line for line in report.summary().splitlines() if "precision.rules" in line)
    mended = qat.get_config("a8w4", overrides=[*own, *shlex.split(printed)])
    assert mended.resolve("last", "linear").weight is None and mended.resolve("middle", "linear").weight.bits == 8


def test_wider_activations_reach_the_layer_that_reads_them():
    class Offset(nn.Module):
        """The signal rides on a large constant, which the last layer takes away."""

        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)
            self.up.bias.data += 100
            self.down.bias.data -= 100 * self.down.weight.data.sum(1)

        def forward(self, x):
            return self.down(self.up(x).relu())

    finding, gain = diagnose(Offset(), config("a8w16"), vectors(), "sensitive_layers", vectors(1)[0])
    assert finding["names"][0] == "up" and gain > 10


@pytest.mark.parametrize(("name", "part"), [("a16w4", "weight"), ("a4w16", "activation")])
def test_noise_from_everywhere_names_the_coarse_part(name, part):
    exact, batches, (x,) = mlp(12, 32), vectors(2, width=32), vectors(1, width=32)
    model = quantized(exact, config(name), batches)
    finding = qat.report(model, batches).findings[-1]
    assert finding["kind"] == "coarse_grids" and finding["overrides"][0].startswith(part)
    mended = quantized(exact, config(name, *finding["overrides"]), batches)
    assert sqnr(exact(x), mended(x)) > sqnr(exact(x), model(x)) + 2


def test_a_remedy_that_falls_short_is_followed_by_one_that_does_not():
    (x,) = vectors(1, 4000)
    x[0, 0] = 1e3
    first, *_, last = qat.report(quantized(mlp(), config("a3w8"), [x]), [x[1:]]).findings
    assert first["kind"] == "outliers" and first["sqnr_before"] + 3 < first["sqnr_after"] < 20
    assert last["overrides"] == ["activation.bits=8"] and last["sqnr_after"] > 20


def test_no_override_is_one_that_the_target_refuses():
    settings = config("a8w8", target="xnnpack")
    exact = fragile("middle")
    exact.middle.weight.data[:, 0] = 100
    report = qat.report(quantized(exact, settings, vectors()), vectors())
    assert report.sqnr < 20 and report.layers[0]["layer"] == "middle"
    assert not any("bits" in override for finding in report.findings for override in finding["overrides"])
