import gc
import os
import runpy
from pathlib import Path

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # trust the CPU's flags, rather than compile a probe for each

import pytest
import torch

TESTS = Path(__file__).parent
runpy.run_path(str(TESTS / "startup" / "sitecustomize.py"))
paths = [str(TESTS / "startup"), str(TESTS.parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
