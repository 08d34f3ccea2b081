import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.config.schema import Spec
from qat.emulate import emulate_int
from qat.errors import ConfigError, QatError
from qat.fake_quantize import FakeQuantize
from qat.observers import FixedObserver, HistogramObserver, MinMaxObserver


def snapshot(module):
    return [tensor.clone() for tensor in (*module.buffers(), *module.state_dict().values())]


def test_rounds_before_adding_the_zero_point_and_keeps_nan():
    quantizer = FakeQuantize(Spec(0, 255, scale=1.0, zero_point=1)).eval()
    result = quantizer(torch.tensor([0.5, 1.5, -7.0, math.inf, math.nan]))
    torch.testing.assert_close(result, torch.tensor([0.0, 2.0, -1.0, 254.0, math.nan]), equal_nan=True)


def test_fixed_parameters_take_their_range_from_the_dtype_and_clip_gradients():
    x = torch.tensor([-1.0, 0.3, 9.0], requires_grad=True)
    y = FakeQuantize(FixedObserver, scale=0.25, zero_point=2, dtype=torch.uint4)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-0.5, 0.25, 3.25], [0, 1, 0])


@pytest.mark.parametrize("seed", range(12))
def test_min_max_error_is_at_most_half_a_step(seed):
    torch.manual_seed(seed)
    granularity = [{}, {"axis": 1}, {"block_size": (2, 3, 4)}][seed % 3]
    mapping = [{}, {"mapping": "symmetric_no_clip"}, {"zero_point_domain": "float"}, {"preserve_zero": False}][seed % 4]
    bits = 2 + seed % 7
    quantizer = FakeQuantize(
        MinMaxObserver, qmin=-(2 ** (bits - 1)), qmax=2 ** (bits - 1) - 1, **granularity, **mapping
    )
    x = torch.randn(4, 6, 8) + torch.randn(()) * 5
    error = (quantizer(x) - x).abs()
    scale = quantizer.scale.reshape(1, -1, 1) if quantizer.scale.ndim < 3 else quantizer.scale
    steps = torch.nn.functional.interpolate(scale[None, None], x.shape)[0, 0]
    assert 0.4 < (error / steps).max() < 0.501


def test_four_bits_give_sixteen_levels_over_the_data():
    w = torch.rand(64, 64) * 3 - 1
    levels = FakeQuantize(MinMaxObserver(dtype=torch.int4))(w).unique()
    assert len(levels) == 16
    assert (levels[0].item(), levels[-1].item()) == pytest.approx((-1, 2), abs=0.1)


def test_range_follows_inputs_until_the_first_commit_and_then_only_commits():
    quantizer = FakeQuantize(MinMaxObserver, qmin=0, qmax=10)
    quantizer(torch.tensor([10.0]))
    quantizer(torch.tensor([20.0]))
    assert quantizer.scale == 2
    quantizer.commit()
    assert quantizer(torch.tensor([50.0])) == 20
    quantizer.commit()
    assert quantizer.scale == 5


def test_recomputation_counts_once():
    plain = FakeQuantize(momentum=0.5).calibrate(torch.randn(9))
    plain.commit()
    recomputed = copy.deepcopy(plain)
    x = (torch.randn(50) * 3).requires_grad_()
    (expected,) = torch.autograd.grad(plain(x).square().sum(), x)
    (got,) = torch.autograd.grad(checkpoint(lambda x: recomputed(x).square(), x, use_reentrant=False).sum(), x)
    plain.commit()
    recomputed.commit()
    assert torch.equal(got, expected) and recomputed.scale == plain.scale


def test_switches_are_separate():
    x = torch.tensor([0.26, 10.0])
    quantizer = FakeQuantize(MinMaxObserver, qmin=0, qmax=10).disable_fake_quant()
    assert quantizer(x) is x and quantizer.scale == 1
    quantizer.enable_fake_quant().disable_observer()
    assert quantizer(x * 2).tolist() == [1, 10]
    quantizer.commit()
    assert quantizer.scale == 1


def test_eval_needs_a_range_and_changes_nothing():
    quantizer = FakeQuantize().eval()
    with pytest.raises(QatError, match="calibrate"):
        quantizer(torch.randn(4))
    quantizer.calibrate([torch.randn(8), torch.randn(3)])
    before = snapshot(quantizer)
    assert quantizer(torch.randn(100) * 100).abs().max() < 5
    torch.testing.assert_close(snapshot(quantizer), before, rtol=0, atol=0)


def test_empty_and_integer_inputs_pass():
    quantizer = FakeQuantize()
    for x in (torch.empty(0, 64), torch.arange(3)):
        assert quantizer(x) is x


@pytest.mark.filterwarnings("ignore::qat.errors.QatWarning")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_float32_scales(dtype):
    quantizer = FakeQuantize(MinMaxObserver, dtype=torch.int16)
    x = torch.randn(100).to(dtype)
    expected = quantizer(x.float()).to(dtype)
    assert torch.equal(quantizer.to(dtype)(x), expected)
    assert quantizer.scale.dtype == torch.float32


