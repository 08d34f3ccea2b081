"""The callback in the package `pytorch_lightning`, against the same run in `lightning`."""

import subprocess
import sys

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F

import qat
from tests.integrations.lightning.support import callback, differing, loader, network, snapshot

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def task(package):
    class Task(qat.QuantizedCheckpointMixin, package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = network(dropout=0.2)

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    return Task()


def fit(package, folder, ckpt_path=None):
    model, saver = task(package), package.callbacks.ModelCheckpoint
    best, every = saver(folder / "best", monitor="loss"), saver(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
    # Unless it is held, this stops the run in its warm-up.
    stopping = package.callbacks.EarlyStopping("loss", stopping_threshold=100)
    callbacks = [callback("a8w4", "schedule.start=7"), best, every, stopping]
    package.Trainer(callbacks=callbacks, max_epochs=2, **QUIET).fit(model, loader(shuffle=True), ckpt_path=ckpt_path)
    assert "_qat.plan" in torch.load(best.best_model_path, weights_only=True)["state_dict"]
    return model


def test_it_fits_checkpoints_and_resumes_as_in_lightning(tmp_path):
    expected = snapshot(fit(L, tmp_path / "oracle"))
    assert not differing(snapshot(fit(pl, tmp_path / "whole")), expected)
    for step in (4, 8):
        resumed = fit(pl, tmp_path / str(step), tmp_path / "whole" / f"step={step}.ckpt")
        assert not differing(snapshot(resumed), expected)
    assert "_qat.plan" in type(resumed).load_from_checkpoint(tmp_path / "whole" / "step=8.ckpt").state_dict()


def test_a_lone_callback_calibrates_for_a_test():
    models = {package: task(package) for package in (L, pl)}
    for package, model in models.items():
        trainer = package.Trainer(callbacks=callback(calibration_data=loader()), **QUIET)
        trainer.test(model, loader(), verbose=False)
    assert "_qat.plan" in models[pl].state_dict()
    assert not differing(*map(snapshot, models.values()))


@pytest.mark.slow
def test_lightning_alone_does_not_import_it_and_a_late_import_is_named():
    code = """
import sys, qat
callback = qat.QuantizationAwareTraining()
print("pytorch_lightning" in sys.modules)
import pytorch_lightning as pl
callback.setup(pl.Trainer(accelerator="cpu", barebones=True), pl.LightningModule(), "fit")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["False"]
    assert "Import pytorch_lightning before" in done.stderr
