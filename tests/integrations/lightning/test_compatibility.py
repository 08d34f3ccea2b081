"""Lightning's stock callbacks, beside ours, in either order."""

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import qat
from qat.errors import QatWarning
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import (
    Classifier,
    History,
    callback,
    dataset,
    differing,
    fit,
    is_quantized,
    loader,
    outputs,
    ranges,
    snapshot,
    trainer,
)

either_order = pytest.mark.parametrize("order", [1, -1], ids=["ours first", "ours last"])


class Scripted(Classifier):
    """Scores best in its first two epochs."""

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("score", [0.2, 0.1, 0.9, 0.7, 0.8, 0.8, 0.8, 0.8][self.current_epoch])


def test_best_is_never_a_warm_up_checkpoint():
    best = stock.ModelCheckpoint(monitor="score")
    fit(Scripted(), callback("a8w8", "schedule.start=2 epochs"), best, val=loader(8), max_epochs=5)
    assert "epoch=3" in best.best_model_path
    assert is_quantized(qat.load(Classifier(), best.best_model_path))


def test_best_is_never_from_the_float_run_that_was_resumed(tmp_path):
    first, second = (stock.ModelCheckpoint(tmp_path, monitor="score") for _ in range(2))
    fit(Scripted(), first, val=loader(8), max_epochs=2)
    fit(Scripted(), callback(), second, val=loader(8), max_epochs=5, ckpt_path=first.best_model_path)
    assert "epoch=3" in second.best_model_path
    assert not is_quantized(qat.load(Classifier(), first.best_model_path)), "the float file is kept"


