import math
import random
import warnings

import pytest
import torch

import qat
from qat.backends import dequantize, grid, quantize, quantize_dequantize
from tests.backends.oracle import DEVICE, FLOATS, expect, near_ties, per_element, same, sums_to

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold a grid")


@pytest.fixture(autouse=True, params=["torch_builtins", "triton"])
def backend(request):
    with qat.set_backend(request.param):
        yield request.param


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def test_codes_of_a_ramp():
    codes = quantize(torch.arange(0, 1, 0.1, device=DEVICE), torch.tensor(0.005), torch.tensor(0), 0, 255)
    assert codes.tolist() == list(range(0, 200, 20))


def test_rounds_half_to_even_before_adding_the_zero_point():
    x = tensor([0.5, 1.5, 2.5, -0.5, -1.5])
    assert quantize_dequantize(x, tensor(1.0), tensor(-1.0), -8, 7).tolist() == [0, 2, 2, 0, -2]
    assert quantize(x, tensor(1.0), tensor(-1.0), -8, 7).tolist() == [1, 3, 3, 1, -1]


def test_gradients_worked_by_hand():
    x = tensor([0.3, 1.2, 9.0, -9.0], requires_grad=True)
    scale, offset = tensor(0.5, requires_grad=True), tensor(-1.0, requires_grad=True)
    y = quantize_dequantize(x, scale, offset, -2, 5)
    y.backward(tensor([1.0, 2.0, 3.0, 4.0]))
    assert y.tolist() == [0.5, 1.0, 2.0, -1.5]
    assert x.grad.tolist() == [1, 2, 0, 0]
    assert scale.grad.item() == pytest.approx(0.4 - 2 * 0.4 + 3 * 4 - 4 * 3, abs=1e-5)
    assert offset.grad.item() == (3 + 4) * 0.5


def test_a_shift_of_one_half_gives_a_grid_without_zero():
    y = quantize_dequantize(tensor([-9, -0.9, -0.1, 0.1, 1.2, 9]), tensor(1.0), tensor(0.0), -2, 1, None, 0.5)
    assert y.tolist() == [-1.5, -0.5, -0.5, 0.5, 1.5, 1.5]


