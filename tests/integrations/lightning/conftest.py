import logging
import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_and_contained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Lightning writes into the working folder by default
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
