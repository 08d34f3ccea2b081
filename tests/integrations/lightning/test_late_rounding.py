"""`schedule.compensate`, against a float run and a calibration by hand."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

import qat
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import Classifier, callback, differing, fit, loader, outputs, snapshot
from tests.integrations.lightning.test_resume import resumes_exactly

WEIGHTS_ONLY = {"weight": {"bits": 3, "mapping": "symmetric"}}
LATE = ("schedule.compensate=0.75", "schedule.freeze_batchnorm=null")


class Copies(L.Callback):
    """The float weights before each step, and whether that step computed with them."""

    def __init__(self):
        self.weights, self.in_float = [], []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.weights.append(copy.deepcopy(module.net.state_dict()))
        layer, x = module.net[-1], torch.ones(1, 64)
        self.in_float.append(torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)))


def test_float_steps_then_compensation_then_quantized_steps():
    plain, model, theirs, ours = Classifier(), Classifier(), Copies(), Copies()
    for each in (plain, model):
        each.loss(next(iter(loader())))  # or calibration would first measure the untrained BatchNorm
    fit(plain, theirs, max_epochs=2)
    fit(model, callback(WEIGHTS_ONLY, *LATE), ours, max_epochs=2)
    assert not differing(ours.weights[8], theirs.weights[8])
    assert ours.in_float[:9] == [True] * 9
    assert ours.in_float[10:] == [False] * 2

    plain.net.load_state_dict(theirs.weights[9])
    batches, config = list(loader())[:2], qat.get_config(WEIGHTS_ONLY, overrides="methods.compensate=true")
    qat.calibrate(qat.prepare(plain, config, batches[0], forward=plain.loss), batches, forward=plain.loss)
    assert not differing(ours.weights[9], plain.net.state_dict())
    assert differing(model.net.state_dict(), ours.weights[9])


def test_an_early_checkpoint_is_quantized_and_trains_quantized_elsewhere(tmp_path):
    fit(Classifier(), callback(WEIGHTS_ONLY, *LATE), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_epochs=2)
    model = qat.load(Classifier(), tmp_path / "step=6.ckpt")
    layer, x = model.net[-1], torch.eye(64)
    for training in (False, True):
        assert len((layer.train(training)(x) - layer.bias)[:, 0].round(decimals=5).unique()) <= 8
    assert len(layer.weight[0].unique()) == 64


def test_resuming_before_at_and_after_the_rounding_is_exact(tmp_path):
    precision = ("a8w4", "schedule.compensate=9")
    resumes_exactly(tmp_path, {"every_n_train_steps": 1}, (6, 9, 10), max_epochs=2, precision=precision)


def test_another_run_trains_a_rounded_model_in_float_again():
    model, notes = Classifier(), Copies()
    fit(model, callback(WEIGHTS_ONLY, *LATE), max_steps=4)
    fit(model, callback(WEIGHTS_ONLY, *LATE), notes, max_steps=8)
    assert notes.in_float[1:6] + notes.in_float[7:] == [True] * 5 + [False]
    assert all(table.is_held for table in simulation_of(model).quantizers.tables)


def test_calibration_data_that_can_be_read_only_once():
    model = Classifier()
    fit(model, callback(WEIGHTS_ONLY, *LATE, calibration_data=iter(list(loader(16)))))
    assert all(table.is_held for table in simulation_of(model).quantizers.tables)


def test_a_step_that_differentiates_by_itself_and_an_eval_mode_part_without_gradients():
    class Penalized(Classifier):
        def training_step(self, batch, batch_idx):
            x = batch[0].requires_grad_()
            layer = self.net[0].eval()
            self.seen = torch.equal(layer(x), torch.no_grad()(lambda: layer(x))())
            loss = self.loss((x, batch[1]))
            return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

        def on_train_batch_end(self, *_):
            in_float.append(self.seen)

    model, in_float = Penalized(), []
    fit(model, callback(WEIGHTS_ONLY, *LATE))
    assert in_float[:5] == [True] * 5
    assert all(table.is_held for table in simulation_of(model).quantizers.tables)


def test_a_run_that_began_without_it_resumes_as_it_began(tmp_path):
    whole, resumed = Classifier(), Classifier()
    fit(whole, callback(WEIGHTS_ONLY, LATE[1]), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_epochs=2)
    fit(resumed, callback(WEIGHTS_ONLY, *LATE), ckpt_path=tmp_path / "step=6.ckpt", max_epochs=2)
    assert not differing(snapshot(whole), snapshot(resumed))


def test_a_weight_that_is_frozen_on_the_way_is_not_rounded():
    class Freezes(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 2:
                self.weight = module.net[0].weight.requires_grad_(False).clone()

    model, freezes = Classifier(), Freezes()
    with pytest.warns(qat.QatWarning, match="net.0.weight is not being trained"):
        fit(model, callback(WEIGHTS_ONLY, *LATE), freezes)
    assert torch.equal(model.net[0].weight, freezes.weight)


def frozen(model):
    model.net[0].requires_grad_(False)


def computed(model):
    torch.nn.utils.parametrizations.weight_norm(model.net[0])


OBSTACLES = {
    "EarlyStopping may end": (None, lambda: [EarlyStopping("train_loss")], (), {}),
    "Timer may end": (None, list, (), {"max_time": "01:00:00:00"}),
    "WeightAveraging would": (None, lambda: [WeightAveraging()], (), {}),
    "act on quantized steps": (None, list, ("methods.distill=1",), {}),
    "net.0.weight is not being trained": (frozen, list, (), {}),
    "ModelCheckpoint may find": (None, lambda: [ModelCheckpoint(monitor="train_loss", save_top_k=0)], (), {}),
    "cannot be read again": (None, list, (), {"train": loader(sampler=range(48))}),
    "cannot rewrite net.0": (computed, list, (), {}),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_it_cannot_work_the_run_says_so_and_trains_quantized(reason, caplog):
    change, others, overrides, options = OBSTACLES[reason]
    results = []
    for late in (LATE, LATE[1:]):
        model = Classifier()
        if change:
            change(model)
        with caplog.at_level("INFO", "qat"):
            fit(model, callback(WEIGHTS_ONLY, *late, *overrides), *others(), max_steps=4, **options)
        results.append(outputs(model))
    assert reason in caplog.text
    assert torch.equal(*results)


def test_a_run_that_ends_before_the_rounding_warns():
    model = Classifier()
    with pytest.warns(qat.QatWarning, match="ended before schedule.compensate"):
        fit(model, callback(WEIGHTS_ONLY, "schedule.compensate=100"))
    assert not simulation_of(model).trains_in_float


def test_other_methods_on_resume_leave_the_rounded_weights_their_grids(tmp_path):
    first, second = Classifier(), Classifier()
    fit(first, callback(WEIGHTS_ONLY, "methods.compensate=true"), ModelCheckpoint(tmp_path, "last"))
    changed = callback(WEIGHTS_ONLY, "methods.compensate=true", "methods.oscillation=track")
    fit(second, changed, ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert [key for key in differing(snapshot(first), snapshot(second)) if key.endswith((".scale", "5.weight"))] == [
        "net.5.weight"
    ]
