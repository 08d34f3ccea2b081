"""`search_precision`, judged by calibrating a fresh model under the file that it writes."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.methods import search_precision
from qat.methods.widening import Ladder
from qat.simulation.core import simulation_of
from tests.methods.nets import calibrated, config, mlp

BATCHES, (HELD_OUT,) = (list(torch.randn(n, 256, 16, generator=torch.Generator().manual_seed(n))) for n in (2, 1))


def network(outlier_in):
    """Four bits suit all of it but one tensor, in which one value dwarfs those that matter."""
    torch.manual_seed(0)
    model = mlp(16, 16, 16, 6).eval().requires_grad_(False)
    for layer in model[::2]:
        layer.weight.copy_(torch.randint(-7, 8, layer.weight.shape) / 16)
        layer.weight[:, 0], layer.bias[:] = 7 / 16, 0
    model[0].weight[3], model[0].bias[3] = 0, 0  # a hidden value that is constant
    if outlier_in == "weight":
        model[2].weight[:, 3] = 4
    else:
        model[0].bias[3], model[2].weight[:, 3] = 500, 0
    return model


def agreement(model, other):
    return float((model(HELD_OUT).argmax(1) == other(HELD_OUT).argmax(1)).float().mean())


@pytest.mark.parametrize(("outlier_in", "expected"), [("weight", {"2.weight": 8}), ("activation", {"1:relu": 16})])
def test_it_widens_the_one_tensor_at_fault_and_the_file_keeps_the_bound(tmp_path, outlier_in, expected):
    model, start = network(outlier_in), config("weight.mapping=symmetric_no_clip")
    found = search_precision(model, start, BATCHES, max_loss=0.1, validation=[HELD_OUT])
    assert found.trials[0] > 0.1
    assert simulation_of(model) is None
    torch.testing.assert_close(model.state_dict(), network(outlier_in).state_dict(), rtol=0, atol=0)

    found.save(tmp_path / "found.yaml")
    widened, plain = (
        calibrated(copy.deepcopy(model), each, BATCHES) for each in (tmp_path / "found.yaml", found.config)
    )
    assert 1 - agreement(widened, model) == pytest.approx(found.loss) == 1 - agreement(plain, model)
    assert found.loss <= 0.1
    assert {name: qat.quantizers(widened)[name].spec.bits for name in found.bits} == found.bits
    assert found.bits == expected
    assert next(iter(found.bits)) in str(found)


def test_a_metric_of_the_users_with_weights_that_calibration_rewrites():
    model, start = mlp(16, 16, 16, 6), config("methods.compensate=true", "activation.bits=4")
    before, exact = copy.deepcopy(model), model(HELD_OUT).detach()

    def metric(net):
        assert not net.training
        return -float((net(HELD_OUT) - exact).square().mean())

    bound = float(exact.var()) / 1000
    found = search_precision(model, start, BATCHES, max_loss=bound, metric=metric)
    assert {name.endswith("weight") for name in found.bits} == {True, False}
    assert -metric(calibrated(before, found.config, BATCHES).eval()) == pytest.approx(found.loss)
    assert found.loss <= bound < found.trials[0]
    assert model.training and torch.equal(model(HELD_OUT), exact)


def test_a_precision_that_suffices_stays():
    found = search_precision(mlp(16, 6), "a8w8", BATCHES, max_loss=0.5, validation=[HELD_OUT])
    assert (found.bits, found.config, found.average_bits) == ({}, qat.get_config("a8w8"), 8)


@pytest.mark.parametrize(("target", "widest"), [("xnnpack", 8), ("arm", 16), ("qualcomm", 16)])
def test_every_step_is_one_that_the_target_runs(target, widest):
    start = qat.get_config("a8w4", target=target)
    simulation = simulation_of(qat.prepare(mlp(16, 16, 16, 6), start, HELD_OUT))
    noise = {q.name: 1.0 if q.weight else 100.0 for q in simulation.plan.quantizers}  # so activations ask first
    ladder = Ladder(start, simulation.flow, simulation.plan, noise, (8, 16))
    for count in range(len(ladder) + 1):
        plan = simulation_of(qat.prepare(mlp(16, 16, 16, 6), ladder.config(count), HELD_OUT)).plan
        layers = [
            (site.input_grid, site.weights[1]) for site in plan.sites if site.weights and site.input_grid is not None
        ]
        pairs = {f"a{plan.quantizers[a].spec.bits}w{plan.quantizers[w].spec.bits}" for a, w in layers}
        assert pairs <= set(start.target.precisions)
    assert {q.spec.bits for q in plan.quantizers if q.weight} == {8}
    assert max(q.spec.bits for q in plan.quantizers) == widest


def test_layers_that_the_target_joins_are_widened_together():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(32, 32) for _ in range(4))

        def forward(self, x):
            return self.o_proj(self.q_proj(x) * self.k_proj(x) + self.v_proj(x))

    start = qat.get_config("w4g32", target="vllm")
    simulation = simulation_of(qat.prepare(Attention(), start, torch.randn(2, 32)))
    ladder = Ladder(start, simulation.flow, simulation.plan, {"k_proj.weight": 9.0, "o_proj.weight": 1.0}, (8,))
    assert ladder.widths(1) == dict.fromkeys(("q_proj.weight", "k_proj.weight", "v_proj.weight"), 8)


def test_mistakes_and_a_bound_out_of_reach_leave_the_model_as_it_was():
    model = network("activation")
    attempts = {
        r"target 'xnnpack' runs keeps the loss within 0\.01. With all 3": {
            "config": qat.get_config("a8w4", target="xnnpack")
        },
        "either validation": {"validation": None},
        "max_loss is -1": {"max_loss": -1},
        "bits is": {"bits": ()},
        r"Pass \[batch\]": {"validation": HELD_OUT},
        "no logits": {"forward": lambda batch: model(batch).sum()},
        "metric is nan": {"validation": None, "metric": lambda _: float("nan")},
    }
    for message, changes in attempts.items():
        usual = {"config": "a8w4", "batches": BATCHES, "max_loss": 0.01, "validation": [HELD_OUT]}
        with pytest.raises(qat.QatError, match=message):
            search_precision(model, **usual | changes)
    assert simulation_of(model) is None
    torch.testing.assert_close(model.state_dict(), network("activation").state_dict(), rtol=0, atol=0)