def test_testing_a_float_checkpoint_is_not_silent(tmp_path):
    every = stock.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    model = Classifier()
    run = fit(model, callback("a8w8", "schedule.start=1 epoch", calibration_data=loader()), every, max_epochs=2)
    with pytest.warns(QatWarning, match="float checkpoint"):
        run.test(model, loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert is_quantized(model)


@pytest.mark.parametrize(
    "options", [{"patience": 2}, {"patience": 1}, {"patience": 2, "stopping_threshold": 0.15}], ids=str
)
@either_order
def test_early_stopping_judges_only_quantized_epochs(options, order):
    model = Scripted()
    callbacks = [callback("a8w8", "schedule.start=2 epochs"), stock.EarlyStopping("score", **options)]
    run = fit(model, *callbacks[::order], val=loader(8), max_epochs=8)
    assert run.current_epoch == 4 + options["patience"]
    assert is_quantized(model)


def test_a_plateau_scheduler_forgets_float_scores():
    class Plateau(Scripted):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    run = fit(Plateau(), callback("a8w8", "schedule.start=2 epochs"), val=loader(8), max_epochs=4)
    assert run.optimizers[0].param_groups[0]["lr"] == 0.01


@either_order
@pytest.mark.parametrize("prepared", [False, True])
def test_weight_averaging(order, prepared, tmp_path):
    def run(ckpt_path=None):
        model, folder = Classifier(), tmp_path / ("again" if ckpt_path else "first")
        if prepared:
            trainer(callback(calibration_data=loader())).validate(model, loader(8), verbose=False)
        callbacks = [callback(), stock.EMAWeightAveraging(decay=0.8)][::order]
        every = stock.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        return model, fit(model, *callbacks, every, val=loader(8), max_epochs=2, ckpt_path=ckpt_path)

    model, finished = run()
    stored = torch.load(tmp_path / "first/epoch=1.ckpt", weights_only=True)
    assert not torch.equal(stored["state_dict"]["net.5.weight"], stored["current_model_state"]["net.5.weight"])
    loaded = qat.load(Classifier(), stored)
    assert is_quantized(loaded)
    assert torch.equal(outputs(loaded), outputs(model))
    assert loaded.eval().loss(next(iter(loader(8)))).item() == pytest.approx(finished.callback_metrics["loss"].item())
    resumed, _ = run(tmp_path / "first/epoch=0.ckpt")
    assert not differing(snapshot(model), snapshot(resumed))


@either_order
def test_stochastic_weight_averaging_still_gets_its_batchnorm_pass(order):
    model = Classifier()
    averaging = stock.StochasticWeightAveraging(1e-2, swa_epoch_start=2, annealing_epochs=1)
    seen = []
    notes = stock.LambdaCallback(on_train_batch_start=lambda *_: seen.append(model.net[5].weight.clone()))
    fit(model, *[callback("a8w8", "schedule.freeze_batchnorm=0.5"), averaging][::order], notes, max_epochs=4)
    average = averaging._average_model.net
    assert is_quantized(model)
    assert torch.equal(seen[-1], average[5].weight)
    convolved = torch.nn.functional.conv2d(dataset().tensors[0], average[0].weight, average[0].bias, padding=1)
    torch.testing.assert_close(model.net[1].running_var, convolved.var((0, 2, 3)), rtol=0.1, atol=0)


@either_order
def test_pruning(order):
    model, last = Classifier(), stock.ModelCheckpoint()
    pruning = stock.ModelPruning("l1_unstructured", [(model.net[0], "weight"), (model.net[5], "weight")], amount=0.3)
    history = History()
    fit(model, *[callback("a8w4"), pruning][::order], history, last, max_epochs=2)
    zeros = sum((model.net[i].weight == 0).sum() for i in (0, 5)) / sum(model.net[i].weight.numel() for i in (0, 5))
    assert zeros == pytest.approx(0.51, abs=0.02)
    assert history.ranges[0].keys() == history.ranges[-1].keys()
    assert torch.equal(outputs(qat.load(Classifier(), last.best_model_path)), outputs(model))
    assert is_quantized(model)


def test_the_tuners_leave_the_run_as_it_would_have_been():
    class Tunable(Classifier):
        batch_size = 8

        def train_dataloader(self):
            return DataLoader(dataset(), batch_size=self.batch_size)

        val_dataloader = train_dataloader

        def on_train_batch_start(self, *_):
            assert simulation_of(self) is not None, "the trial steps are quantized"

    states = []
    for tune in (False, True):
        model, run = Tunable(), trainer(callback(), max_epochs=1)
        if tune:
            assert len(Tuner(run).lr_find(model, num_training=15, update_attr=False).results["loss"]) > 5
            assert Tuner(run).scale_batch_size(model, max_trials=2) > 2
            model.batch_size = 8
            run = trainer(callback(), max_epochs=1)
        run.fit(model)
        states.append(snapshot(model))
    assert not differing(*states)


@pytest.mark.parametrize("prepared", [False, True])
def test_the_learning_rate_finder_as_a_callback(prepared):
    models = Classifier(), Classifier()
    finder = stock.LearningRateFinder(num_training_steps=15, max_lr=100, update_attr=False)
    for model, extra in zip(models, ([], [finder]), strict=True):
        if prepared:
            trainer(callback(calibration_data=loader())).validate(model, loader(8), verbose=False)
        fit(model, callback(), *extra)
    assert finder.optimal_lr.results["loss"]
    assert not differing(*map(ranges, models))


def test_backbone_finetuning():
    class Transfer(Classifier):
        def __init__(self):
            super().__init__()
            self.backbone = self.net[:3]

    model = Transfer()
    before = model.net[0].weight.clone()
    fit(model, callback(), stock.BackboneFinetuning(1, train_bn=False), max_epochs=2)
    assert not torch.equal(before, model.net[0].weight)
    assert is_quantized(model)


def test_callbacks_that_watch_or_pace_the_run(tmp_path):
    model = Classifier()
    others = [
        stock.GradientAccumulationScheduler({0: 1, 1: 3}),
        stock.LearningRateMonitor(),
        stock.DeviceStatsMonitor(cpu_stats=False),
        stock.ModelSummary(max_depth=2),
        stock.Timer("00:01:00:00"),
        stock.TQDMProgressBar(),
        stock.LambdaCallback(),
        stock.OnExceptionCheckpoint(tmp_path),
    ]
    options = {"logger": CSVLogger(tmp_path), "enable_progress_bar": True, "log_every_n_steps": 1, "profiler": "simple"}
    assert fit(model, callback(), *others, val=loader(8), max_epochs=2, **options).global_step == 8
    assert is_quantized(model)


def test_the_module_may_bring_the_callback_itself():
    class Brings(Classifier):
        def configure_callbacks(self) -> L.Callback:
            return callback()

    model = Brings()
    run = fit(model, stock.ModelCheckpoint())
    expected = outputs(model)
    run.test(model, loader(), ckpt_path="best", verbose=False)
    assert is_quantized(model)
    assert torch.equal(outputs(model), expected)
