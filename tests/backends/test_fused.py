import math

import pytest
import torch

import qat
from qat.backends import fused
from qat.backends.operands import Bias, Ranges
from qat.backends.tensor_lists import BiasList, WeightList, rows_of
from qat.config import Spec
from qat.observers.mapping import block_extrema, block_nonfinite, spec_qparams
from qat.planning.plan import QuantizerPlan
from qat.quantizers.ranges import RangeTable
from tests.backends.oracle import DEVICE, FLOATS, expect, near_ties, same, sums_to

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold a grid", "ignore:All-NaN slice")
CLIPS = [None, (0.0, math.inf), (0.0, 6.0)]


@pytest.fixture(params=[("auto", torch.float32), *(("triton", dtype) for dtype in FLOATS)], ids=str)
def like(request):
    """An empty tensor of each kind that has kernels."""
    name, dtype = request.param
    with qat.set_backend(name):
        yield torch.empty(0, dtype=dtype, device=DEVICE if name == "triton" else "cpu")


def new_ranges(size, device, spec=None):
    spec = spec or Spec(-8, 7)
    scale, offset = torch.rand(size) * 0.3 + 0.5, torch.randint(-3, 4, (size,)).float()
    pending = torch.full((size,), math.inf), torch.full((size,), -math.inf), torch.zeros(size)
    return Ranges(spec, *(t.to(device) for t in (scale, offset, *pending, torch.zeros(2, size))))


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(("in_place", "learned"), [(False, False), (True, False), (False, True), (True, True)])
def test_activation_equals_the_oracle(like, clip, in_place, learned):
    ranges = new_ranges(3, like.device, Spec(-8, 7, zero_point_shift=0.5 if clip is None and in_place else 0.0))
    given = near_ties((3, 7, 11, 19), ranges.scale[1], 7).to(like).contiguous(memory_format=torch.channels_last)
    given[0, 0, 0, :2] = torch.tensor([0.0, 6.0])
    x, grad = given.requires_grad_().clone(), torch.randn(given.shape).to(like.dtype)
    clipped = given.detach().cpu().clamp(*clip or (-math.inf, math.inf))
    expected = expect(clipped, ranges.scale[1], ranges.offset[1], -8, 7, ranges.spec.zero_point_shift)
    passes = True if clip is None else (clipped > clip[0]) & (clipped < clip[1])

    learner = torch.zeros((), requires_grad=True) if learned else None
    y = fused.activation(fused.kernels_for(x), x, ranges, 1, clip, not learned, in_place, learner)
    y.backward(grad.to(like))
    same(y, expected.values)
    same(given.grad, grad * expected.inside * passes)
    assert (y is x) == in_place
    assert y.stride() == given.stride()
    if learned:
        sums_to(ranges.gradient[0, 1], grad * expected.by_scale)
        sums_to(ranges.gradient[1, 1], grad * expected.by_offset)
        assert not ranges.gradient[:, ::2].any()
    else:
        assert ranges.pending_min.tolist() == [math.inf, clipped.min().item(), math.inf]
        assert ranges.pending_max.tolist() == [-math.inf, clipped.max().item(), -math.inf]
        assert not ranges.nonfinite.any()


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(
    ("dtype", "shift", "qmax", "autocast"),
    [(torch.float32, 0.5, 7, True), (torch.bfloat16, 0.0, 15, True), (torch.float32, 0.5, 7, False)],
)
def test_a_learned_range_keeps_two_bytes_for_each_element_or_one_under_autocast(clip, dtype, shift, qmax, autocast):
    size, precision = (1, 1 / 500) if autocast else (2, 1 / 130_000)
    ranges = new_ranges(2, DEVICE, Spec(-8, qmax, zero_point_shift=shift))
    given = near_ties((3, 7, 11, 19), ranges.scale[1], qmax).to(DEVICE, dtype).permute(0, 3, 1, 2)
    given[0, 0, 0, :4] = torch.tensor([0.0, 6.0, -99.0, 99.0])
    clipped = given.cpu().clamp(*clip or (-math.inf, math.inf))
    expected = expect(clipped, ranges.scale[1], ranges.offset[1], -8, qmax, shift)
    passes = True if clip is None else (clipped > clip[0]) & (clipped < clip[1])
    learner = torch.zeros((), requires_grad=True)
    with qat.set_backend("triton"), torch.autocast(DEVICE, torch.bfloat16, autocast):
        y = fused.activation(
            fused.kernels_for(given), given.requires_grad_().clone(), ranges, 1, clip, False, True, learner
        )
    same(y, expected.values)
    assert [(saved.shape, saved.element_size()) for saved in y.grad_fn.saved_tensors] == [(y.shape, size)]

    # One element at a time, where no other's error can hide its own; then all at once.
    chosen = [(0, 0, 0, i) for i in range(6)]
    for grad in [
        *(torch.zeros(y.shape).index_put_(tuple(torch.tensor(i)), torch.ones(())) for i in chosen),
        torch.randn(y.shape),
    ]:
        grad, given.grad = grad.to(dtype), None
        ranges.gradient.zero_()
        y.backward(grad.to(DEVICE), retain_graph=True)
        same(given.grad, grad * expected.inside * passes)
        sums_to(ranges.gradient[1, 1], grad * expected.by_offset)
        error = ranges.gradient[0, 1].item() - (grad * expected.by_scale).sum()
        assert abs(error) <= grad.double().norm() * precision * (1 if grad.count_nonzero() == 1 else 4) + 1e-5


