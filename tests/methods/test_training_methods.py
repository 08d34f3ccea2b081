import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.methods import reestimate_batchnorm, statistics
from qat.simulation.core import simulation_of
from tests.methods.nets import LEARNED, Residual, calibrated, config, images, mlp, scales, train

WEIGHT_ONLY = "activation=null"


def test_a_learned_range_reaches_the_least_squares_one():
    x = torch.randn(4000, 1) + 1
    model = nn.Sequential(nn.Linear(1, 1, bias=False)).requires_grad_(False)
    model[0].weight.fill_(1)
    only_input = {"input_activation": {"bits": 3, "learned": True}, "methods": {"range_lr": 0.02}}
    calibrated(model, only_input, [torch.tensor([[-6.0], [3.0]])])
    errors = []
    for _ in range(250):
        loss = F.mse_loss(model(x), x)
        loss.backward()
        qat.step(model)
        errors.append(loss.item())
    best = F.mse_loss(qat.emulate_int(x, 3, "histogram")[0], x)
    assert errors[0] > 3 * best and sum(errors[-20:]) / 20 < 1.25 * best


def test_scales_stay_positive_and_out_of_the_users_optimizer():
    model = calibrated(Residual(), config(*LEARNED, "methods.range_lr=5"), images())
    assert len(list(model.parameters())) == len(list(Residual().parameters()))
    assert all((scale > 0).all() for scale in scales(train(model, images(6))).values())

    still = calibrated(mlp(4, 4, 4), config(*LEARNED, "methods.range_lr=0"), [torch.randn(8, 4)])
    before = scales(still)["1:relu"]
    train(still, torch.randn(3, 8, 4), torch.optim.AdamW(still.parameters(), weight_decay=10))
    assert scales(still)["1:relu"] == before


def test_the_zero_point_after_a_relu_stays_at_the_end_of_the_grid():
    model = calibrated(Residual(), config(*LEARNED, "activation.bits=3", "methods.range_lr=0.3"), images())
    ranges = simulation_of(train(model, images(10))).quantizers.ranges()
    assert {found.zero_point.item() for name, found in ranges.items() if name.endswith("relu")} == {-4}


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_learned_range_follows_weights_that_shrink_tenfold(per_channel):
    x = torch.randn(8, 16)
    model = calibrated(mlp(16, 4), config(*LEARNED, per_channel=per_channel), [x])
    before = scales(model)["0.weight"]
    model[0].weight.data /= 10
    qat.step(model)
    torch.testing.assert_close(scales(model)["0.weight"], before / 10)


def test_a_layer_that_starts_at_zero_learns_under_a_learned_range():
    x, target = torch.randn(64, 8), torch.randn(8, 2)
    model = nn.Sequential(nn.Linear(8, 2, bias=False))
    nn.init.zeros_(model[0].weight)
    calibrated(model, config(*LEARNED, WEIGHT_ONLY, "weight.mapping=affine"), [x])
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(80):
        optimizer.zero_grad()
        F.mse_loss(model(x), x @ target).backward()
        optimizer.step()
        qat.step(model)
    assert F.mse_loss(model(x), x @ target) < 0.05 * (x @ target).var()


def test_calibrating_an_untrained_norm_is_noted(caplog):
    model = calibrated(Residual(), config(), images())
    assert "never been trained" in caplog.text
    train(model, images())
    caplog.clear()
    qat.calibrate(model, images())
    assert not caplog.text


def conv_norm():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))


def test_reestimation_gives_the_statistics_of_the_quantized_layer():
    batches = [*images(), images(1, seed=1)[0][:3] + 5]
    model = calibrated(conv_norm(), config(WEIGHT_ONLY), batches)
    scale = scales(model)["0.weight"]
    weight = (model[0].weight / scale).round().clamp(-8, 7) * scale
    variance, mean = torch.var_mean(F.conv2d(torch.cat(batches), weight, model[0].bias), [0, 2, 3])
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    reestimate_batchnorm(model, iter([*batches, batches[0] * torch.nan]))
    torch.testing.assert_close((model[1].running_mean, model[1].running_var), (mean, variance))
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"1.running_mean", "1.running_var"}
    assert model[1].training and model[1].momentum == 0.1 and torch.equal(torch.get_rng_state(), random_state)


