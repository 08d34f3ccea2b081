import functools

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

_registry = functools.cache(ONNXRegistry.from_torchlib)


@pytest.fixture(autouse=True)
def one_onnx_registry(monkeypatch):
    """PyTorch parses the source of all its ONNX functions anew for each export, which takes a third of the time."""
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(_registry))
