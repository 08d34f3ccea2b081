"""Floating-point grids against ml_dtypes, torchao, compressed-tensors and ONNX's node tests, bit for bit."""

import copy
import importlib
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import qat
from qat.backends import fused
from qat.backends.formats import format_of
from qat.backends.operands import Ranges, TensorScale
from qat.config import Spec, specs
from tests.backends.oracle import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")
TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
PRESETS = ["fp8", "mxfp8", "mxfp4", "nvfp4"]


def spec(format, **changes):
    return specs.change(Spec(), {"format": format, **changes})


def assert_same_bits(found, expected):
    found, expected = (tensor.detach().cpu().float().nan_to_num(-1.125) for tensor in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(found.signbit(), expected.signbit())


@pytest.fixture(params=["auto", "triton"])
def device(request):
    """That of the fused CPU kernels, then that of Triton's."""
    with qat.set_backend(request.param):
        yield DEVICE if request.param == "triton" else "cpu"


def new_ranges(spec, scale, device):
    return Ranges(spec, *torch.tensor([[scale], [0], [math.inf], [-math.inf], [0]], device=device))


def hard_values(format):
    """Each element, each tie, the floats on either side of those, and what lies beyond the largest."""
    grid = torch.from_numpy(np.arange(256, dtype=np.uint8).view(TYPES[format]).astype(np.float32))
    grid = grid[grid.isfinite()].abs().unique()
    grid = torch.cat([grid, 2 * grid[-1:] - grid[-2:-1]])
    x = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([1e-30, 1e30])])
    x = torch.cat([x, x.nextafter(x + 1e31), x.nextafter(x * 0), torch.tensor([math.inf, math.nan])])
    return torch.cat([x, -x]), grid[-2].item(), grid[-1].item()


def cast(x, format):
    largest = float(ml_dtypes.finfo(TYPES[format]).max)
    with np.errstate(invalid="ignore"):
        result = torch.from_numpy(x.clamp(-largest, largest).numpy().astype(TYPES[format]).astype(np.float32))
    return result.where(~x.isnan(), x)


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.parametrize("scale", [1.0, 0.8125, 0.3])
def test_elements_equal_ml_dtypes(device, format, scale):
    x, largest, beyond = hard_values(format)
    x, scale = x * scale, torch.tensor(scale)
    u, numbers, ranges = x / scale, format_of(spec(format)), new_ranges(spec(format), scale.item(), device)
    # The tie above the largest element goes to it only in E4M3, where its code is even.
    inside = (u.abs() < (largest + beyond) / 2) | ((u.abs() == 464) & (format == "e4m3"))
    for quantize in (
        lambda x: numbers.reference(x, ranges.scale, ranges.offset),
        lambda x: numbers.quantize_dequantize(x, ranges.scale, ranges.offset),
        lambda x: fused.activation(fused.kernels_for(x), x, ranges, 0),
    ):
        given = x.clone().to(device).requires_grad_()
        y = quantize(given)
        assert_same_bits(y, cast(u, format) * scale)
        assert torch.equal(torch.autograd.grad(y.sum(), given)[0].cpu(), inside.float())
    assert set(numbers.elements) == set(cast(u, format).nan_to_num(0).tolist())


def blocks(dtype=torch.float32, width=96):
    """Rows of very different sizes. Those of few bits are full of ties, among the elements and among the scales."""
    x = torch.randn(24, width) * 2 ** torch.linspace(-16, 4, 24)[:, None]
    x[::2] = torch.randint(-60, 61, (12, width)) * 2 ** torch.linspace(-18, 0, 12).round()[:, None]
    x[5, :32], x[7, 3] = 0, -0.0
    return x.to(dtype)


