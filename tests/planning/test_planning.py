"""Where quantizers go, and what stays in float."""

import copy
import importlib.util
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.checkpoint.state import restore
from qat.simulation.core import simulation_of
from tests import zoo
from tests.tools import Apply, Residual, config, levels, quantize, ranges, sites
from tests.zoo import sqnr

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")


def test_one_quantizer_after_a_fused_group():
    model = quantize(Residual(), torch.randn(4, 3, 8, 8))
    activations = [
        "stem:conv.input",
        "relu:relu",
        "conv:conv",
        "swish:hardswish",
        "relu:relu#2",
        ":mean",
        "head:linear",
    ]
    assert ranges(model).keys() == {*activations, "stem.weight", "conv.weight", "head.weight"}
    assert simulation_of(model).plan.float_parameters == {}


def test_a_result_with_two_readers_is_not_fused():
    def run(self, x):
        y = self.conv(x)
        return self.norm(y).relu() + y

    model = quantize(Apply(run, conv=nn.Conv1d(2, 2, 1), norm=nn.BatchNorm1d(2)), torch.randn(4, 2, 8))
    assert "conv:conv" in ranges(model)
    assert sites(model)["norm:batch_norm"].folded_into is None


def test_targets_decide_what_fuses_and_shares():
    x = torch.randn(2, 3, 8, 8)
    arm = sites(quantize(zoo.UNet(), x, target="arm"))
    assert arm[":cat"].output == arm["middle.2:relu"].output == arm["down2.2:relu"].output
    wide = sites(quantize(zoo.UNet(), x, "a16w8", target="arm"))
    assert wide["down1.1:batch_norm"].output == wide["down1.2:relu"].keeps is not None
    mediatek = sites(quantize(zoo.UNet(), x, target="mediatek"))
    assert mediatek["down1.1:batch_norm"].folded_into is not None
    assert mediatek["down1.2:relu"].output is not None
    assert mediatek[":cat"].float_reason is not None
    assert mediatek["up2.0:conv"].inputs


def test_rules_override_and_skip():
    rules = "rules=[{match: conv, skip: true}, {match: head, weight: {bits: 4}}]"
    model = quantize(Residual(), torch.randn(4, 3, 8, 8), "a8w8", rules, "strict=true")
    assert simulation_of(model).plan.float_parameters == dict.fromkeys(
        ["conv.weight", "conv.bias"], "skipped by the config"
    )
    assert [ranges(model)[name].spec.bits for name in ("stem.weight", "head.weight")] == [8, 4]
    with pytest.warns(qat.QatWarning, match="matches 'haed'"):
        quantize(Residual(), torch.randn(4, 3, 8, 8), "a8w8", "rules=[{match: haed, skip: true}]")


@dataclass
class Result:
    scores: torch.Tensor
    best: torch.Tensor
    loss: torch.Tensor | None


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 8), nn.Linear(8, 300)
        self.head.weight = self.table.weight

    def forward(self, ids, mask, flag=True, targets=None):
        scores = self.head(self.table(ids * mask + 1) * mask[..., None])
        loss = None if targets is None else ((scores - targets) ** 2).mean() + F.mse_loss(scores, targets)
        return Result(scores if flag else None, ids * 3 + mask, loss)


def test_integers_containers_tied_weights_and_losses_stay_as_they_are():
    ids, mask, targets = torch.randint(299, (4, 50)), torch.rand(4, 50) > 0.2, torch.randn(4, 50, 300)
    model = quantize(Classifier(), {"ids": ids, "mask": mask, "targets": targets}, "a4w4", "strict=true")
    result = model(ids, mask, flag=True, targets=targets)
    assert torch.equal(result.best, ids * 3 + mask)
    assert levels(result.scores) <= 16
    torch.testing.assert_close(result.loss, 2 * F.mse_loss(result.scores, targets))
    assert model.head.weight is model.table.weight
    assert [name for name in ranges(model) if name.endswith("weight")] == ["table.weight"]


