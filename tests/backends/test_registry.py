import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import qat
from qat.backends import backend_name, fused, quantize_dequantize, registry, torch_builtins
from tests.backends.oracle import DEVICE

OPERANDS = torch.tensor(0.5), torch.tensor(0.0), -8, 7


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setattr(registry.selection, "name", "auto")


def counting_backend(calls):
    def counted(*args):
        calls.append(args[0].shape)
        return torch_builtins.quantize_dequantize(*args)

    functions = {"quantize": torch_builtins.quantize, "dequantize": torch_builtins.dequantize}
    return SimpleNamespace(quantize_dequantize=counted, **functions)


def test_the_default_goes_by_device():
    assert (backend_name("cuda:1"), backend_name("cpu")) == ("triton", "torch_builtins")
    y = quantize_dequantize(torch.ones(3, device=DEVICE, requires_grad=True), *OPERANDS)
    assert ("blockwise" in y.grad_fn.name()) == (DEVICE == "cuda")


def test_set_backend_as_a_statement_and_as_a_context():
    qat.set_backend("torch_builtins")
    with pytest.raises(KeyError), qat.set_backend("triton") as backend:
        assert qat.get_backend() is backend
        assert backend.name == backend_name("cpu") == "triton"
        raise KeyError
    assert qat.get_backend() is torch_builtins


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(qat.ConfigError, match=r"'cuda'.*auto, torch_builtins, triton"):
        qat.set_backend("cuda")
    assert qat.get_backend().name == "auto"


def test_add_backend_refuses_duplicates_and_missing_functions():
    with pytest.raises(qat.ConfigError, match="exists already"):
        qat.add_backend("triton", torch_builtins)
    with pytest.raises(qat.ConfigError, match="lacks dequantize, quantize_dequantize"):
        qat.add_backend("half", SimpleNamespace(quantize=print, dequantize=None))


def test_a_backend_of_three_functions_serves_every_site_of_a_model():
    calls, x = [], torch.randn(5, 4)
    qat.add_backend("counting", counting_backend(calls))
    config = qat.get_config("a8w8", overrides=["placement=every_op"])
    model = qat.prepare(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), config, (x,))
    qat.calibrate(model, [x])
    with qat.set_backend("counting"):
        y = model(x)
    assert calls == [(5, 4), (3, 4), (5, 3)]
    assert torch.equal(y, model(x))


def test_a_failing_kernel_raises_every_time(monkeypatch):
    from qat.backends.triton.launch import Kernel

    def fail(*_):
        raise RuntimeError("out of registers")

    monkeypatch.setattr(Kernel, "__call__", fail)
    qat.set_backend("triton")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="out of registers"):
            quantize_dequantize(torch.ones(3, device=DEVICE), *OPERANDS)


def test_triton_refuses_cpu_tensors_outside_its_interpreter(monkeypatch):
    monkeypatch.setattr("qat.backends.triton.launch.INTERPRETED", False)
    with qat.set_backend("triton"), pytest.raises(qat.QatError, match="needs CUDA tensors"):
        quantize_dequantize(torch.ones(3), *OPERANDS)


def test_missing_triton_names_the_way_out(monkeypatch):
    monkeypatch.setattr(registry, "_HAS_TRITON", False)
    with pytest.raises(qat.QatError, match=r"not installed.*torch_builtins"):
        qat.set_backend("triton")


def test_a_gpu_without_triton_runs_the_reference_and_says_so_once(monkeypatch):
    monkeypatch.setattr(registry, "_HAS_TRITON", False)
    registry._warn_no_triton.cache_clear()
    with warnings.catch_warnings(record=True, action="always", category=qat.QatWarning) as said:
        quantize_dequantize(torch.ones(3), *OPERANDS)
        with qat.set_backend("torch_builtins"):
            assert backend_name("cuda") == "torch_builtins"
        assert not said

        with FakeTensorMode(allow_non_fake_inputs=True):
            x = torch.ones(3, device="cuda")
            assert quantize_dequantize(x, *OPERANDS).is_cuda
        assert registry._default_for(x) is torch_builtins
        monkeypatch.setattr(fused, "PLAIN_TYPES", (type(x),))
        monkeypatch.setattr(fused.torch_private, "is_stored", lambda _: True)
        assert fused.kernels_for(x) is None
        assert backend_name("cuda") == "torch_builtins"
    assert [str(warning.message).partition(",")[0] for warning in said] == ["Triton is not installed"]

    monkeypatch.setattr(registry, "_HAS_TRITON", True)
    assert fused.kernels_for(x).__name__ == "qat.backends.triton.kernels"


@pytest.mark.slow
def test_importing_loads_no_compiler():
    code = "import sys, qat.backends; sys.exit(bool({'triton', 'numba'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
