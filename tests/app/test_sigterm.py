"""SIGTERM saves the step that is under way, and ends the command with the status 143."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import lightning
import pytest
from joblib.externals.loky import get_reusable_executor
from torch.utils.data import DataLoader

from qat.app.exits import sigterm
from qat.cli import main
from tests.app.own import STOPPABLE, Lines, Regressor
from tests.app.running import SHORT, TINY, assert_same_run, ended, place_of, train

RUN = (*TINY, STOPPABLE, "cache_dir=null")

pytestmark = pytest.mark.slow


def assert_resumes_exactly(arguments, stops):
    """Stops one run again and again, each time at a step, and expects its checkpoint at a place."""
    command = arguments
    for number, (stop, place) in enumerate(stops.items()):
        assert ended(*command, f"hydra.run.dir=stopped{number}", at=f"{stop} term") == 143
        assert place_of(f"stopped{number}") == place
        assert not Path(f"stopped{number}/results.json").exists()
        command = [f"from_run=stopped{number}"]
    train(*command, folder="resumed")
    train(*arguments, folder="whole")
    assert_same_run("whole", "resumed")


def test_in_every_phase_and_in_a_last_step(capsys):
    before = signal.getsignal(signal.SIGTERM)
    stops = {"float 4": ("float", 5), "calibrated 0": ("float", 8), "qat 1": ("qat", 2), "qat 3": ("qat", 4)}
    assert_resumes_exactly((*SHORT, STOPPABLE, "cache_dir=null"), stops)
    printed = capsys.readouterr()
    assert "SIGTERM: saved step 5 of the float phase" in printed.out and "from_run=stopped0" in printed.out
    assert printed.err.count("error: stopped by SIGTERM") == 4
    assert signal.getsignal(signal.SIGTERM) == before


def test_accumulated_gradients_are_used_first():
    stops = {"float 1": ("float", 2), "qat 2": ("qat", 3)}  # at the end of an epoch, and inside one
    assert_resumes_exactly((*RUN, "trainer.accumulate_grad_batches=2"), stops)


class EndsWorkersToo(lightning.LightningDataModule):
    """As Slurm does, at the moment when the trainer waits for its third batch."""

    armed = False

    def __init__(self):
        super().__init__()
        self.lines = Lines()
        self.val_dataloader = self.lines.val_dataloader

    def train_dataloader(self):
        return DataLoader(self, 32, shuffle=True, num_workers=1, prefetch_factor=1)

    def __len__(self):
        return 128

    def __getitem__(self, index):
        self.read = getattr(self, "read", 0) + 1
        if self.armed and self.read > 64:
            while Path("step.txt").read_text() != "2":
                time.sleep(0.01)
            time.sleep(0.2)
            os.kill(os.getppid(), signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        return self.lines.rows[index]


class Counting(Regressor):
    def on_train_batch_end(self, *_):
        Path("step.txt").write_text(str(self.global_step))


def test_when_the_loaders_workers_get_it_too(monkeypatch):
    Path("step.txt").write_text("0")
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)
    arguments = (*RUN, f"model._target_={__name__}.Counting", f"data._target_={__name__}.EndsWorkersToo")
    with monkeypatch.context() as patch:
        patch.setattr(EndsWorkersToo, "armed", True)
        assert ended(*arguments, "hydra.run.dir=stopped") == 143
    assert place_of("stopped") == ("float", 2)
    train("from_run=stopped", folder="resumed")
    train(*arguments, folder="whole")
    assert_same_run("whole", "resumed")


class StoppedInItsTest(Regressor):
    def test_step(self, batch):
        signal.raise_signal(signal.SIGTERM)


def test_while_measuring():
    """Lightning alone would lose a signal that comes in an evaluation's last batch."""
    assert ended(*RUN, f"model._target_={__name__}.StoppedInItsTest", "precision=float", "hydra.run.dir=run") == 143
    assert place_of("run") == ("float", 8)
    assert not Path("run/results.json").exists()


def test_a_sweep_starts_no_further_job_and_goes_on_when_repeated(capsys):
    command = ("-m", *TINY, STOPPABLE, "precision=float", "seed=0,1", "hydra.sweep.dir=sweep")
    assert ended(*command, at="float 5 term") == 143
    assert "failed: sweep/0 (all jobs): stopped by SIGTERM" in capsys.readouterr().out
    assert place_of("sweep/0") == ("float", 6) and not Path("sweep/1").exists()
    main(command)
    assert "Picking up in the float phase" in capsys.readouterr().out
    assert place_of("sweep/0") == place_of("sweep/1") == ("float", 8)


def test_parallel_jobs_save_too():
    command = ("-m", *RUN, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1,2", "hydra.sweep.dir=sweep")
    try:
        assert ended(*command, at="float 5 term-parent") == 143
    finally:
        get_reusable_executor(reuse=True).shutdown()
    assert ("float", 6) in [place_of(path.parent.parent) for path in Path("sweep").glob("*/checkpoints/last.ckpt")]
    assert not list(Path("sweep").glob("*/results.json"))


def test_a_forked_worker_can_still_be_ended():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with sigterm.listening():
        worker = context.Process(target=lambda: (started.set(), time.sleep(20)), daemon=True)
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM
