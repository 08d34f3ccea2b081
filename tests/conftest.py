import functools
import gc
import importlib.metadata
import os

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # trust the CPU's flags, rather than compile a probe for each

import pytest
import torch

# Imports and tracing make millions of objects, which the default threshold has the collector walk again and again.
gc.set_threshold(200_000)
# Every Trainer reads the entry points of all installed packages.
importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