@pytest.mark.parametrize("clip", CLIPS)
def test_a_nan_reaches_the_gradient_of_a_learned_scale(like, clip):
    ranges, x = new_ranges(1, like.device), torch.tensor([1, math.nan]).to(like).requires_grad_()
    learner = torch.zeros((), requires_grad=True)
    fused.activation(fused.kernels_for(x), x, ranges, 0, clip, learner=learner).sum().backward()
    expected = expect(x, ranges.scale, ranges.offset, -8, 7)
    same(ranges.gradient[:, 0], torch.stack([expected.by_scale.sum(), expected.by_offset.sum()]).float())
    same(x.grad, expected.inside.to(like.dtype))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("quantizing", [False, True])
def test_only_finite_values_are_observed(like, bad, quantizing):
    ranges = new_ranges(2, like.device)

    def show(*values):
        x = torch.tensor(values).to(like).repeat(1500)
        if not quantizing:
            assert fused.observe(x, *ranges[3:6], 1)
            return
        y = fused.activation(fused.kernels_for(x), x, ranges, 1, observe=True)
        same(y, expect(x, ranges.scale[1], ranges.offset[1], -8, 7).values)

    show(bad)
    assert [t[1].item() for t in ranges[3:6]] == [math.inf, -math.inf, 1]
    ranges.nonfinite.zero_()
    show(2.0, 3.0, 2.5)
    assert [t[1].item() for t in ranges[3:6]] == [2, 3, 0]
    show(bad, 1.0, 2.5)
    assert [t[1].item() for t in ranges[3:6]] == [1, 3, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 3.5, -1.5])
@pytest.mark.parametrize("place", [0, 2501, 4998])
def test_one_value_beyond_a_known_range_is_noticed(like, bad, place):
    ranges, x = new_ranges(1, like.device), torch.rand(4999).to(like)
    ranges.pending_min[0], ranges.pending_max[0], x[place] = -1, 3, bad
    fused.activation(fused.kernels_for(x), x, ranges, 0, observe=True)
    assert [t.item() for t in ranges[3:6]] == ([min(bad, -1), max(bad, 3), 0] if math.isfinite(bad) else [-1, 3, 1])


@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x[1:], lambda x: x.T], ids=["sliced", "offset", "T"])
def test_writing_through_a_view(like, view):
    ranges, given = new_ranges(1, like.device), (torch.randn(5, 7) * 5).to(like).requires_grad_()
    x, expected = given.clone(), expect(view(given), ranges.scale, ranges.offset, -8, 7)
    fused.activation(fused.kernels_for(x), view(x), ranges, 0, in_place=True)
    x.sum().backward()
    values, grads = given.detach().clone(), torch.ones_like(given)
    view(values).copy_(expected.values)
    view(grads).copy_(expected.inside)
    same(x, values)
    same(given.grad, grads)