def test_reestimation_under_one_range_per_tensor_keeps_the_codes_and_centres_the_output():
    batches = [x + 2 for x in images()]
    model = calibrated(conv_norm(), config(WEIGHT_ONLY, per_channel=False), batches).eval()
    reestimate_batchnorm(model, [{"image": x} for x in batches], forward=lambda batch: model(batch["image"]))
    assert model[1].running_var.tolist() == [1, 1, 1]
    assert model(torch.cat(batches)).mean([0, 2, 3]).abs().max() < 1e-5


def test_reestimation_spares_a_frozen_norm_and_names_bad_input():
    model = calibrated(Residual(), config(), images())
    model.stem[1].eval()
    reestimate_batchnorm(model, images())
    assert not model.stem[1].running_mean.any() and model.branch[1].running_mean.all()
    for batches, message in (([], "no batches"), (images()[0], r"\[batch\]")):
        with pytest.raises(qat.QatError, match=message):
            reestimate_batchnorm(model, batches)


def oscillate(mode, steps=300):
    """The first weight's best value lies between two levels, at 0.3; the second one's is a level."""
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[0.0, 0.0]])
    settings = config(WEIGHT_ONLY, "weight.scale=1", f"methods.oscillation={mode}", per_channel=False)
    optimizer, levels = torch.optim.SGD(calibrated(model, settings, [torch.eye(2)]).parameters(), 0.05), []
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.eye(2)).flatten()
        (output - torch.tensor([0.3, 3.0])).square().sum().div(2).backward()
        optimizer.step()
        qat.step(model)
        levels.append(output.detach())
    levels = torch.stack(levels)
    return model, int((levels[150:, 0].diff() != 0).sum()), levels[-1].tolist()


def test_tracking_finds_the_weight_that_oscillates_and_changes_nothing():
    (plain, flips, _), (tracked, _, _) = oscillate("none"), oscillate("track")
    assert flips > 50 and torch.equal(plain[0].weight, tracked[0].weight)
    assert statistics(tracked) == {"oscillating_share": 0.5, "frozen_share": 0}
    assert statistics(plain) == {}


def test_freezing_holds_a_weight_at_its_usual_level():
    model, flips, levels = oscillate("freeze")
    assert (flips, levels) == (0, [0, 3])
    assert statistics(model) == {"oscillating_share": 0, "frozen_share": 0.5}


def test_under_one_folded_range_a_frozen_weight_keeps_its_value():
    switches = "methods.oscillation=freeze", "methods.oscillation_threshold=0.005"
    model = train(calibrated(Residual(), config(*switches, per_channel=False), images()), images(15))
    convolutions = [module.weight for module in model.modules() if isinstance(module, nn.Conv2d)]
    before = torch.cat([weight.detach().flatten() for weight in convolutions])
    train(model, [x * 3 for x in images(3, seed=1)])
    unmoved = (torch.cat([weight.flatten() for weight in convolutions]) == before).float().mean()
    assert 0.05 < unmoved < 0.9


def test_dampening_calms_a_weight_without_holding_it():
    model, flips, levels = oscillate("dampen")
    assert flips < 10 and levels[1] == 3 and statistics(model)["frozen_share"] == 0


def test_noise_quantizes_a_fresh_share_in_training_and_everything_in_eval():
    eye = torch.eye(100)
    settings = config(WEIGHT_ONLY, "methods.quantized_share=0.3")
    model = calibrated(nn.Sequential(nn.Linear(100, 100, bias=False)), settings, [eye])
    first, second, deployed = model(eye).T, model(eye).T, model.eval()(eye).T
    assert max(len(row.unique()) for row in deployed) <= 16
    assert ((first == deployed) | (first == model[0].weight)).all()
    assert (first == deployed).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert ((first == deployed) & (second == deployed)).float().mean().item() == pytest.approx(0.09, abs=0.02)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("kind", ["kl", "mse"])
