"""Block matching, masks, teachers and `distillation_loss`, against losses written out by hand."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.methods import distillation_loss, set_teacher
from tests.integrations.lightning.support import Classifier, callback, fit, loader, network
from tests.methods.nets import calibrated, config

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")

WEIGHT = 0.1
BLOCKS = ("methods.distill=2", f"methods.distill_blocks={WEIGHT}")
X = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.arange(6) < torch.tensor([[6], [2], [4]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Tagger(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Linear(8, 8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 5)
        self.reentrant = reentrant

    def forward(self, x, attention_mask=None):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def student(*overrides, **options):
    return calibrated(Tagger(**options), config(*overrides), [X]).train()


def by_hand(model, kept=None):
    """The logits, their divergence from the float model's, and the blocks' mean error over variance."""
    seen, kept = ([], []), torch.ones_like(LENGTHS) if kept is None else kept
    nets = model, Tagger().requires_grad_(False)
    for net, outputs in zip(nets, seen, strict=True):
        for path in ("stem", "blocks.0", "blocks.1"):
            net.get_submodule(path).register_forward_hook(lambda _, __, y, into=outputs: into.append(y[kept]))
    own, theirs = (net(X) for net in nets)
    divergence = F.kl_div(own[kept].log_softmax(1), theirs[kept].softmax(1), reduction="batchmean")
    errors = [F.mse_loss(a, b) / b.var(correction=0) for a, b in zip(*seen, strict=True)]
    return own, divergence, sum(errors) / len(errors)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def task_loss(logits, kept):
    return F.cross_entropy(logits.transpose(1, 2), (torch.arange(18).view(3, 6) % 5).masked_fill(~kept, -100))


@pytest.mark.parametrize("kept", [torch.ones_like(LENGTHS), LENGTHS], ids=["whole", "padded"])
def test_blocks_are_matched_beside_the_users_loss(kept):
    model, plain = student(*BLOCKS), student()
    logits, divergence, blocks = by_hand(plain, kept)
    task = task_loss(logits, kept) * 1024
    sizes = [torch.autograd.grad(loss, logits, retain_graph=True)[0].norm() for loss in (task, divergence)]
    expected = gradients(plain, (task + 2 * sizes[0] / sizes[1] * (divergence + WEIGHT * blocks)) / 5**0.5)
    found = gradients(model, task_loss(model(X), kept) * 1024)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
    logits_only = student("methods.distill=2")
    assert not torch.allclose(found[0], gradients(logits_only, task_loss(logits_only(X), kept) * 1024)[0], rtol=0.01)


def test_outputs_that_agree_do_not_blow_the_blocks_gradient_up():
    model, plain = Tagger(), Tagger()
    for net, overrides in ((model, BLOCKS), (plain, ())):
        net.head.weight.data *= 1e-3
        net.head.bias.data.zero_()
        calibrated(net, config(*overrides, "activation=null"), [X]).train()
    found, unaided = (torch.cat([g.flatten() for g in gradients(n, task_loss(n(X), LENGTHS))]) for n in (model, plain))
    assert found.norm() < 20 * unaided.norm()


def test_rows_and_pixels_with_ignored_labels_are_left_out():
    for net, x, labels in (
        (nn.Linear(8, 4), X[0], torch.tensor([0, 1, -100, 2, -100, 3])),
        (nn.Conv2d(3, 4, 1), X[None], torch.arange(48).view(1, 6, 8) % 4 - 100 * (torch.arange(8) % 4 == 0)),
    ):
        model, x = calibrated(net, config("methods.distill=1"), [x]).train(), x.clone().requires_grad_()
        F.cross_entropy(model(x), labels).backward()
        assert torch.equal(x.grad.any(1), labels >= 0)


@pytest.mark.parametrize("given", ["none", "mask", "attention_mask"])
@pytest.mark.parametrize("training", [True, False])
def test_the_loss_alone(given, training):
    model, plain = student(*BLOCKS).train(training), student().train(training)
    _, divergence, blocks = by_hand(plain, None if given == "none" else LENGTHS)
    inputs = {"x": X, "attention_mask": LENGTHS.long()} if given == "attention_mask" else X
    loss = distillation_loss(model, inputs, mask=LENGTHS if given == "mask" else None)
    torch.testing.assert_close(loss, divergence + WEIGHT * blocks)
    if training:
        torch.testing.assert_close(gradients(model, loss), gradients(plain, divergence + WEIGHT * blocks))


def test_masked_logits_give_a_finite_loss():
    class Masked(Tagger):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.arange(5) == 2, -torch.inf)

    model = calibrated(Masked(), config("methods.distill=1", "activation=null"), [X]).train()
    loss = distillation_loss(model, X)
    assert loss > 0 and all(gradient.isfinite().all() for gradient in gradients(model, loss))


def test_the_teacher_has_the_weights_from_before_rounding_and_the_basis_from_after_equalization():
    def pairs():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(3)), nn.Linear(8, 5))

    model = calibrated(pairs(), config("methods.distill=1", "methods.rounding=compensated"), [X])
    expected = F.kl_div(model.eval()(X).log_softmax(-1), pairs()(X).softmax(-1), reduction="sum") / 18
    torch.testing.assert_close(distillation_loss(model, X), expected)

    fine = config(*BLOCKS, "methods.equalize=true", "weight.bits=16", "activation=null", per_channel=False)
    model = calibrated(pairs(), fine, [X])
    assert not torch.allclose(model[1][0].weight, pairs()[1][0].weight, rtol=0.01)
    assert distillation_loss(model, X) < 1e-6


def test_a_teacher_that_comes_after_rounding_is_warned_of():
    model, images = Classifier(), next(iter(loader()))[0]
    model.net.eval()
    rounded = callback("a8w4")
    qat.calibrate(qat.prepare(model, rounded.config, images, forward=model.net), [images], forward=model.net)
    with pytest.warns(qat.QatWarning, match="teacher has the rounded ones"):
        fit(model, callback("a8w4", "methods.distill=1"), max_steps=1)


def test_checkpointed_blocks_are_matched_or_warned_of():
    models = student(*BLOCKS), student(*BLOCKS, reentrant=False)
    for loss in (lambda model: task_loss(model(X), LENGTHS), lambda model: distillation_loss(model, X)):
        torch.testing.assert_close(*(gradients(model, loss(model)) for model in models))
    hidden = student(*BLOCKS, reentrant=True)
    with pytest.warns(qat.QatWarning, match="blocks.0.*use_reentrant=False"):
        hidden(X)


def test_a_copy_matches_its_own_blocks_and_remove_leaves_no_hook():
    model = student(*BLOCKS)
    expected, twin = gradients(model, task_loss(model(X), LENGTHS)), copy.deepcopy(model)
    torch.testing.assert_close(gradients(twin, task_loss(twin(X), LENGTHS)), expected)
    for net in (model, twin):
        assert not any(module._forward_hooks for module in qat.remove(net).modules())


@pytest.mark.slow
def test_the_compiled_model_matches_its_blocks():
    model = student(*BLOCKS)
    compiled = torch.compile(model, backend="aot_eager")
    for loss in (lambda net: task_loss(net(X), LENGTHS), lambda net: distillation_loss(net, X)):
        expected = gradients(model, loss(model))
        for _ in range(2):
            torch.testing.assert_close(gradients(model, loss(compiled)), expected)


def test_a_teacher_of_the_users_stays_out_of_checkpoints_and_must_be_given_again():
    model, teacher = student(*BLOCKS), nn.Sequential(nn.Dropout(), nn.Linear(8, 5))
    set_teacher(model, teacher)
    expected = F.kl_div(student()(X).log_softmax(-1), teacher[1](X).softmax(-1), reduction="sum") / 18
    torch.testing.assert_close(distillation_loss(model, X), expected)
    assert teacher.training and not any("teacher_" in key for key in model.state_dict())

    loaded = qat.load(Tagger(), model.state_dict()).train()
    with pytest.raises(qat.QatError, match="Give it again"):
        loaded(X)
    set_teacher(loaded, teacher)
    loaded.load_state_dict(student(*BLOCKS).state_dict())
    torch.testing.assert_close(distillation_loss(loaded, X), expected)


def test_mistakes_are_named():
    with pytest.raises(qat.ConfigError, match="distill=1"):
        set_teacher(student(), Tagger())
    with pytest.raises(qat.ConfigError, match="distill=1"):
        distillation_loss(student(), X)
    with pytest.raises(qat.ConfigError, match="distill=1"):
        callback(teacher=network())
    with pytest.raises(qat.QatError, match="runs in float"):
        distillation_loss(Tagger(), X).backward()
    model = student(*BLOCKS)
    with pytest.raises(qat.QatError, match=r"mask has the shape \(6, 3\)"):
        distillation_loss(model, X, mask=LENGTHS.T)
    with pytest.raises(qat.QatError, match="model itself"):
        set_teacher(model, model)
    set_teacher(model, nn.Linear(8, 4))
    with pytest.raises(qat.QatError, match=r"\(3, 6, 5\).*\(3, 6, 4\)"):
        model(X)


class Unlabelled(Classifier):
    def loss(self, batch):
        return distillation_loss(self.net, batch[0])


@pytest.mark.parametrize("teacher", [None, network, lambda: Unlabelled(seed=5)], ids=["own", "network", "module"])
def test_a_lightning_module_trains_on_the_loss_alone(teacher):
    teacher, images = teacher and teacher(), loader().dataset.tensors[0]
    net = Unlabelled().net if teacher is None else getattr(teacher, "net", teacher)
    target, errors = net.eval()(images).softmax(1), []

    class Scores(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            with torch.no_grad():
                errors.append(F.kl_div(module.net(images).log_softmax(1), target, reduction="batchmean"))

    model = Unlabelled(lr=3e-3)
    model.net.eval()
    settings = "weight.bits=2", "methods.distill=1", "methods.rounding=nearest"
    fit(model, callback("a8w4", *settings, teacher=teacher), Scores(), val=loader(8), max_epochs=5)
    assert errors[-1] < 0.6 * errors[0]