@pytest.mark.parametrize("outliers", [0, 5, 9000])
@pytest.mark.parametrize("shape", [(20003,), (1, 20003)], ids=["own", "view"])
def test_a_gradient_that_nobody_else_holds_is_masked_where_it_is(like, outliers, shape):
    ranges, given, factor = new_ranges(1, like.device), torch.rand(20003), torch.randn(shape).to(like)
    given[torch.randperm(20003)[:outliers]] = 99
    given[-1] = -99 if outliers else 0
    x, addresses = given.to(like).requires_grad_(), []
    y = fused.activation(fused.kernels_for(x), x, ranges, 0)
    y.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    (grad,) = torch.autograd.grad(((y.view(shape) if len(shape) == 2 else y) * factor).sum(), x)
    same(grad, factor.flatten().cpu() * (given.abs() < 99))
    assert addresses == [grad.data_ptr()]


def test_a_gradient_of_zeros_without_memory(like):
    x = torch.randn(50).to(like).requires_grad_()
    fused.activation(fused.kernels_for(x), x, new_ranges(1, like.device), 0).sgn().sum().backward()
    assert not x.grad.any()


def test_range_gradients_are_left_alone_when_others_are_asked_for(like):
    ranges, x = new_ranges(1, like.device), torch.randn(50).to(like).requires_grad_()
    y = fused.activation(fused.kernels_for(x), x, ranges, 0, learner=torch.zeros((), requires_grad=True))
    torch.autograd.grad(y.sum(), x)
    assert not ranges.gradient.any()


def test_histogram_counts_each_finite_value_in_its_bin(like):
    x = torch.cat([torch.randn(30000) * 10 ** torch.randn(30000), torch.zeros(700), torch.tensor([math.nan, math.inf])])
    x, ranges, counts = x.to(like), new_ranges(2, like.device), torch.ones(2, 2048, device=like.device)
    assert fused.observe(x, *ranges[3:6], 1, counts)
    finite = x[x.isfinite()].cpu().double()
    fraction, exponent = finite.abs().frexp()  # 16 bins to an octave, from 2^-32
    magnitude = (((exponent + 31) * 16 + (fraction * 32 - 16).floor()) * (finite != 0)).clamp(0, 1023).long()
    expected = torch.where(finite.signbit(), 1023 - magnitude, 1024 + magnitude).bincount(minlength=2048)
    same(counts, torch.stack([torch.ones(2048), expected + 1.0]))
    assert [t[1].item() for t in ranges[3:6]] == [finite.min(), finite.max(), 1]


@pytest.mark.parametrize(
    ("shape", "block"),
    [((40, 96), (1, 32)), ((3, 9000), (1, 9000)), ((70, 50), (70, 1)), ((64, 9), (32, 1)), ((3, 2048), (3, 1))],
)
def test_blocks_are_observed_while_they_are_quantized(shape, block):
    x = (torch.randn(shape, device=DEVICE) * 4).bfloat16()
    x[1, 1], x[2, :] = math.inf, math.nan
    lo, hi = block_extrema(x.requires_grad_(), block)
    spec, *flat, _ = new_ranges(lo.numel(), DEVICE)
    ranges = Ranges(spec, *(tensor.view(lo.shape) for tensor in flat))
    ranges.pending_min[0, 0], ranges.pending_max[0, 0] = lo[0, 0], hi[0, 0] = -99, 99
    with qat.set_backend("triton"):
        y = fused.kernels_for(x).observing(x, ranges, block)
    y.backward(torch.ones_like(y))
    expected = expect(x, ranges.scale, ranges.offset, -8, 7)
    same(y, expected.values)
    same(x.grad, expected.inside.bfloat16())
    same(torch.stack(ranges[3:6]), torch.stack([lo, hi, block_nonfinite(x, block).float()]))


SPECS = [
    Spec(-128, 127, "affine"),
    Spec(-128, 127, "symmetric"),
    Spec(0, 15, "symmetric_no_clip"),
    Spec(-2, 1, "affine", zero_point_shift=0.5, scale_floor=1e-2),
]