def test_position_tables_stay_in_float():
    model, inputs = zoo.build("llama")
    positions = torch.arange(32)[None]
    expected = model.model.rotary_emb(torch.zeros(1), positions)
    seen = []
    quantize(model, batch := inputs(), "a4w4")
    model.model.rotary_emb.register_forward_hook(lambda module, args, tables: seen.append(tables))
    model(**batch)
    torch.testing.assert_close(seen[0], expected, rtol=0, atol=0)
    assert sum(site.kind == "rms_norm" for site in sites(model).values()) == 5


def test_a_layer_called_twice_has_a_range_per_call_and_one_set_of_codes():
    model = Apply(lambda self, x: (self.layer(x), self.layer(1000 * x)), layer=nn.Linear(8, 8))
    x = torch.randn(64, 8)
    expected = model(x)
    assert all(sqnr(a, b) > 30 for a, b in zip(expected, quantize(model, x)(x), strict=True))
    assert [name for name in ranges(model) if "weight" in name] == ["layer.weight"]


def test_a_loop_of_any_length():
    def run(self, x):
        state = x[0]
        for item in x[1:]:
            state = torch.tanh(self.cell(state) + item)
        return state

    model = Apply(run, cell=nn.Linear(8, 8))
    original = copy.deepcopy(model)
    qat.prepare(model, config("a8w8", "strict=true"), torch.randn(3, 64, 8))
    qat.calibrate(model, [torch.randn(length, 64, 8) for length in (2, 6, 40)]).eval()
    assert sum(site.kind == "tanh" for site in sites(model).values()) == 32
    for length in (2, 5, 100):
        x = torch.randn(length, 8, 8)
        assert 20 < sqnr(original(x), model(x)) < 60


def test_a_train_only_head():
    def run(self, x):
        y = self.body(x).relu()
        return (y, self.auxiliary(y)) if self.training else y

    x = torch.randn(64, 8)
    model = quantize(Apply(run, body=nn.Linear(8, 8), auxiliary=nn.Linear(8, 8)), x, "a4w4", "strict=true")
    assert levels(model.train()(x)[1]) <= 16
    qat.step(model)
    assert "auxiliary:linear" in ranges(model)


def test_an_unseen_branch_warns_once_and_joins_the_plan_when_calibrated():
    x = torch.randn(8, 3, 4, 4)
    x[0, 0, 0, 0] = 1
    model = zoo.Branching()
    original = copy.deepcopy(model)
    strict = quantize(copy.deepcopy(model), x, "a8w8", "strict=true")
    with pytest.raises(qat.QatError, match="large:linear would run in float"):
        strict(-x)
    with pytest.warns(qat.QatWarning) as caught:
        quantize(model, x)(-x)
    assert [str(warning.message).split(" runs")[0].split(" (")[0] for warning in caught] == [
        "large:linear",
        ":mul",
        "A path through head:linear",
    ]
    model(-x)

    before = ranges(model)["relu:relu"].scale
    qat.calibrate(model, [-x])
    assert simulation_of(model).sites.unplanned == {}
    assert torch.equal(ranges(model)["relu:relu"].scale, before)
    assert ranges(model)[":mul#2"].scale > 30 * ranges(model)[":mul"].scale
    assert 30 < sqnr(original(-x), model(-x)) < 60


@pytest.mark.parametrize("name", ["first:linear", "last:linear"])
def test_a_path_that_leaves_out_a_recorded_op_is_not_silently_float(name):
    def run(self, x, flag):
        if name == "last:linear":
            return self.last(self.first(x) if flag else x)
        y = self.first(x)
        return y.relu() if flag else y

    x = torch.randn(64, 4)
    model = quantize(Apply(run, first=nn.Linear(4, 4), last=nn.Linear(4, 4)), (x, True), "a4w4")
    with pytest.warns(qat.QatWarning, match=f"A path through {name} runs in float"):
        model(x, False)
    qat.calibrate(model, [(x, True), (x, False)])
    assert levels(model(x, False)) <= 16
    assert name.replace("last:linear", "last:linear.input") in ranges(model)


SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.relu = nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        y = self.relu(self.layer(x) * 50)
        return self.relu(y + x) + y
"""


def test_a_checkpoint_outlives_edits_to_the_source(tmp_path):
    def build(name, source):
        (tmp_path / name).write_text(source)
        spec = importlib.util.spec_from_file_location("net", tmp_path / name)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.Net().eval()

    x = torch.randn(16, 8)
    model = quantize(build("old.py", SOURCE), x, "a4w4")
    renamed = SOURCE.replace("y =", "hidden =").replace("(y + x) + y", "(\n            hidden + x\n        ) + hidden")
    edited = build("new.py", "# A comment.\n" + renamed)
    restore(edited, model.state_dict())
    edited.load_state_dict(model.state_dict())
    assert torch.equal(edited(x), model(x))


def test_preparing_twice_is_an_error():
    model = quantize(Residual(), x := torch.randn(1, 3, 8, 8))
    with pytest.raises(qat.QatError, match="This model is already prepared"):
        qat.prepare(model, "a8w8", x)
    with pytest.raises(qat.QatError, match="submodule '0' is already prepared"):
        qat.prepare(nn.Sequential(model), "a8w8", x)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_mode_active(kind):
    def fail(self, x):
        if x.shape[0] == 3:
            raise kind("three")
        return x * 2

    model, good, bad = nn.Sequential(nn.Linear(4, 4), Apply(fail)), torch.randn(2, 4), torch.randn(3, 4)
    with pytest.raises(kind, match="three"):
        qat.prepare(model, "a8w8", bad)
    assert simulation_of(model) is None
    expected = quantize(model, good)(good)
    for run in (lambda: model(bad), lambda: qat.calibrate(model, [100 * good, bad])):
        with pytest.raises(kind, match="three"):
            run()
        assert not torch.overrides.has_torch_function((good,))
    assert torch.equal(qat.calibrate(model, [good])(good), expected)


def test_preparing_leaves_buffers_modes_and_the_random_state():
    model, x = nn.Sequential(Residual(), nn.Dropout()), torch.randn(1, 3, 1, 1)
    model[0].conv.eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    qat.calibrate(qat.prepare(model, config(), x), [x])
    assert all(torch.equal(model.state_dict()[key], value) for key, value in state.items())
    assert torch.equal(torch.get_rng_state(), random)
    assert [model.training, model[0].conv.training, model[0].norm.training] == [True, False, True]


def test_ops_between_modules_that_no_forward_holds_are_listed():
    model, x = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}), torch.randn(16, 4)
    with pytest.warns(qat.QatWarning, match="gelu: runs outside every module's forward"):
        qat.prepare(model, config(), x, forward=lambda x: model.b(F.gelu(model.a(x * 2))).square().mean())
    assert [name for name, site in sites(model).items() if not site.intended] == [":gelu"]


def test_values_written_into_slices_are_followed():
    def run(self, x):
        joined = x.new_zeros(2, *x.shape)
        joined[0].copy_(x.sigmoid())
        joined[1].copy_(x.tanh())
        return self.layer(joined)

    model = quantize(Apply(run, layer=nn.Linear(4, 4)), torch.randn(8, 4))
    assert {":sigmoid", ":tanh", "layer:linear.input"} <= ranges(model).keys()


def test_a_quantizer_of_the_user_is_left_to_itself():
    x = torch.randn(64, 4)
    model = quantize(nn.Sequential(nn.Linear(4, 4), qat.FakeQuantize(), nn.Linear(4, 4)), x, "a8w8", "strict=true")
    assert list(sites(model)) == ["0:linear", "2:linear"]
    assert "2:linear.input" in ranges(model)
    assert torch.equal(model(x), model.train()(x))