@pytest.mark.parametrize("loss_scale", [1.0, 1024.0])
def test_distillation_equals_a_hand_written_loss(kind, loss_scale):
    x, labels, teacher = images()[0], torch.arange(8) % 4, Residual()
    switches = ["methods.distill=2", f"methods.distill_loss={kind}", "methods.distill_temperature=3"]
    model, plain = (calibrated(copy.deepcopy(teacher), config(*own), images()) for own in (switches, []))
    for student in (model, plain):
        student.head.weight.data *= 1.5

    output, answer = plain(x), teacher.eval()(x).detach()
    task = F.cross_entropy(output, labels) * loss_scale
    soft = F.kl_div((output / 3).log_softmax(1), (answer / 3).softmax(1), reduction="sum")
    extra = soft if kind == "kl" else F.mse_loss(output, answer)
    sizes = [torch.autograd.grad(loss, output, retain_graph=True)[0].norm() for loss in (task, extra)]
    expected = gradients(plain, (task + 2 * sizes[0] / sizes[1] * extra) / 5**0.5)
    got = gradients(model, F.cross_entropy(model(x), labels) * loss_scale)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5 * loss_scale)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_distillation_reaches_a_loss_that_the_model_computes_and_fires_its_hooks_once():
    class WithOwnObjective(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 8, 3)

        def forward(self, x):
            logits = self.net(x)
            return {"loss": F.cross_entropy(logits, torch.arange(len(x)) % 3), "logits": logits}

    x, start, calls = torch.randn(9, 4), WithOwnObjective(), []
    models = [calibrated(copy.deepcopy(start), config(f"methods.distill={weight}"), [x]) for weight in (0, 1)]
    models[1].register_forward_hook(lambda *_: calls.append(1))
    plain, distilled = (gradients(model, model(x)["loss"]) for model in models)
    assert not torch.allclose(plain[0], distilled[0], atol=1e-3) and calls == [1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_noise_and_distillation_give_the_same_gradients_under_checkpointing(reentrant):
    x = torch.randn(8, 4, requires_grad=True)
    model = calibrated(mlp(4, 8, 3), config("methods.distill=1", "methods.quantized_share=0.5"), [x])
    results = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(x).square().sum().backward()
        results.append([parameter.grad.clone() for parameter in model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("setting", ["distill=-1", "quantized_share=0", "oscillation=stop", "reestimate_batches=0"])
def test_bad_switches_are_named(setting):
    with pytest.raises(qat.ConfigError, match="methods." + setting.partition("=")[0]):
        config(f"methods.{setting}")


@pytest.mark.parametrize("per_channel", [False, True])
def test_frozen_weights_do_not_drift_with_a_learned_range(per_channel):
    model, x = nn.Linear(32, 8), torch.randn(64, 32)
    start = model.weight.detach().clone()
    methods = {"oscillation": "freeze", "range_lr": 0.03}
    settings = {"weight": {"bits": 8, "learned": True}, "per_channel": per_channel, "methods": methods}
    qat.calibrate(qat.prepare(model, qat.get_config(settings), x), [x])
    optimizer, sizes = torch.optim.Adam(model.parameters(), 3e-3), []
    for x in torch.randn(200, 64, 32):
        optimizer.zero_grad()
        (model(x) - x @ start.T - torch.randn(64, 8)).square().mean().backward()
        optimizer.step()
        qat.step(model)
        sizes.append((model.weight.norm() / start.norm()).item())
    assert qat.methods.statistics(model)["frozen_share"] > 0.5
    assert 0.9 < min(sizes) <= max(sizes) < 1.1