@pytest.mark.parametrize(("spec", "width"), [*zip(SPECS, [8, 2200, 96, 32], strict=True)])
def test_dynamic_ranges_cover_each_token(like, spec, width):
    x = (torch.randn(5, 3, width) * 10 ** torch.randn(5, 3, 1)).to(like)
    x[0, 0], x[1, 0], x[2, 0, :2] = 0, math.nan, torch.tensor([math.inf, math.nan])
    x = x.transpose(0, 1).requires_grad_()
    scale, zero_point = spec_qparams(*block_extrema(x, (1, 1, width)), spec)
    expected = expect(x, scale, -zero_point, spec.qmin, spec.qmax, spec.zero_point_shift)
    y = fused.dynamic(fused.kernels_for(x), x, spec, width)
    y.backward(torch.ones_like(y))
    same(y, expected.values)
    same(x.grad, expected.inside.to(like.dtype))


def test_dynamic_ranges_with_a_cast():
    x, spec = torch.randn(5, 96, device=DEVICE, requires_grad=True), SPECS[1]
    expected = expect(x, x.detach().cpu().abs().amax(1, True) / 127.5, torch.zeros(()), spec.qmin, spec.qmax)
    grad = torch.randn(5, 96).bfloat16()
    with qat.set_backend("triton"):
        y = fused.dynamic(fused.kernels_for(x), x, spec, 96, torch.bfloat16)
    y.backward(grad.to(DEVICE))
    same(y, expected.values.bfloat16())
    same(x.grad, grad.float() * expected.inside)


@pytest.mark.parametrize(
    "spec", [*SPECS, Spec(observer="moving_average"), Spec(observer="moving_average", momentum=0.75)]
)
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("kernels", "device"), [("auto", "cpu"), ("triton", DEVICE)])
def test_one_launch_commits_as_the_observer_does(kernels, device, spec, restart):
    tables = [RangeTable(spec, [QuantizerPlan("", spec)] * 600, torch.device(device)) for _ in range(2)]
    for _ in range(3):
        x = torch.randn(600, 3) * 10 ** torch.randn(600, 1)
        x[torch.rand(600) < 0.3] = math.nan
        for table, backend in zip(tables, ("torch_builtins", kernels), strict=True):
            table.observer.accumulate(x.to(device), (1, 3))
            with qat.set_backend(backend):
                table.commit(restart)
    torch.testing.assert_close(*(dict(table.named_buffers()) for table in tables), rtol=0, atol=0)


# Shape, block, and whether it has multipliers.
WEIGHTS = {
    "convolutions": [((9, 4, 3, 3), (1, 4, 3, 3), True), ((10, 304), (1, 304), False), ((11, 1, 3, 3), None, True)],
    "groups": [((20, 128), (1, 32), False), ((5, 64, 1, 1), (1, 32, 1, 1), True), ((3, 40), None, False)],
    "unscaled": [((7, 24), (1, 24), False)] * 9,
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_list_of_weights_equals_the_oracle(like, kind):
    ranges, multipliers = new_ranges(200, like.device), torch.randn(100)
    multipliers[::4] = 0
    weights, members, cases, first, channel = [], [], [], 2, 1
    for shape, block, is_scaled in WEIGHTS[kind]:
        weight = (torch.randn(shape) * 4).to(like)
        weights.append((weight.to(memory_format=torch.channels_last) if len(shape) == 4 else weight).requires_grad_())
        members.append(rows_of(weights[-1], block, first, channel if is_scaled else -1))
        counts = torch.Size(() if block is None else [n // b for n, b in zip(shape, block, strict=True)])
        gains = multipliers[channel : channel + shape[0]] if is_scaled else torch.ones(shape[0])
        cases.append((slice(first, first + counts.numel()), counts, gains.view(-1, *[1] * (len(shape) - 1))))
        first, channel = first + counts.numel(), channel + shape[0]
    dtype = torch.bfloat16 if kind == "groups" and qat.get_backend().name == "triton" else like.dtype
    listed, multipliers = (
        WeightList(fused.kernels_for(like), members, like.dtype, like.device),
        multipliers.to(like.device),
    )

    listed.observe(weights, ranges, multipliers)
    results = listed.quantize(weights, ranges, multipliers, dtype, torch.zeros((), requires_grad=True))
    grads = [torch.randn(weight.shape).to(dtype) for weight in weights]
    torch.autograd.backward(results[:-1], [grad.to(like.device) for grad in grads[:-1]])
    assert weights[-1].grad is None
    results[-1].backward(grads[-1].to(like.device))

    for weight, y, grad, (span, counts, gains) in zip(weights, results, grads, cases, strict=True):
        plain, dropped = weight.detach().cpu().float(), gains == 0
        expected = expect(plain * gains, ranges.scale[span].view(counts), ranges.offset[span].view(counts), -8, 7)
        same(y, torch.where(dropped, plain, expected.values / gains).to(dtype))
        same(weight.grad, (grad * (expected.inside | dropped)).to(like.dtype))
        scaled_grad = torch.where(dropped, 0, grad / gains)
        sums_to(ranges.gradient[0, span].view(counts), scaled_grad * expected.by_scale)
        sums_to(ranges.gradient[1, span].view(counts), scaled_grad * expected.by_offset)
        rows = (plain * gains).reshape(counts.numel(), -1)
        same(ranges.pending_min[span], rows.amin(1))
        same(ranges.pending_max[span], rows.amax(1))
        assert y.stride() == weight.stride()
    assert not ranges.nonfinite.any()


def test_a_nan_weight_is_reported_for_its_channel(like):
    ranges, weight = new_ranges(3, like.device), torch.tensor([[1, 2], [math.nan, 3], [math.inf, -math.inf]]).to(like)
    listed = WeightList(fused.kernels_for(like), [rows_of(weight, (1, 2), 0, -1)], like.dtype, like.device)
    listed.observe([weight], ranges, ranges.scale)
    assert [t.tolist() for t in ranges[3:6]] == [[1, 3, math.inf], [2, 3, -math.inf], [0, 1, 1]]


def test_a_weight_changed_before_its_backward_pass_raises(like):
    ranges, weight = new_ranges(1, like.device), torch.ones(2, 2).to(like).requires_grad_()
    listed = WeightList(fused.kernels_for(like), [rows_of(weight, None, 0, -1)], like.dtype, like.device)
    (y,) = listed.quantize([weight], ranges, ranges.scale, like.dtype, None)
    weight.detach().mul_(100)
    with pytest.raises(qat.QatError, match="changed in place"):
        y.sum().backward()


# Shape, order of its axes in memory, the view that blocks refer to, block, and the output axes if it has multipliers.
ACROSS = {
    "GPT-2's groups": ((96, 72), (0, 1), (96, 72), (32, 1), None),
    "odd groups": ((6, 5), (0, 1), (6, 5), (2, 1), None),
    "columns": ((300, 16), (0, 1), (300, 16), (300, 1), (1,)),
    "a transposed matrix": ((6, 4), (1, 0), (6, 4), (1, 4), (0,)),
    "a transposed convolution": ((5, 8, 2, 3), (0, 1, 2, 3), (5, 8, 2, 3), (5, 1, 2, 3), (1,)),
    "with channels last": ((5, 8, 2, 3), (0, 2, 3, 1), (5, 8, 2, 3), (5, 1, 2, 3), (1,)),
    "with one range": ((5, 8, 2, 3), (0, 1, 2, 3), (5, 8, 2, 3), None, (1,)),
    "in groups": ((6, 4, 2, 2), (0, 1, 2, 3), (2, 3, 4, 2, 2), (1, 3, 1, 2, 2), (0, 2)),
    "experts": ((3, 64, 8), (0, 1, 2), (3, 64, 8), (1, 32, 1), None),
    "groups of a convolution": ((4, 6, 3), (0, 1, 2), (4, 6, 3), (1, 2, 1), (0,)),
}


@pytest.mark.parametrize("kind", ACROSS)
def test_rows_that_lie_across_memory_equal_the_oracle(like, kind):
    shape, order, view, block, axes = ACROSS[kind]
    weight = torch.empty_permuted(shape, order).normal_(0, 4).to(like).requires_grad_()
    ranges, multipliers = new_ranges(220, like.device), torch.randn(20)
    member = rows_of(weight, block, 1, -1 if axes is None else 2, view, axes or (1,))
    assert member.across > 1
    listed = WeightList(fused.kernels_for(like), [member], like.dtype, like.device)
    listed.observe([weight], ranges, multipliers.to(like.device))
    learner, grad = torch.zeros((), requires_grad=True), torch.randn(view).to(like.dtype)
    (y,) = listed.quantize([weight], ranges, multipliers.to(like.device), like.dtype, learner)
    y.backward(grad.view(shape).to(like.device))

    channels = torch.Size([size if axis in (axes or ()) else 1 for axis, size in enumerate(view)])
    gains = multipliers[2 : 2 + channels.numel()].view(channels) if axes else torch.ones(())
    counts = torch.Size(() if block is None else [n // b for n, b in zip(view, block, strict=True)])
    span, scaled = slice(1, 1 + counts.numel()), weight.detach().cpu().float().reshape(view) * gains
    expected = expect(scaled, ranges.scale[span].view(counts), ranges.offset[span].view(counts), -8, 7)
    same(y, (expected.values / gains).to(like.dtype).view(shape))
    same(weight.grad, (grad * expected.inside).reshape(shape))
    sums_to(ranges.gradient[0, span].view(counts), grad / gains * expected.by_scale)
    sums_to(ranges.gradient[1, span].view(counts), grad / gains * expected.by_offset)
    same(torch.stack(ranges[3:5])[:, span], torch.stack(block_extrema(scaled, block)).view(2, -1))


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    x, grad = torch.randn(2, 700, 384) * 4
    x[-1, -1] = math.inf

    def everything(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        ranges, kernels, leaf = new_ranges(8404, "cpu"), fused.kernels_for(x), x.clone().requires_grad_()
        members = [rows_of(leaf, None, 3, -1), rows_of(leaf, (1, 32), 4, -1)]
        listed, learner = WeightList(kernels, members, x.dtype, x.device), torch.zeros((), requires_grad=True)
        listed.observe([leaf] * 2, ranges, ranges.scale)
        fused.observe(leaf, *ranges[3:6], 2)
        results = [
            fused.activation(kernels, leaf, ranges, 0, (0.0, 6.0), observe=True),
            fused.activation(kernels, leaf, ranges, 1, learner=learner),
            fused.dynamic(kernels, leaf, ranges.spec, 384),
            *listed.quantize([leaf] * 2, ranges, ranges.scale, x.dtype, learner),
        ]
        torch.autograd.backward(results, [grad.clone() for _ in results])
        return [*results, leaf.grad, *ranges[1:]]

    before = torch.get_num_threads()
    try:
        alone, shared = everything(1), everything(5)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    scale, offset, lo, hi, nonfinite, gradient = alone[-6:]
    expected, finite = expect(x, scale[1], offset[1], -8, 7), x[x.isfinite()]
    same(alone[1], expected.values)
    sums_to(gradient[0, 1], grad * expected.by_scale)
    assert [t[2:4].tolist() for t in (lo, hi, nonfinite)] == [[finite.min()] * 2, [finite.max()] * 2, [1, 1]]


def test_blocks_that_no_rows_describe_are_not_listed():
    assert rows_of(torch.ones(4, 6).T, (1, 2), 0, -1) is None  # whose ranges are not in the order of its memory
    assert rows_of(torch.ones(4, 6), (1, 4), 0, -1) is None
    assert rows_of(torch.ones(4, 6), (2, 1), 0, 0, None, (1,)) is None  # whose channels take turns
    assert rows_of(torch.ones(4, 6)[:, :3], (1, 3), 0, -1) is None


def test_biases_land_on_their_int32_grids(like):
    weight_scale, input_scale = (torch.rand(size).to(like.device) * 0.1 + 0.01 for size in (601, 2))
    biases = [torch.randn(size).to(like).requires_grad_() for size in (600, 5)]
    members = [Bias(600, input_scale[0], 1, 1), Bias(5, input_scale[1], 0, 0)]
    listed = BiasList(fused.kernels_for(like), members, like.dtype, like.device)
    scales = input_scale[0] * weight_scale[1:], input_scale[1] * weight_scale[0]
    for bias, y, scale in zip(biases, listed.quantize(biases, weight_scale, like.dtype), scales, strict=True):
        same(y, expect(bias, scale, torch.zeros(()), -(2**31), 2**31 - 1).values)
        same(torch.autograd.grad(y.sum(), bias)[0], torch.ones_like(bias))