def both_ways(spec, x, device, tensor_scale=None):
    """The reference's values and the fused kernel's."""
    quantizer, x = qat.FakeQuantize(spec).to(device), x.to(device)
    stored = None
    if tensor_scale is not None:
        quantizer.calibrate(x.new_tensor([tensor_scale * 6 * 448]))
        stored = TensorScale(new_ranges(spec, tensor_scale, device), 0, False)
    with qat.set_backend("torch_builtins"):
        reference = quantizer.eval()(x)
    kernels = fused.kernels_for(x) or fused.kernels_for(x := x.float())
    return reference, fused.dynamic(kernels, x, spec, spec.group_size or x.shape[-1], stored=stored).to(reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", PRESETS)
def test_activations_equal_those_of_compressed_tensors(device, preset, dtype):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    x, own = blocks(dtype, 96 if preset != "fp8" else 2056), qat.get_config(preset).input_activation
    arguments = library.preset_name_to_scheme({"fp8": "FP8_DYNAMIC"}.get(preset, preset), []).input_activations
    unit = 2.0**-6 if preset == "nvfp4" else None  # the largest blocks are clamped, and the least have no scale left
    inverse = unit and torch.tensor([1 / unit])
    scale, zero = compute_dynamic_scales_and_zp(x.float()[None], arguments, None, inverse)
    expected = library.fake_quantize(x.float()[None], scale, zero, arguments, global_scale=inverse)[0].to(dtype)
    for found in both_ways(own, x, device, unit):
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(("format", "mode"), [("e2m1", "EVEN"), ("e4m3", "RCEIL"), ("e5m2", "RCEIL")])
def test_mx_blocks_equal_those_of_torchao(device, format, mode):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = blocks()
    x[:, ::32] = x.unflatten(1, (-1, 32)).abs().amax(2) * 1.001  # at 1.75 exactly, RCEIL takes the smaller scale
    dtype = {"e2m1": torch.float4_e2m1fn_x2, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[format]
    expected = mx.MXTensor.to_mx(x, dtype, 32, mx.ScaleCalculationMode[mode]).dequantize(torch.float32)
    for found in both_ways(spec(format, group_size=32, dynamic=True, scale_dtype="e8m0"), x, device):
        assert_same_bits(found, expected)


def test_nvfp4_blocks_equal_those_of_torchao(device):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    # It has no subnormal scales, and its reciprocals break ties in other ways. These values meet neither.
    x = torch.randn(32, 64) * 2 ** torch.linspace(-6, 3, 32)[:, None]
    expected = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor(2.0**-6)).dequantize(torch.float32)
    for found in both_ways(qat.get_config("nvfp4").input_activation, x, device, 2.0**-6):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_values_that_are_not_finite_leave_their_block_alone(device, preset):
    x, own = blocks()[20:], qat.get_config(preset).input_activation
    unit = 2.0**-4 if preset == "nvfp4" else None
    x[0, 1] = x[1, 1] = x[2] = 0
    expected = both_ways(own, x, device, unit)[0].cpu()
    x[0, 1], x[1, 1], x[2] = math.nan, -math.inf, math.nan
    reference, found = both_ways(own, x, device, unit)
    assert_same_bits(found, reference)
    assert torch.equal(found.isnan().cpu(), x.isnan())
    assert torch.equal(found.cpu()[x.isfinite()], expected[x.isfinite()])
    assert -math.inf < found[1, 1] <= found[1, :16].min()


def test_the_kernel_of_two_levels_observes_and_stops_clamped_gradients(device):
    own, x = qat.get_config("nvfp4").input_activation, torch.randn(300, 48).clamp(-4, 4)
    x[299, 47], x[0, 0], x[100, 5] = 900, -7, math.inf
    stored = TensorScale(new_ranges(own, 2.0**-8, device), 0, True)  # it reaches 10.5
    given = x.to(device).requires_grad_()
    fused.dynamic(fused.kernels_for(given), given, own, 16, stored=stored).sum().backward()
    assert [bool(part) for part in stored.ranges[5]] + [part.item() for part in stored.ranges[3:5]] == [True, -7, 900]
    assert torch.equal(given.grad.cpu(), (x < 900).float())


@pytest.mark.parametrize("preset", PRESETS)
def test_a_model_trains_on_kernels_as_on_the_reference(device, preset):
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8)).to(device)
    model[0].weight.data[3] = 0
    x = torch.randn(3, 5, 64, device=device)

    def train(model):
        qat.calibrate(qat.prepare(model, preset, (x,)), [x])
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for gain in (1, 9, 3):
            optimizer.zero_grad()
            model(x * gain).square().mean().backward()
            optimizer.step()
            qat.step(model)
        return model.eval()(x), {name: handle.scale for name, handle in qat.quantizers(model).items()}

    with qat.set_backend("torch_builtins"):
        expected = train(copy.deepcopy(model))
    found = train(model)
    assert torch.equal(found[0], expected[0])
    assert all(scale is None or scale.equal(expected[1][name]) for name, scale in found[1].items())


def node_case(name):
    """The inputs, then the output, of one of ONNX's own tests."""
    onnx = pytest.importorskip("onnx")
    cases = importlib.import_module("onnx.backend.test.case.node")
    importlib.import_module(f"{cases.__name__}.{name.split('_')[0]}")  # makes only this op's cases
    ((inputs, outputs),) = next(case.data_sets for case in cases._NodeTestCases if case.name == f"test_{name}")
    arrays = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in (*inputs, *outputs)]
    return [torch.tensor(array.astype(np.float32)) for array in arrays]


@pytest.mark.parametrize(
    ("format", "name", "cast_name"),
    [("e4m3", "e4m3fn", "FLOAT8E4M3FN"), ("e5m2", "e5m2", "FLOAT8E5M2"), ("e2m1", "float4e2m1", "FLOAT4E2M1")],
)
def test_onnx_node_tests_pass(device, format, name, cast_name):
    def on_grid(x, scale):
        x, scale = x.to(device), scale.to(device)
        return format_of(spec(format)).quantize_dequantize(x, scale, torch.zeros((), device=device)).cpu()

    x, scale, _, codes = node_case(f"quantizelinear_{name}")
    scale = scale.view(-1, 1) if scale.ndim else scale
    assert torch.equal(on_grid(x, scale), codes * scale)
    _, scale, *_, values = node_case(f"dequantizelinear_{name}")
    assert torch.equal(on_grid(values, scale), values)
    x, values = node_case(f"cast_FLOAT_to_{cast_name}")
    assert_same_bits(on_grid(x, torch.ones(())), values.where(~x.isnan(), x))  # E2M1 has no NaN; we pass it on
