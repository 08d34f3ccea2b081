"""A run of the released command goes on under the same command line."""

import shutil

import pytest

from qat.checkpoint import stored_config
from tests.app.running import train, weights_in
from tests.released.make import COMMAND, GOLDEN


@pytest.mark.slow
def test_it_resumes_on_the_stored_grids():
    shutil.copy(GOLDEN / "command.ckpt", "old.ckpt")
    assert train(*COMMAND, "trainer.accelerator=cpu", "ckpt_path=old.ckpt")["complete"]
    assert stored_config(weights_in("run")) == stored_config("old.ckpt")
