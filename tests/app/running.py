"""Running the command in this process."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from qat.cli import main

ROOT = Path(__file__).resolve().parents[2]
# A few steps on the digits. Tests of accuracy use the defaults instead.
SHORT = (
    "model=depthwise",
    "trainer.accelerator=cpu",
    "float.steps=8",
    "qat.steps=4",
    "data.batch_size=64",
    "precision.schedule.calibration_batches=2",
    "report_batches=1",
    "export=null",
)
# A module with two linear layers, for tests of what surrounds the training.
TINY = (
    "trainer.accelerator=cpu",
    "model._target_=tests.app.own.Regressor",
    "data._target_=tests.app.own.Lines",
    "float.epochs=2",
    "qat.epochs=2",
    "report_batches=1",
    "export=null",
)


def train(*arguments, folder="run"):
    main([*arguments, f"hydra.run.dir={folder}"])
    return results_in(folder)


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def refused(capsys, *arguments):
    """What a command that must fail before any training prints."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "hydra.run.dir=refused"])
    printed = capsys.readouterr()
    assert exit_info.value.code not in (0, None)
    assert "Traceback" not in printed.err
    assert len(printed.err.splitlines()) <= 14
    assert "epoch" not in printed.out
    assert not list(Path("refused").rglob("qat.ckpt"))
    return printed.err


def ended(*arguments, at="never 0 raise"):
    """The exit status of a command that must not succeed. `at` is for `own.Stop`."""
    with patch.dict(os.environ, STOP_AT=at), pytest.raises(SystemExit) as exit_info:
        main(list(arguments))
    return exit_info.value.code


def place_of(folder):
    """The phase and the step of a run's last checkpoint."""
    checkpoint = torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)
    return checkpoint["qat_train"]["phase"], checkpoint["global_step"]


def weights_in(folder, phase="qat"):
    return torch.load(Path(folder, "checkpoints", f"{phase}.ckpt"), weights_only=True)["state_dict"]


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


def assert_same_run(first, second):
    assert_same_weights(weights_in(first), weights_in(second))
    assert results_in(first)["stages"] == results_in(second)["stages"]
