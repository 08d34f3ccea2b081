"""Two real processes, over gloo on loopback."""

from pathlib import Path

import pytest

from qat.cli import main
from tests.app.own import STOPPABLE, fits
from tests.app.running import SHORT, TINY, ended, place_of, results_in, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_ddp_as_the_job_of_a_sweep():
    main(["-m", *TINY, "trainer=ddp", "precision=a8w8", "hydra.sweep.dir=sweep"])
    assert [processes for _, processes in fits()] == [2, 2, 2]
    stages = results_in("sweep/0")["stages"]
    assert stages["calibrated"]["test"]["mse"] == pytest.approx(stages["float"]["test"]["mse"], rel=0.05)
    assert stages["qat"]["test"]["mse"] < stages["float"]["test"]["mse"]


def test_fsdp_gives_checkpoints_that_load_in_one_process():
    stages = train(*SHORT, "trainer=fsdp", "float.steps=30")["stages"]
    assert stages["float"]["test"]["accuracy"] > 0.5
    assert stages["calibrated"]["test"]["accuracy"] == pytest.approx(stages["float"]["test"]["accuracy"], abs=0.05)
    assert stages["qat"]["test"]["accuracy"] > stages["float"]["test"]["accuracy"] - 0.05


def test_sigterm_reaches_the_ranks_which_save_one_step_together():
    command = (*TINY, STOPPABLE, "trainer=ddp", "hydra.run.dir=run")
    assert ended(*command, at="float 2 term-parent") == 143
    assert place_of("run") == ("float", 3)
    assert not list(Path().glob("outputs/cache/*.ckpt"))


def test_nan_on_one_rank_ends_all_with_the_plain_error(capfd):
    assert ended(*TINY, STOPPABLE, "trainer=ddp", "hydra.run.dir=run", at="float 3 nan") == 2
    printed = capfd.readouterr().err
    assert "error: Training diverged by step 4 of the float phase" in printed and "Traceback" not in printed
    assert place_of("run") == ("float", 2)
