import csv
import itertools

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import qat
from qat.errors import QatError, QatWarning
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import (
    Classifier,
    History,
    callback,
    differing,
    fit,
    is_quantized,
    loader,
    ranges,
    snapshot,
    trainer,
)

NO_REESTIMATION = "methods.reestimate_batchnorm=false"


class Stream:
    """A loader with no length."""

    def __iter__(self):
        return iter(loader())


def test_one_line_trains_a_quantized_model():
    model = Classifier()
    run = fit(model, qat.QuantizationAwareTraining("a8w8"), val=loader(seed=1), max_epochs=8)
    assert is_quantized(model)
    in_float = fit(Classifier(), val=loader(seed=1), max_epochs=8).callback_metrics["loss"]
    assert run.callback_metrics["loss"] < in_float + 0.03 < 0.6  # chance is 0.69


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 24}, {"max_steps": 24, "max_epochs": 100}])
@pytest.mark.parametrize(
    "points", [("6", "12", "18"), ("1 epoch", "2 epochs", "3 epochs"), ("0.25", "0.5", "0.75")], ids=str
)
def test_phases_begin_where_the_schedule_says(points, limit):
    keys = ("start", "freeze_ranges", "freeze_batchnorm")
    overrides = [f"schedule.{key}={point}" for key, point in zip(keys, points, strict=True)]
    history, model = History(), Classifier()
    fit(model, callback("a8w8", NO_REESTIMATION, *overrides), history, val=loader(16), **limit)
    assert (history.first_quantized(), history.last_range_change(), history.last_statistics_change()) == (6, 11, 17)
    assert model.net[1].training, "BatchNorm is handed back as it came"


@pytest.mark.parametrize("options", [{"max_steps": 30}, {"max_epochs": 5}], ids=str)
def test_fractions_work_on_a_loader_with_no_length(options):
    history = History()
    fit(Classifier(), callback("a8w8", "schedule.freeze_ranges=0.9"), history, train=Stream(), **options)
    assert history.last_range_change() == 26


def test_a_run_with_no_known_end_never_freezes():
    history = History()
    fit(Classifier(), callback(), history, train=Stream(), max_epochs=1)
    assert (history.first_quantized(), history.last_range_change()) == (0, 5)


def test_a_fractional_start_needs_a_known_end():
    with pytest.raises(QatError, match="max_steps"):
        fit(Classifier(), callback("a8w8", "schedule.start=0.5"), train=Stream(), max_epochs=1)


def test_a_second_fit_of_the_same_trainer_goes_on_with_the_schedule():
    model, history = Classifier(), History()
    run = fit(model, callback("a8w8", "schedule.start=4", "schedule.freeze_ranges=9"), history)
    run.fit_loop.max_epochs = 2
    run.fit(model, loader())
    assert history.quantized == [False] * 4 + [True] * 8
    assert history.last_range_change() == 8


def test_ranges_move_once_per_optimizer_step():
    history = History()
    quantize = callback("a8w8", "schedule.freeze_ranges=null")
    fit(Classifier(), quantize, history, accumulate_grad_batches=3, gradient_clip_val=0.1, max_epochs=2)
    moved = [bool(differing(before, after)) for before, after in itertools.pairwise(history.ranges)]
    assert [batch for batch, yes in enumerate(moved, start=1) if yes] == [2, 5, 8, 11]


@pytest.mark.parametrize("quantize", [("float",), ("a8w8", "schedule.start=100")], ids=["float", "warm-up"])
@pytest.mark.filterwarnings("ignore::qat.errors.QatWarning")
def test_float_phases_equal_a_run_without_the_callback(quantize):
    states = []
    for callbacks in ([], [callback(*quantize)]):
        model = Classifier(dropout=0.3)
        fit(model, *callbacks, train=loader(shuffle=True), val=loader(16), max_epochs=2)
        states.append(snapshot(model))
    assert not differing(*states)


def test_a_run_that_ends_in_its_warm_up_says_so():
    with pytest.warns(QatWarning, match="still float"):
        fit(Classifier(), callback("a8w8", "schedule.start=100"))


@pytest.mark.parametrize("limits", [{"max_epochs": 5}, {"max_epochs": 5, "min_epochs": 2}], ids=str)
def test_calibrate_mode_changes_no_weight_and_leaves_a_checkpoint(limits):
    model, best = Classifier(), ModelCheckpoint(monitor="loss")
    before = snapshot(model)
    run = fit(model, callback("a8w8", "mode=calibrate"), best, val=loader(16), **limits)
    assert all(key.startswith("_qat") for key in differing(before, snapshot(model)))
    assert run.current_epoch == limits.get("min_epochs", 1)
    assert is_quantized(qat.load(Classifier(), best.best_model_path))


def test_calibrate_mode_can_follow_float_training():
    history = History()
    fit(Classifier(), callback("a8w8", "mode=calibrate", "schedule.start=1.0"), history, max_epochs=2)
    assert history.first_quantized() == 11


def test_the_callback_calibrates_as_the_plain_functions_do():
    model = Classifier()
    fit(model, callback("a8w8", "mode=calibrate", NO_REESTIMATION))
    plain, batches = Classifier(), list(loader())[:2]
    qat.prepare(plain, qat.get_config("a8w8", overrides=["mode=calibrate"]), batches[0], forward=plain.loss)
    qat.calibrate(plain, batches, forward=plain.loss)
    assert not differing(ranges(model), ranges(plain))