def test_resumes_in_a_fresh_module_after_a_first_call_in_inference_mode():
    make = FakeQuantize.with_args(observer=HistogramObserver).with_args(axis=1)
    quantizer, fresh = make(), make()
    with torch.inference_mode():
        quantizer(torch.randn(8, 4))
    quantizer(torch.randn(3, 4, requires_grad=True)).sum().backward()
    quantizer.commit()
    fresh.load_state_dict(quantizer.state_dict())
    x = torch.randn(16, 4) * 4
    for _ in range(2):
        assert torch.equal(fresh(x), quantizer(x))
        fresh.commit()
        quantizer.commit()


def test_a_dynamic_spec_takes_each_token_on_its_own():
    quantizer = FakeQuantize(Spec(0, 10, granularity="token", dynamic=True)).eval()
    assert quantizer(torch.tensor([[1.2, 10.0], [12.0, 100.0]])).tolist() == [[1, 10], [10, 100]]
    assert quantizer(torch.tensor([[2.4, 20.0]])).tolist() == [[2, 20]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wraps_observers_of_torch_ao():
    from torch.ao import quantization as ao

    x = torch.randn(5, 7)
    for kind, options in ((ao.MovingAverageMinMaxObserver, {}), (ao.PerChannelMinMaxObserver, {"ch_axis": 1})):
        options |= {"qscheme": torch.per_channel_affine} if options else {}
        ours = FakeQuantize(kind.with_args(**options))
        torch.testing.assert_close(ours(x), ao.FakeQuantize(kind, **options)(x))
        torch.testing.assert_close(FakeQuantize(ours.observer).eval()(x), ours(x))


def test_wraps_a_users_observer():
    class Deviation(nn.Module):
        qmin, qmax = -2, 2

        def forward(self, x):
            self.deviation = x.std(correction=0)

        def calculate_qparams(self):
            return self.deviation, 0

    assert FakeQuantize(Deviation())(torch.tensor([-7.0, -1, 1, 7])).tolist() == [-5, 0, 0, 5]
    del Deviation.qmin
    with pytest.raises(ConfigError, match="qmin and qmax"):
        FakeQuantize(Deviation())
    with pytest.raises(ConfigError, match="calculate_qparams"):
        FakeQuantize(nn.ReLU())


def _rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    quantizer, scales = FakeQuantize(MinMaxObserver, qmin=0, qmax=10), []
    for peaks in ([1.0, 100.0], [500.0, 1.0]):
        quantizer(torch.tensor([peaks[rank]]))
        quantizer.commit()
        scales.append(quantizer.scale.item())
    (folder / str(rank)).write_text(str(scales))
    dist.destroy_process_group()


def test_two_ranks_end_with_one_range_that_covers_both(tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path,), nprocs=2, start_method="fork")
    assert {(tmp_path / rank).read_text() for rank in "01"} == {"[10.0, 50.0]"}


@pytest.mark.parametrize("method", ["tensor", "channel", "histogram"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_emulate_int_honours_bits_and_passes_gradients(method, bits):
    w = torch.randn(2000, 3, requires_grad=True)
    w_hat, scale, zero_point = emulate_int(w, bits, method)
    assert scale.shape == zero_point.shape == ((3,) if method == "channel" else ())
    unclamped = (w.detach() / scale).round() + zero_point
    codes = unclamped.clamp(0, 2**bits - 1)
    assert torch.equal(w_hat, (codes - zero_point) * scale)
    assert codes.max() - codes.min() >= 0.9 * (2**bits - 1) or bits == 1
    w_hat.sum().backward()
    assert torch.equal(w.grad, (codes == unclamped).float())
    assert torch.equal(emulate_int(w, bits, method, scale, zero_point)[0], w_hat)


def test_emulate_int_by_hand():
    w = torch.tensor([[-1.5, 0.2], [0.6, 3.0]])
    w_hat, scale, zero_point = emulate_int(w, 2, "channel")
    assert (w_hat.tolist(), scale.tolist(), zero_point.tolist()) == ([[-2, 0], [1, 2]], [1, 2], [2, 2])
    assert emulate_int(w, 2, "tensor")[0].tolist() == [[-1.5, 0], [0, 3]]
    assert emulate_int(w, 3, "tensor", 0.5, 1)[0].tolist() == [[-0.5, 0], [0.5, 3]]
    assert emulate_int(torch.empty(0, 4), 8, "channel")[0].shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, "tensor"), "1 to 16"),
        ((8, "row"), "histogram"),
        ((8, "tensor", 0.1), "both"),
        ((8, "tensor", 0, 0), "above"),
    ],
)
def test_emulate_int_names_mistakes(arguments, message):
    with pytest.raises(ConfigError, match=message):
        emulate_int(torch.ones(2), *arguments)


@pytest.mark.parametrize("prepared", [False, True])
def test_calibrate_and_step_reach_the_quantizers_in_a_model(prepared):
    quantizer = FakeQuantize(MinMaxObserver, qmin=0, qmax=10)
    model = nn.Sequential(quantizer, nn.Linear(1, 1))
    if prepared:
        qat.prepare(model, "a8w8", torch.ones(1, 1))
    qat.calibrate(model, [torch.tensor([[peak]]) for peak in (10.0, 30.0, 20.0)])
    assert quantizer.scale == 3
    qat.step(model)
    model(torch.tensor([[50.0]]))
    assert quantizer.scale == 3
    qat.step(model)
    assert quantizer.scale == 5
