import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.graph import runtime_of
from qat.methods import search_bits
from tests.methods.nets import Residual, calibrated, config, images, mlp


def widths(model):
    return {weight.name: weight.spec.bits for weight in runtime_of(model).weights}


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
    assert runtime_of(model) is None and model.training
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
    assert runtime_of(model) is None
