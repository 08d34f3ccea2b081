import functools
import logging

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

_registry = functools.cache(ONNXRegistry.from_torchlib)


@pytest.fixture(autouse=True)
def one_onnx_registry(monkeypatch):
    """PyTorch parses the source of all its ONNX functions anew for each export, which takes a third of the time."""
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(_registry))


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """With pytest's handler on this logger, PyTorch would print every graph that it traces into a record."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
