import pytest
import torch
from torch import nn

import qat
from qat.planning.planner import NEVER_RAN
from qat.simulation.core import simulation_of
from tests.report.models import config, mlp, quantized, row, vectors
from tests.tools import Apply
from tests.zoo import build


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.kept, self.unused = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        x = self.kept(self.first(x).cumsum(1))
        return self.rare(x) if len(x) == 1 else x


@pytest.fixture
def odd():
    with pytest.warns(qat.QatWarning, match="run in float"):
        return quantized(Odd(), config("a8w8", "placement=every_op", "rules=[{match:kept,skip:true}]"), vectors())


@pytest.mark.parametrize("name", ["unet", "encoder", "tagger"])
def test_every_op_is_listed_once_as_quantized_or_float(name):
    model, inputs = build(name)
    model = quantized(model, config(), [inputs()])
    report, plan = qat.report(model), simulation_of(model).plan
    sites = {row["site"] for row in report.sites}
    floats = {row["name"] for row in report.floats if row["kind"] != "parameter"}
    assert sites | floats == {site.name for site in plan.sites} and not sites & floats
    assert {row["quantizer"] for row in report.sites} >= {quantizer.name for quantizer in plan.quantizers}
    printed = str(report)
    assert all(name in printed for name in [*sites, *floats, *plan.float_parameters])
    assert report.findings == report.layers == [] and report.sqnr is None


def test_grid_and_range_are_those_worked_by_hand():
    layer = nn.Sequential(nn.Linear(2, 2, bias=False))
    layer[0].weight.data = torch.tensor([[-1.0, 2.0], [0.5, 3.0]])
    report = qat.report(quantized(layer, config("a8w4", "weight.mapping=affine"), [torch.tensor([[-1.0, 1.55]])]))
    first, weight = row(report, "0:linear", "input"), row(report, "0:linear", "weight")
    assert (first["grid"], first["bits"], first["zero_point"]) == ("int8 affine", 8, -28)
    assert (first["low"], first["high"], first["scale"]) == pytest.approx((-1, 1.55, 0.01))
    assert (weight["grid"], weight["levels"], weight["scale"]) == ("int4 affine per channel", 16, None)
    assert (weight["low"], weight["high"]) == pytest.approx((-1, 3))


def test_a_folded_weight_shows_its_deployed_range():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
    model[0].weight.data = torch.tensor([[0.0, 1.0], [0.5, 2.0]]).view(2, 2, 1, 1)
    model[1].weight.data.fill_(10)
    report = qat.report(quantized(model, config(), [torch.randn(4, 2, 3, 3)]))
    assert row(report, "0:conv", "weight")["high"] == pytest.approx(20, rel=1e-4)
    assert row(report, "1:batch_norm", "output")["grid"] == "fused"
    assert {row["layer"] for row in report.sites} == {"0"}


def test_what_stays_in_float_has_its_reason(odd):
    with pytest.warns(qat.QatWarning, match="runs in float"):
        odd(torch.randn(1, 16))
    report = qat.report(odd)
    floats = {row["name"].split(" ")[0]: row for row in report.floats}
    assert "skipped" in floats["kept:linear"]["reason"] and floats["kept:linear"]["intended"]
    assert "register_op" in floats[":cumsum"]["reason"] and not floats[":cumsum"]["intended"]
    assert "after the plan" in floats["rare:linear"]["reason"] and not floats["rare:linear"]["intended"]
    assert floats["unused.weight"]["reason"] == NEVER_RAN
    assert [finding["kind"] for finding in report.findings] == ["float", "float"]


def test_an_op_that_only_the_batches_reach_is_listed_and_still_warns_later(odd):
    assert any(row["name"].startswith("rare:linear") for row in qat.report(odd, vectors(1, 1)).floats)
    with pytest.warns(qat.QatWarning, match="runs in float"):
        odd(torch.randn(1, 16))


def test_outputs_without_a_quantizer_are_shown_as_float():
    report = qat.report(quantized(mlp(1), config("a8w8", "activation=null"), vectors()), vectors())
    assert [(row["tensor"], row["grid"]) for row in report.sites] == [
        ("weight", "int8 affine per channel"),
        ("output", "float"),
    ]


def test_before_calibration():
    model = qat.prepare(mlp(), "a8w8", vectors()[0])
    report = qat.report(model)
    assert all(row["low"] is None for row in report.sites) and report.findings[0]["kind"] == "no_range"
    with pytest.raises(qat.QatError, match=r"qat\.calibrate"):
        qat.report(model, vectors())


def test_the_float_precision_lists_every_parameter():
    report = qat.report(qat.prepare(mlp(1), "float", vectors()[0]), vectors())
    assert report.sites == [] and [row["name"] for row in report.floats] == ["fc0.weight", "fc0.bias"]


def test_a_model_in_its_float_warm_up_says_so():
    model = quantized(mlp(), config(), vectors())
    simulation_of(model).enabled = False
    assert qat.report(model).findings[0]["kind"] == "switched_off"


def test_bad_arguments():
    model = quantized(mlp(), config(), vectors())
    for arguments, options, message in [
        ((mlp(),), {}, "not prepared"),
        ((model, vectors()[0]), {}, r"Pass \[batch\]"),
        ((model, iter([])), {}, "no batches"),
        ((model,), {"forward": model}, "no batches"),
        ((model, vectors()), {"sensitivity_passes": -1}, "sensitivity_passes"),
    ]:
        with pytest.raises(qat.QatError, match=message):
            qat.report(*arguments, **options)


@pytest.mark.parametrize("placement", ["runtime", "every_op"])
def test_a_gru_s_initial_state_is_quantized_or_said_not_to_be(placement):
    model = Apply(lambda self, x, state: self.gru(x, state), gru=nn.GRU(6, 8))
    inputs = torch.randn(3, 4, 6), torch.randn(1, 4, 8)
    qat.calibrate(qat.prepare(model, config("a8w8", f"placement={placement}"), inputs), [inputs])
    is_quantized = sum(".input" in name for name in qat.quantizers(model)) == 2
    assert is_quantized == (placement == "every_op")
    assert ("the initial state stays in float" in str(qat.report(model))) != is_quantized
