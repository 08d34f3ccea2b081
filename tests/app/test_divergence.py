"""A run that turns NaN stops, and saves nothing of it."""

from pathlib import Path

import pytest
import torch

from tests.app.own import STOPPABLE, Regressor, fits
from tests.app.running import TINY, assert_same_weights, ended, place_of, refused, train, weights_in

RUN = (*TINY, STOPPABLE, "hydra.run.dir=run")
FLOAT = (*TINY, "precision=float")


def cached():
    return list(Path().glob("outputs/cache/*.ckpt"))


@pytest.mark.parametrize(("every", "seen", "kept"), [("null", 8, 4), (2, 6, 4), (1, 6, 5)])
def test_the_last_good_checkpoint_stays_and_the_cache_gets_none(capsys, every, seen, kept):
    assert ended(*RUN, f"checkpoint_every_n_steps={every}", at="float 5 nan") == 2
    message = capsys.readouterr().err.rpartition("error: ")[2]
    assert f"by step {seen} of the float phase: net.0.weight and 3 more tensors turned NaN" in message
    assert "run/checkpoints/last.ckpt" in message and "float.lr" in message
    assert place_of("run") == ("float", kept)
    assert all(tensor.isfinite().all() for tensor in weights_in("run", "last").values())
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.ckpt"]
    assert not cached() and not Path("run/results.json").exists()


@pytest.mark.slow
def test_a_sweeps_job_fails_in_its_last_quantized_step_and_is_not_reused(capsys):
    for _ in range(2):
        assert ended("-m", *TINY, STOPPABLE, "hydra.sweep.dir=sweep", at="qat 7 nan") == 1
        assert "failed: sweep/0 (all jobs): Training diverged by step 8 of the qat phase" in capsys.readouterr().out
        assert place_of("sweep/0") == ("qat", 4)


def test_a_long_epoch_is_not_waited_for(capsys):
    arguments = ("trainer.accelerator=cpu", "data.batch_size=4", STOPPABLE, "hydra.run.dir=run")
    assert ended(*arguments, at="float 3 nan") == 2
    message = capsys.readouterr().err
    assert "by step 50 " in message and "Nothing was saved" in message


class Masked(Regressor):
    """Its `fault` is none, or one that leaves the weights finite."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("variance", torch.ones(()))

    def training_step(self, batch):
        if self.fault == "buffer":
            self.variance *= 1e30
        spoiled = self.fault == "loss" or self.global_step % 4 > 0
        return self.error(batch) + (torch.nan if spoiled else 0)

    def test_step(self, batch):
        self.log("test_mse", self.error(batch) * (torch.nan if self.fault == "metric" else 1), batch_size=32)


MASKED = (*FLOAT, f"model._target_={__name__}.Masked")


def test_a_mask_and_some_nan_losses_are_no_divergence():
    assert train(*MASKED)["complete"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("buffer", "variance turned NaN or infinite"),
        ("loss", "the loss was NaN or infinite in the last 4 batches"),
        ("metric", "The test mse of run/checkpoints/float.ckpt is NaN"),
    ],
)
def test_with_finite_weights(capsys, fault, expected):
    assert ended(*MASKED, f"model.fault={fault}", "hydra.run.dir=run") == 2
    assert expected in capsys.readouterr().err
    assert not Path("run/results.json").exists()


@pytest.mark.slow
def test_nan_weights_of_an_earlier_release_are_neither_reused_nor_started_from(capsys):
    train(*FLOAT, folder="first")
    (path,) = cached()
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["state_dict"]["net.3.bias"].fill_(torch.nan)
    path.unlink()
    torch.save(checkpoint, path)
    for key in ("float.checkpoint", "ckpt_path"):
        assert "weights that hold NaN: net.3.bias." in refused(capsys, *FLOAT, f"{key}={path}")

    train(*FLOAT, folder="second")
    assert len(fits()) == 2
    assert_same_weights(weights_in("first", "float"), weights_in("second", "float"))
