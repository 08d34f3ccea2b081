import logging
import os
import sys

import pytest

from tests.app.running import SHORT, train


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Runs write below the working folder, and change logging, the environment and sys.path for their process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    names = "", "qat", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
    loggers = [logging.getLogger(name) for name in names]
    before = [(logger.level, list(logger.handlers)) for logger in loggers]
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    for logger, (level, handlers) in zip(loggers, before, strict=True):
        logger.setLevel(level)
        logger.handlers[:] = handlers


@pytest.fixture
def finished(own_folder, tmp_path):
    """The folder of a short a8w4 run."""
    train(*SHORT, "precision=a8w4", folder="finished")
    return tmp_path / "finished"
