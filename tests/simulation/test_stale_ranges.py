"""A range fits its data, or the user is told why it does not."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import qat
from qat.export import load_runner
from tests.integrations.lightning.support import fit
from tests.tools import Apply, config, quantize, ranges
from tests.zoo import sqnr

pytestmark = [
    pytest.mark.filterwarnings("error::qat.errors.QatWarning"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

X = torch.randn(256, 8, generator=torch.Generator().manual_seed(1))
LEARNED = "activation.learned=true", "weight.learned=true"
STALE = "the ranges have not followed"


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def in_float(model):
    return qat.remove(copy.deepcopy(model)).eval()


def train(model, steps, rate=0.01, after=qat.step):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(X), X[:, :4] * 4).backward()
        optimizer.step()
        after(model)
    return model


def scales(model):
    return torch.cat([found.scale.flatten() for found in ranges(model).values()])


# How a range starts


def test_ranges_wait_for_a_batch_that_is_not_all_zeros():
    model = qat.prepare(mlp(), config(), X).train()
    for batch in (X * 0, X):
        model(batch).sum().backward()
        qat.step(model)
    assert sqnr(model.eval()(X), in_float(model)(X)) > 30


def test_one_extreme_value_leaves_the_others_their_resolution_or_is_named():
    model, spoilt = mlp(), X.clone()
    spoilt[0, 0] = torch.finfo().min
    qat.prepare(model, config(), X)
    with pytest.warns(qat.QatWarning, match="0:linear.input"):
        qat.calibrate(model, [X, spoilt])


def test_a_quantizer_that_joins_late_covers_the_earlier_batches():
    def run(self, x, adapt):
        x = self.stem(x)
        return self.head(self.adapter(x) if adapt else x)

    exact = Apply(run, stem=nn.Linear(8, 8), adapter=nn.Linear(8, 8), head=nn.Linear(8, 4))
    usual, rare = (X * 10, False), (X, True)
    model = qat.calibrate(qat.prepare(copy.deepcopy(exact), "a8w8", usual), [usual, rare]).eval()
    assert sqnr(model(*usual), exact(*usual)) > 30


def test_calibration_sees_a_streaming_buffer_filled_and_leaves_it_empty():
    def run(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[:, :, 1:].detach())
        return self.conv(window)

    exact, chunks = Apply(run, conv=nn.Conv1d(64, 64, 9)).eval(), list(torch.randn(32, 1, 64, 1))
    exact.register_buffer("past", torch.zeros(1, 64, 8))
    model = qat.calibrate(qat.prepare(copy.deepcopy(exact), "a8w8", chunks[0]), chunks)
    assert not model.past.any()
    assert sqnr(*(torch.cat([each(x) for x in chunks]) for each in (model, exact))) > 25


def test_a_model_that_writes_to_its_input_leaves_the_callers_batch_alone():
    model, batch = Apply(lambda self, x: self.net(x.div_(255)), net=mlp()), X * 255
    qat.calibrate(qat.prepare(model, "a8w8", batch), [batch]).eval()
    assert torch.equal(batch, X * 255)
    assert sqnr(model(X * 255), in_float(model)(X * 255)) > 30


# Ops that run only in eval mode


def with_head(self, x):
    return self.net(x) if self.training else self.net(x).tanh()


def faint():
    model = Apply(with_head, net=mlp())
    for parameter in model.parameters():
        parameter.data *= 0.3
    return model


@pytest.mark.parametrize("overrides", [(), LEARNED, ("activation.observer=histogram_average",)])
def test_the_last_step_measures_what_only_eval_mode_reaches(overrides):
    model = qat.prepare(faint(), config("a8w8", "schedule.freeze_ranges=null", *overrides), X, total_steps=150)
    qat.calibrate(model, [X])
    twin = qat.prepare(in_float(model).net, config("a8w8", *overrides), X)
    qat.calibrate(twin, [X])
    torch.testing.assert_close(train(model, 150).eval()(X), model.net(X).tanh(), rtol=0, atol=1 / 255)
    if overrides != LEARNED:  # the learned range ahead of the tanh still clips
        assert model(X).max() > 0.98
    assert torch.equal(model.net(X), train(twin.train(), 150).eval()(X))


def test_the_callback_measures_it_too():
    class Task(lightning.LightningModule):
        def training_step(self, x):
            return F.mse_loss(self.net(x), x[:, :4] * 4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    task = Task()
    task.net = faint()
    fit(task, qat.QuantizationAwareTraining(config()), train=DataLoader(X, 8), max_epochs=4)
    assert task.net.eval()(X).max() > 0.98


def test_a_loop_without_an_end_is_told_of_it():
    model = train(quantize(faint(), X).train(), 2).eval()
    with pytest.warns(qat.QatWarning, match="Only eval mode reaches :tanh"):
        model(X)


# Weights that change under the ranges


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("reloaded", [False, True])
def test_other_weights_are_noticed_and_calibration_mends_it(training, reloaded):
    model, other = quantize(mlp(), X), mlp()
    model = qat.load(mlp(), model.state_dict()) if reloaded else model
    model.load_state_dict(other.state_dict())
    with pytest.warns(qat.QatWarning, match=STALE):
        model.train(training)(X)
    assert sqnr(qat.calibrate(model, [X]).eval()(X), other(X)) > 30


def test_weights_that_come_with_their_ranges_are_not():
    model, other = quantize(mlp(), X), quantize(mlp(), X)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(X), other(X))


def test_strict_and_export_notice_too(tmp_path):
    model = quantize(mlp(), X, "a8w8", "strict=true")
    model[0].weight.data *= 3
    with pytest.raises(qat.QatError, match="changed by 200%"):
        qat.export(model, tmp_path / "model.pt2", X)


def test_an_average_of_the_parameters_is_noticed():
    model = quantize(mlp(), X).train()
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, 60, after=lambda model: (qat.step(model), average.update_parameters(model)))
    with pytest.warns(qat.QatWarning, match=STALE):
        average.eval()(X)


@pytest.mark.parametrize("overrides", [(), LEARNED])
def test_training_in_eval_mode_is_noticed(overrides):
    with pytest.warns(qat.QatWarning, match=STALE):
        train(quantize(mlp(), X, "a8w8", *overrides), 3, rate=1e-5)


def test_training_without_steps_is_noticed_and_long_accumulation_is_not():
    model = quantize(mlp(), X).train()
    for _ in range(130):
        model(X[:2]).sum().backward()
    qat.step(model)
    with pytest.warns(qat.QatWarning, match=STALE):
        train(model, 130, rate=1e-5, after=id)


def test_an_average_of_state_dicts_has_whole_zero_points(tmp_path):
    model = quantize(mlp(), X).train()
    average = copy.deepcopy(model).eval()

    def update(model):
        qat.step(model)
        for own, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if own.is_floating_point():
                own.lerp_(new, 0.05)

    train(model, 60, after=update)
    before = copy.deepcopy(average.state_dict())
    assert any(value.frac().any() for key, value in before.items() if key.endswith("offset"))
    expected = average(X)
    assert all(
        torch.equal(value, before[key])
        for key, value in average.state_dict().items()
        if "scale" in key or "offset" in key
    )
    assert torch.equal(qat.load(mlp(), before).eval()(X), expected)
    assert sqnr(load_runner(qat.export(average, tmp_path / "model.onnx", X).path)(X)[0], expected) > 50


# Learned ranges


def test_pruning_and_its_removal_leave_learned_scales_alone():
    model = quantize(mlp(), X, "a8w4", *LEARNED).train()
    for change in (lambda: prune.l1_unstructured(model[2], "weight", 0.1), lambda: prune.remove(model[2], "weight")):
        before = scales(model)
        change()
        train(model, 1, rate=0)
        torch.testing.assert_close(scales(model), before, rtol=0.05, atol=0)


@pytest.mark.parametrize("backend", ["auto", "torch_builtins"])
@pytest.mark.parametrize("extra", ["discarded", "zeroed", "frozen"])
def test_a_backward_pass_that_trains_no_weight_moves_no_range(backend, extra):
    clean = quantize(mlp(), X, "a4w4", *LEARNED).train()
    other = copy.deepcopy(clean)
    with qat.set_backend(backend):
        for _ in range(3):
            if extra == "frozen":
                other.requires_grad_(False)
                other(-X.clone().requires_grad_()).sum().backward()
                other.requires_grad_(True)
            else:
                other(-X).sum().backward()
                other.zero_grad(set_to_none=extra == "discarded")
            for model in (clean, other):
                F.mse_loss(model(X), X[:, :4]).backward()
                qat.step(model)
    assert torch.equal(scales(other), scales(clean))
