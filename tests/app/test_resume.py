import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.app.own import STOPPABLE, Interruption, fits
from tests.app.running import ROOT, TINY, assert_same_run, refused, train

RUN = (*TINY, STOPPABLE, "precision=a8w4", "cache_dir=null")


# An epoch has four steps.
@pytest.mark.slow
@pytest.mark.parametrize("stop", ["float 5", "calibrated 0", "qat 1", "qat 5", "qat 7"])
def test_a_resumed_run_equals_one_that_never_stopped(stop, monkeypatch):
    arguments = (*RUN, "checkpoint_every_n_steps=2")
    train(*arguments, folder="whole")
    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setenv("STOP_AT", f"{stop} raise")
        patch.setenv("HYDRA_FULL_ERROR", "1")
        train(*arguments, folder="stopped")
    train(*arguments, "ckpt_path=stopped/checkpoints/last.ckpt", folder="resumed")
    assert_same_run("whole", "resumed")


@pytest.mark.slow
def test_resuming_after_sigkill_needs_only_the_folder():
    environment = {**os.environ, "STOP_AT": "qat 6 kill"}
    killed = subprocess.run([sys.executable, ROOT / "train.py", *RUN, "hydra.run.dir=killed"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert not Path("killed/results.json").exists()

    Path("fits.txt").unlink()
    train("from_run=killed", folder="resumed")
    assert fits() == [(0.002, 1)]
    train(*RUN, folder="whole")
    assert_same_run("whole", "resumed")


@pytest.mark.slow
def test_a_finished_checkpoint_is_measured_without_training_at_its_own_precision():
    whole = train(*RUN, folder="whole")
    shutil.copy("whole/checkpoints/qat.ckpt", "epoch=1-step=8.ckpt")
    Path("fits.txt").unlink()
    alone = train(*TINY, "ckpt_path=epoch=1-step=8.ckpt")
    assert not Path("fits.txt").exists()
    assert alone["precision"] == "a8w4"
    del whole["stages"]["qat"]["sqnr_db"]  # which needs the float model
    assert alone["stages"] == {"qat": whole["stages"]["qat"]}


@pytest.mark.slow
def test_a_float_checkpoint_goes_on_at_another_precision():
    first = train(*RUN, folder="first")
    second = train(*TINY, "ckpt_path=first/checkpoints/float.ckpt")
    assert second["precision"] == "a8w8"
    assert second["stages"]["float"] == first["stages"]["float"]
    assert second["stages"]["qat"]["size_bytes"] > first["stages"]["qat"]["size_bytes"]


@pytest.mark.slow
def test_a_run_from_before_its_preset_rounded_late_goes_on_as_it_began(capsys):
    arguments = (*TINY, "precision=w4g32", "precision.weight.indivisible=channel")
    train(*arguments, "precision.schedule.compensate=null", folder="earlier")
    last = Path("earlier/checkpoints/last.ckpt")
    checkpoint = torch.load(last, weights_only=True)
    del checkpoint["qat_train"]["precision"]["schedule"]["compensate"]
    torch.save(checkpoint, last)

    train(*arguments, f"ckpt_path={last}", folder="again")
    assert_same_run("earlier", "again")
    assert "other settings" in refused(capsys, *arguments, "precision.schedule.compensate=0.5", f"ckpt_path={last}")