@pytest.mark.parametrize("validates", [True, False])
def test_batchnorm_is_reestimated_before_the_checkpoint_that_counts(validates):
    saver = ModelCheckpoint(save_top_k=-1, filename="{epoch}")
    quantize = callback("a16w16", "methods.reestimate_batchnorm=true", "schedule.freeze_batchnorm=null")
    fit(Classifier(), quantize, saver, val=loader(8) if validates else None, max_epochs=2)
    for epoch in (0, 1):
        stored = torch.load(f"{saver.dirpath}/epoch={epoch}.ckpt", weights_only=True)["state_dict"]
        images = loader().dataset.tensors[0]
        convolved = torch.nn.functional.conv2d(images, stored["net.0.weight"], stored["net.0.bias"], padding=1)
        torch.testing.assert_close(stored["net.1.running_mean"], convolved.mean((0, 2, 3)), rtol=0, atol=5e-3)
        torch.testing.assert_close(stored["net.1.running_var"], convolved.var((0, 2, 3)), rtol=0.02, atol=0)


def test_batchnorm_is_reestimated_as_it_freezes_and_never_after():
    history = History()
    quantize = callback("a8w8", "methods.reestimate_batchnorm=true", "schedule.freeze_batchnorm=8")
    model = Classifier()
    fit(model, quantize, history, val=loader(8), max_epochs=3)
    assert history.last_statistics_change() == 8
    assert torch.equal(model.net[1].running_mean, history.statistics[8])


@pytest.mark.parametrize("validated_first", [False, True])
def test_from_scratch_the_ranges_are_those_of_training_mode(validated_first):
    """With its initial statistics, BatchNorm in eval mode would let these tiny inputs stay tiny."""
    model, data = Classifier(), loader(gain=0.01)
    settings = ("a8w8", "activation.observer=minmax", "schedule.freeze_ranges=0", "schedule.freeze_batchnorm=null")
    if validated_first:
        trainer(callback(*settings, calibration_data=data)).validate(model, data, verbose=False)
    quantized = fit(model, callback(*settings), train=data, max_steps=1).callback_metrics["train_loss"]
    in_float = fit(Classifier(), train=data, max_steps=1).callback_metrics["train_loss"]
    assert quantized.item() == pytest.approx(in_float.item(), abs=0.02)
    assert (
        255 * max(scale for name, (_, scale, _) in simulation_of(model).quantizers.ranges().items() if "relu" in name)
        > 1
    )


def test_huge_validation_batches_move_no_range():
    states = []
    for gain in (1, 100):
        model = Classifier()
        fit(model, callback(), val=loader(16, gain=gain), val_check_interval=2)
        fit(model, callback(), val=loader(16, gain=gain), num_sanity_val_steps=2)  # now the sanity check is quantized
        states.append(snapshot(model))
    assert not differing(*states)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
class TestBeforeAnyQuantizedState:
    def test_without_data_it_is_an_error(self, stage):
        model = Classifier()
        with pytest.raises(QatError, match="calibration_data"):
            getattr(trainer(callback()), stage)(model, loader())
        assert simulation_of(model) is None

    def test_given_data_it_calibrates_on_that_alone(self, stage):
        models = [Classifier(), Classifier()]
        for model, gain in zip(models, (1, 100), strict=True):
            getattr(trainer(callback(calibration_data=loader())), stage)(model, loader(gain=gain))
        assert is_quantized(models[0])
        assert not differing(*map(ranges, models))
        fit(models[0], callback())  # state made under inference mode can be trained on

    def test_a_datamodule_gives_its_training_data(self, stage):
        class Data(L.LightningDataModule):
            def setup(self, stage):
                if stage == "fit":
                    self.train = loader()

            def train_dataloader(self):
                return self.train

            def val_dataloader(self):
                return loader(gain=100)

            test_dataloader = predict_dataloader = val_dataloader

        model, reference = Classifier(), Classifier()
        getattr(trainer(callback()), stage)(model, datamodule=Data())
        trainer(callback(calibration_data=list(loader()))).test(reference, loader())
        assert not differing(ranges(model), ranges(reference))


def test_a_step_that_needs_its_optimizer_does_not_stop_calibration_for_a_test():
    class LogsItsRate(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
            return self.loss(batch)

    model = LogsItsRate()
    trainer(callback(calibration_data=loader())).test(model, loader())
    assert is_quantized(model)


def test_empty_calibration_data_is_an_error():
    with pytest.raises(QatError, match="no batch"):
        fit(Classifier(), callback(calibration_data=[]))


def test_range_statistics_and_non_finite_events_are_logged(tmp_path, caplog):
    class Survives(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return loss if loss.isfinite() else None

    batches = list(loader())
    batches[3][0][0, 0, 0, 0] = torch.inf
    model, logger = Survives(), CSVLogger(tmp_path)
    fit(
        model,
        callback(),
        train=torch.utils.data.DataLoader(batches, batch_size=None),
        logger=logger,
        log_every_n_steps=1,
    )
    assert any("NaN or infinite" in message and "net" in message for message in caplog.messages)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["qat/nonfinite_events"]) > 0 for row in rows] == [False] * 3 + [True] * 3
    largest = max(found.scale.max().item() for found in simulation_of(model).quantizers.ranges().values())
    assert float(rows[-1]["qat/activation_scale_max"]) == pytest.approx(largest)
    assert 0 < float(rows[-1]["qat/weight_scale_min"]) <= float(rows[-1]["qat/weight_scale_median"])