def random_case(seed):
    """Any rank, block shape, memory order and dtype."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    rank = choose([1, 2, 2, 3, 4])
    counts = [choose([1, 1, 2, 3, 5]) for _ in range(rank)]
    blocks = [choose([1, 2, 7, 16, 32, 150] if rank < 3 else [1, 1, 2, 3, 4]) for _ in range(rank)]
    shape = [count * block for count, block in zip(counts, blocks, strict=True)]
    qmin, qmax = choose([(-128, 127), (0, 255), (-8, 7), (-2, 1), (-32768, 32767)])
    scale = (torch.rand(counts) * 0.1 + 0.003).to(DEVICE)
    offset = -torch.randint(qmin, qmax + 1, choose([counts, counts, []])).float().to(DEVICE)
    x = near_ties(shape, scale, (qmax - qmin) / 3, choose([*FLOATS, torch.float32, torch.float64]))
    order = torch.randperm(rank).tolist()
    x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(rank)])
    return [t.requires_grad_() for t in (x, scale, offset)], (qmin, qmax), blocks, choose([0.0, 0.0, 0.5])


@pytest.mark.parametrize("seed", range(40))
def test_quantize_dequantize_equals_the_oracle(seed):
    operands, limits, blocks, shift = random_case(seed)
    x, scale, offset = operands
    expected, grad = expect(*operands, *limits, shift), torch.randn(x.shape).to(x.dtype)
    y = quantize_dequantize(*operands, *limits, blocks, shift)
    y.backward(grad.to(DEVICE))
    same(y, expected.values)
    same(x.grad, grad * expected.inside)
    sums_to(scale.grad, grad * expected.by_scale)
    sums_to(offset.grad, grad * expected.by_offset)


@pytest.mark.parametrize("seed", range(40, 50))
def test_quantize_equals_the_oracle(seed):
    operands, limits, blocks, _ = random_case(seed)
    x, scale, offset = operands
    expected, codes = expect(*operands, *limits), quantize(*operands, *limits, blocks)
    same(codes.double(), expected.codes.double())
    grad = torch.randn(x.shape).to(codes.dtype)
    codes.backward(grad.to(DEVICE))
    passed, scales = grad.double() * expected.inside, torch.tensor(per_element(scale, x.shape))
    torch.testing.assert_close(x.grad.cpu(), (passed / scales).to(x.dtype))
    sums_to(scale.grad, -passed * x.detach().cpu().double() / scales**2)
    sums_to(offset.grad, -passed)


@pytest.mark.parametrize("seed", range(50, 58))
def test_dequantize_undoes_quantize(seed):
    operands, limits, blocks, _ = random_case(seed)
    x, scale, offset = operands
    codes = quantize(*operands, *limits, blocks).detach().requires_grad_()
    y = dequantize(codes, scale, offset, blocks)
    same(y.to(x.dtype), expect(*operands, *limits).values)
    grad = torch.randn(x.shape).to(y.dtype)
    y.backward(grad.to(DEVICE))
    scales, offsets = (torch.tensor(per_element(parameter, x.shape)) for parameter in (scale, offset))
    torch.testing.assert_close(codes.grad.cpu(), (grad * scales).to(y.dtype))
    sums_to(scale.grad, grad * (codes.detach().cpu() + offsets))
    sums_to(offset.grad, grad * scales)


@pytest.mark.parametrize("shape", [(), (1,), (70,), (33, 1), (2, 1, 1), (2, 1, 70), (2, 33, 70)])
def test_parameters_broadcast(shape):
    scale = (torch.rand(shape) + 0.1).to(DEVICE).requires_grad_()
    x, offset = near_ties((2, 33, 70), scale, 5), tensor(2.0)
    expected, y = expect(x, scale, offset, -8, 7), quantize_dequantize(x, scale, offset, -8, 7)
    y.sum().backward()
    same(y, expected.values)
    sums_to(scale.grad, expected.by_scale)


def test_block_size_may_leave_out_axes_and_sizes():
    x, scale = torch.randn(3, 4, 6, device=DEVICE), torch.rand(3, 4, 2, device=DEVICE) + 0.1
    for block_size in ((3,), (-1,), (-1, 1, -1)):
        same(quantize_dequantize(x, scale, 0 * scale, -8, 7, block_size), expect(x, scale, 0 * scale, -8, 7).values)


LAYOUTS = {
    "transposed": (lambda x: x.transpose(0, 3), True),
    "channels_last": (lambda x: x.contiguous(memory_format=torch.channels_last), True),
    "unaligned": (lambda x: x.flatten()[1:121].view(1, 6, 4, 5), True),
    "sliced": (lambda x: x[:, :, 1:, ::2], False),
    "expanded": (lambda x: x[:1, :, :1].expand(3, -1, 4, -1), False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scales", [(), (6, 1, 1)])
def test_any_layout_gives_the_contiguous_result(layout, scales):
    change, is_dense = LAYOUTS[layout]
    x = change(torch.randn(2, 6, 4, 5, device=DEVICE)).requires_grad_()
    scale, offset = torch.rand(scales, device=DEVICE) * 0.1 + 0.05, tensor(1.0)
    expected, y = expect(x, scale, offset, -8, 7), quantize_dequantize(x, scale, offset, -8, 7)
    same(y, expected.values)
    same(torch.autograd.grad(y.sum(), x)[0], expected.inside.float())
    assert not is_dense or y.stride() == x.stride()


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_stays_and_infinities_clamp(dtype):
    x = tensor([math.nan, math.inf, -math.inf, 0.0], dtype=dtype, requires_grad=True)
    y = quantize_dequantize(x, tensor(0.5), tensor(0.0), -8, 7)
    same(y, torch.tensor([math.nan, 3.5, -4, 0], dtype=dtype))
    scale = tensor(0.5, requires_grad=True)
    quantize_dequantize(x[1:], scale, tensor(0.0), -8, 7).sum().backward()
    assert x.grad.tolist() == [0, 0, 0, 1]
    assert scale.grad.item() == 7 - 8


def test_empty_and_scalar_inputs():
    scale = torch.ones(64, device=DEVICE, requires_grad=True)
    y = quantize_dequantize(torch.empty(0, 64, device=DEVICE), scale, tensor(0.0), -8, 7)
    y.sum().backward()
    assert y.shape == (0, 64)
    assert scale.grad.tolist() == [0] * 64
    same(quantize_dequantize(tensor(0.7), tensor(0.5), tensor(0.0), -8, 7), torch.tensor(0.5))


def test_an_int32_grid_keeps_every_code():
    x, scale = tensor([1000.0, -3e9, 3e9]), tensor(2.0**-20 * 3)
    codes = quantize(x, scale, tensor(0), -(2**31), 2**31 - 1)
    assert codes.tolist() == [round(1000 * 2**20 / 3), -(2**31), 2**31 - 1]
    assert dequantize(codes.int(), scale, tensor(0)).tolist() == [1000, -6144, 6144]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_dequantize_takes_integer_codes(dtype):
    scale = tensor(0.25, requires_grad=True)
    y = dequantize(tensor([0, 3, 127], dtype=dtype), scale, tensor(-3))
    y.sum().backward()
    same(y, torch.tensor([-0.75, 0, 31]))
    assert scale.grad.item() == 121


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_grid_in_half_precision_computes_in_float32_and_warns_once(dtype):
    grid._warn_coarse.cache_clear()
    x, operands = torch.randn(500, device=DEVICE).to(dtype), (tensor(1e-4), tensor(0.0), -32768, 32767)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantize_dequantize(x, *operands[:2], -128, 127)
        assert not caught
        for _ in range(3):
            y = quantize_dequantize(x, *operands)
    assert [(w.category, str(dtype) in str(w.message)) for w in caught] == [(qat.QatWarning, True)]
    same(y, expect(x, *operands).values)
    same(quantize(x, *operands), expect(x, *operands).codes)


def test_a_gradient_penalty_reaches_the_weights():
    x, weight = tensor([0.2, 9.0], requires_grad=True), tensor([3.0, 5.0], requires_grad=True)
    y = quantize_dequantize(x, tensor(0.5), tensor(0.0), -2, 2)
    (slope,) = torch.autograd.grad((y * weight).sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert weight.grad.tolist() == [6, 0]


def test_the_scale_may_move_before_the_backward_pass():
    x, scale = tensor([0.2, 9.0], requires_grad=True), tensor(0.5)
    y = quantize_dequantize(x, scale, tensor(0.0), -2, 2)
    scale.fill_(100)
    y.sum().backward()
    assert x.grad.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("scale", "limits", "block_size", "message"),
    [
        ((3,), (-8, 7), None, "must broadcast"),
        ((4, 2), (-8, 7), (1, 4), r"block_size \(1, 4\)"),
        ((4, 2), (-8, 7), (1, 0), "block_size"),
        ((), (-8, 7), (1, 1, 1), "block_size"),
        ((), (7, 7), None, "qmin must be below qmax"),
    ],
)
def test_bad_arguments_are_named(scale, limits, block_size, message):
    x, scale = torch.ones(4, 6, device=DEVICE), torch.ones(scale, device=DEVICE)
    with pytest.raises(qat.ConfigError, match=message):
        quantize_dequantize(x, scale, scale, *limits, block_size)


def test_integer_input_is_refused():
    with pytest.raises(qat.ConfigError, match="int64"):
        quantize(tensor([1, 2]), tensor(1.0), tensor(0.0), 0, 3)


class Blocked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(1, 2, device=DEVICE) * 1e-4 + 1e-5)

    def forward(self, x):
        return quantize_dequantize(x, self.scale, torch.zeros_like(self.scale), -32768, 32767, (x.shape[0], 4))


def test_compiles_without_a_break_and_exports():
    torch.compiler.reset()
    grid._warn_coarse.cache_clear()
    module = Blocked()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for batch in (3, 5):
        x = torch.randn(batch, 8, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        results = [(y, *torch.autograd.grad(y.sum(), (x, module.scale))) for y in (compiled(x), module(x))]
        torch.testing.assert_close(*results, rtol=0, atol=0)
    same(torch.export.export(module, (x.detach(),)).module()(x), module(x))
