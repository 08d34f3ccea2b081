"""Some devices have no float64. Tensors without data stand in for one here, and the values are checked on the CPU."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qat
from qat.backends import dequantize, grid, quantize, quantize_dequantize
from qat.methods.bias_correction import _median
from qat.methods.probing import relative_error
from qat.observers import HistogramObserver, PercentileObserver
from qat.quantizers.weights import round_bias
from qat.sqnr import sqnr_db
from tests.tools import Residual

INT32 = -(2**31), 2**31 - 1


class NoFloat64(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            assert not (torch.is_tensor(x) and x.dtype == torch.float64 and x.device.type == self.device), function
        return result


@pytest.fixture
def mps(monkeypatch):
    """PyTorch copies to no device that it was built without, so the meta device takes the part."""
    assert grid.lacks(torch.device("mps"), torch.float64) and not grid.lacks(torch.device("cuda"), torch.float64)
    monkeypatch.setattr(grid, "_WITHOUT_FLOAT64", ("meta",))
    with FakeTensorMode(), NoFloat64("meta"):
        yield torch.device("meta")


@pytest.mark.filterwarnings("error:The weights get only their nearest codes")
@pytest.mark.parametrize("precision", ["a8w4", "a16w8"])
def test_a_model_calibrates_trains_and_reports_without_float64(precision):
    x, model = torch.randn(4, 3, 8, 8), Residual()
    config = qat.get_config(precision, overrides=["activation.observer=minmax", "methods.correct_bias=true"])
    expected = model.eval()(x)
    with qat.set_backend("torch_builtins"), NoFloat64("cpu"):
        qat.calibrate(qat.prepare(model, config, (x,)), [x])
        torch.testing.assert_close(model.eval()(x), expected, atol=0.05, rtol=0)
        model.train()(x).sum().backward()
        qat.step(model)
        qat.methods.reestimate_batchnorm(model, [x])
        assert qat.report(model.eval(), [x]).sqnr > 15


@pytest.mark.parametrize("kind", [HistogramObserver, PercentileObserver])
def test_a_histogram_is_read_on_the_cpu(mps, kind):
    observer = kind()
    for name, buffer in observer.named_buffers():
        setattr(observer, name, buffer.to(mps))
    observer.fold()
    assert (observer.max_val.device, observer.max_val.dtype) == (mps, torch.float32)


def test_an_int32_grid_is_computed_on_the_cpu(mps):
    x, scale, offset = (torch.ones(shape, device=mps) for shape in (3, (), ()))
    for y in (quantize_dequantize(x, scale, offset, *INT32), dequantize(x.int(), scale, offset)):
        assert (y.device, y.dtype) == (mps, torch.float32)
    with pytest.raises(qat.QatError, match="need float64, which meta lacks"):
        quantize(x, scale, offset, *INT32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bias_rounds_as_in_float64(dtype):
    count = 50_000
    scale = torch.cat([torch.exp2(-30 * torch.rand(count)), torch.exp2(-torch.randint(30, (count,)))])
    codes = torch.randn(2 * count) * torch.exp2(32 * torch.rand(2 * count) - 2)
    ties = (codes.round() + 0.5) * scale
    for bias in (codes * scale, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)):
        bias = bias.to(dtype)
        expected = ((bias.double() / scale.double()).round() * scale.double()).to(dtype)
        assert torch.equal(round_bias(bias, scale), expected)


def test_a_bias_ties_to_even_and_passes_its_gradient():
    bias = torch.tensor([0.0, 0.25, 0.75, 1.25, -0.75, 0.3, -math.inf, math.nan], requires_grad=True)
    rounded = round_bias(bias, torch.tensor([0.5]))
    assert rounded[:-1].tolist() == [0, 0, 1, 1, -1, 0.5, -math.inf] and rounded[-1].isnan()
    rounded.backward(torch.arange(8.0))
    assert bias.grad.tolist() == list(range(8))


@pytest.mark.parametrize("count", [1, 2, 7, 16])
def test_the_median_of_bias_correction_is_the_middle_quantile(count):
    rows = torch.randn(count, 200).masked_fill(torch.rand(count, 200) < 0.3, math.nan)
    torch.testing.assert_close(_median(rows), rows.nanquantile(0.5, dim=0), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_a_relative_error_whose_squares_are_beyond_float32(size):
    exact = torch.tensor([3.0, -4.0, -math.inf]) * size
    others = [torch.zeros(2), torch.zeros(0), torch.full((2,), -math.inf)]
    assert relative_error([1.1 * exact, *others], [exact, *others]) == pytest.approx(0.01, rel=1e-4)
    assert relative_error([exact * math.nan], [exact]) == 1


def test_decibels_of_sums_beyond_float32():
    pairs = [(1e60, 1e57), (1.0, 0.0), (0.0, 1.0), (1.0, math.inf), (math.nan, 1.0)]
    assert [sqnr_db(*pair) for pair in pairs] == pytest.approx([30, math.inf, -math.inf, -math.inf, -math.inf])
