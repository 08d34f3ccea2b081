"""A truncated `last.ckpt` costs only the phase that was under way."""

import os
from pathlib import Path

import pytest

from qat.cli import main
from qat.errors import QatWarning
from tests.app.own import STOPPABLE, fits
from tests.app.running import TINY, assert_same_run, ended, place_of, refused, train

RUN = (*TINY, STOPPABLE, "precision=a8w4")
QAT_FIT = (0.002, 1)

pytestmark = pytest.mark.slow


def truncate(folder, name="last"):
    os.truncate(Path(folder, "checkpoints", f"{name}.ckpt"), 1000)
    Path("fits.txt").write_text("")


@pytest.mark.slow
def test_a_sweeps_job_and_a_resume_go_on_from_the_checkpoint_beside_it():
    command = ("-m", *RUN, "hydra.sweep.dir=sweep")
    assert ended(*command, at="qat 6 raise") == 1
    truncate("sweep/0")
    for again in (["from_run=sweep/0", "hydra.run.dir=resumed"], command):
        with pytest.warns(QatWarning, match=r"Going on from \S*sweep/0/checkpoints/calibrated.ckpt.*truncated"):
            main(again)
    assert fits() == [QAT_FIT, QAT_FIT]
    train(*RUN, folder="whole")
    assert_same_run("whole", "sweep/0")
    assert_same_run("whole", "resumed")

    # A finished job's last.ckpt and qat.ckpt are one file.
    truncate("sweep/0")
    with pytest.warns(QatWarning, match="calibrated.ckpt"):
        main(command)
    assert fits() == [QAT_FIT]
    assert_same_run("whole", "sweep/0")


def test_with_none_beside_it_a_resume_is_refused_and_a_job_starts_over(capsys):
    command = ("-m", *RUN, "precision=float", "hydra.sweep.dir=sweep")
    assert ended(*command, at="float 6 raise") == 1
    truncate("sweep/0")
    assert "last.ckpt is truncated" in refused(capsys, "from_run=sweep/0")
    with pytest.warns(QatWarning, match="Starting this job over"):
        main(command)
    assert place_of("sweep/0") == ("float", 8)


def test_a_deleted_one_is_made_up_for_but_never_by_another_runs(capsys):
    train(*RUN, "precision=float")
    Path("run/checkpoints/last.ckpt").unlink()
    with pytest.warns(QatWarning, match=r"float.ckpt.*does not exist"):
        train("from_run=run", folder="again")
    assert len(fits()) == 1

    assert ended(*RUN, "seed=1", "hydra.run.dir=run", at="float 5 term") == 143
    truncate("run")
    assert "last.ckpt is truncated" in refused(capsys, "from_run=run")
    assert Path("run/checkpoints/float-of-earlier-run.ckpt").samefile("again/checkpoints/float.ckpt")
