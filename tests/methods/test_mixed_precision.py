import copy
import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.methods import search_bits
from qat.simulation.core import simulation_of
from tests.methods.nets import Residual, calibrated, config, images, mlp, train


def widths(model):
    return {weight.name: weight.spec.bits for weight in simulation_of(model).quantizers.weights}


def test_sensitivity_is_what_calibration_of_that_layer_alone_gives():
    model, x = Residual().eval(), images()[0]
    found = search_bits(model, config(per_channel=False), [x], average_bits=4, bits=(3, 8))
    alone = config("activation=null", "weight.bits=3", "include=[branch.3,branch.4]", per_channel=False)
    error = calibrated(copy.deepcopy(model), alone, [x]).eval()(x) - model(x)
    assert found.sensitivity["branch.3"][3] == pytest.approx(
        (error.square().sum() / model(x).square().sum()).item(), rel=1e-2
    )


@pytest.mark.parametrize("budget", [2, 2.7, 3.5, 5.2, 8])
def test_the_choice_is_the_best_that_fits(budget):
    found = search_bits(mlp(6, 30, 12, 20, 3), config(), [torch.randn(32, 6)], average_bits=budget)
    choices = [dict(zip(found.sizes, bits, strict=True)) for bits in itertools.product((2, 3, 4, 8), repeat=4)]

    def size(choice):
        return sum(bits * found.sizes[name] for name, bits in choice.items())

    def error(choice):
        return sum(found.sensitivity[name][bits] for name, bits in choice.items())

    assert found.average_bits <= budget
    assert error(found.bits) == pytest.approx(min(error(c) for c in choices if size(c) <= budget * 840), rel=1e-3)


def test_the_yaml_is_an_ordinary_precision_and_the_model_is_untouched(tmp_path):
    model = Residual()
    before = copy.deepcopy(model.state_dict())
    found = search_bits(model, config("methods.equalize=true", per_channel=False), images(1), max_bytes=120)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert simulation_of(model) is None and model.training
    assert len(set(found.bits.values())) > 1 and all(name in str(found) for name in found.bits)

    found.save(tmp_path / "mixed.yaml")
    chosen = widths(qat.prepare(model, tmp_path / "mixed.yaml", images()[0]))
    assert chosen == {f"{name}.weight": bits for name, bits in found.bits.items()}
    assert sum(model.get_parameter(name).numel() * bits for name, bits in chosen.items()) <= 120 * 8


def test_tied_nested_and_skipped_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = nn.Parameter(torch.randn(8, 8))
            self.embed, self.inner, self.skipped = nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 8)
            self.out = nn.Linear(8, 10)
            self.out.weight = self.embed.weight

        def forward(self, ids):
            return self.out(self.skipped(self.inner(F.linear(self.embed(ids), self.own))))

    model, ids = Model(), torch.arange(10)
    found = search_bits(model, config("rules=[{match:skipped,skip:true}]"), [ids], average_bits=5)
    assert found.sizes == {"embed": 80, "": 64, "inner": 64}
    expected = {"embed.weight": found.bits["embed"], "own": found.bits[""], "inner.weight": found.bits["inner"]}
    assert widths(qat.prepare(model, found.config, ids)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"average_bits": 1.5}, "too small.* 4 bytes"),
        ({"average_bits": 4, "bits": ()}, "empty"),
        ({"average_bits": 4, "bits": (1, 4)}, "bits"),
    ],
)
def test_mistakes_are_named_and_leave_a_float_model(options, message):
    model = mlp(4, 4)
    with pytest.raises(qat.ConfigError, match=message):
        search_bits(model, config(), [torch.randn(2, 4)], **options)
    assert simulation_of(model) is None


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_switch_gives_what_searching_first_does(per_channel):
    model, batches = Residual(), images()
    found = search_bits(model, config(per_channel=per_channel), batches, average_bits=4.5, bits=(3, 4, 8))
    expected = calibrated(copy.deepcopy(model), found.config, batches)
    switched = config("methods.average_bits=4.5", "methods.bit_choices=[3,4,8]", per_channel=per_channel)
    assert widths(calibrated(model, switched, batches)) == widths(expected)
    assert len(set(widths(model).values())) > 1
    for trained in (train(model, batches), qat.load(Residual(), model.state_dict())):
        assert simulation_of(trained).config == replace(found.config, methods=simulation_of(trained).config.methods)
    assert torch.equal(trained.eval()(batches[0]), train(expected, batches).eval()(batches[0]))


def test_training_with_an_unspent_budget_is_refused():
    model = qat.prepare(Residual(), config("methods.average_bits=3"), images()[0])
    with pytest.raises(qat.QatError, match=r"average_bits.*qat\.calibrate"):
        train(model, images(1))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("methods.average_bits=1.5", "at least 2"),
        ("methods.bit_choices=[]", "list of widths"),
        ("methods.bit_choices=[4,32]", "list of widths"),
        ("target=arm", r"cannot run a8w2 \(methods.bit_choices\)"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_with_the_config(override, message):
    with pytest.raises(qat.ConfigError, match=message):
        qat.get_config("a8w4", overrides=["methods.average_bits=5", override])
