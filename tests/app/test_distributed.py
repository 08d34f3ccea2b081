"""Two real processes, over gloo on loopback."""

import pytest

from qat.cli import main
from tests.app.own import fits
from tests.app.running import SHORT, TINY, results_in, train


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
