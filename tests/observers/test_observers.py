import copy
import math
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qat import observers
from qat.config.schema import Spec
from qat.errors import ConfigError, QatError
from qat.observers import (
    FixedObserver,
    HistogramObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MSEObserver,
    Observer,
    PercentileObserver,
    PerChannelMinMaxObserver,
)

KINDS = [MinMaxObserver, MovingAverageMinMaxObserver, HistogramObserver, PercentileObserver, MSEObserver]
every_kind = pytest.mark.parametrize("kind", KINDS)


def qparams(observer, *batches):
    for batch in batches:
        batch = torch.as_tensor(batch)
        assert observer(batch) is batch
    return observer.calculate_qparams()


def squared_error(x, scale, zero_point, qmin, qmax):
    x, scale = x.double(), scale.double()
    return ((((x / scale).round() + zero_point).clamp(qmin, qmax) - zero_point) * scale - x).square().mean(-1)


@pytest.mark.parametrize(
    ("options", "values", "scale", "zero_point"),
    [
        ({"qmin": 0, "qmax": 15}, [-1.0, 2.0], 0.2, 5),
        ({"qmin": -8, "qmax": 7}, [-1.0, 2.0], 0.2, -3),
        ({"dtype": torch.uint4}, [1.0, 3.0], 0.2, 0),
        ({"dtype": torch.int4, "mapping": "symmetric"}, [-1.0, 1.5], 0.2, 0),
        ({"dtype": torch.uint4, "mapping": "symmetric"}, [-1.0, 1.5], 0.2, 8),
        ({"dtype": torch.int4, "mapping": "symmetric_no_clip"}, [-1.0, 1.4], 0.2, 0),
        ({"dtype": torch.int4, "mapping": "symmetric_no_clip"}, [-2.0, 1.4], 0.25, 0),
        ({"dtype": torch.int2, "mapping": "symmetric_no_clip", "zero_point_shift": 0.5}, [-1.0, 3.0], 2.0, 0),
        ({"scale_floor": 0.5}, [0.0, 1.0], 0.5, -128),
        ({"dtype": torch.uint4, "preserve_zero": False}, [1.0, 4.0], 0.2, -5),
        ({"dtype": torch.uint4, "zero_point_domain": "float"}, [1.05, 4.05], 0.2, 2.65),
        ({"dtype": torch.int4, "zero_point_domain": "float"}, [1.05, 4.05], 0.2, 2.65),
        ({"dtype": torch.uint4, "zero_point_domain": "float", "preserve_zero": True}, [-1.05, 1.95], 0.2, 0.6),
    ],
)
def test_hand_worked_mappings(options, values, scale, zero_point):
    got = qparams(MinMaxObserver(**options), values)
    assert [value.item() for value in got] == pytest.approx([scale, zero_point])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(6))
def test_per_channel_agrees_with_torch_ao(seed):
    from torch.ao import quantization as ao

    torch.manual_seed(seed)
    axis, symmetric = seed % 3, seed % 2
    scheme = torch.per_channel_symmetric if symmetric else torch.per_channel_affine
    batches = [torch.randn(3, 4, 5) * 10 ** (seed - 3) + torch.randn(()) * 10 ** (seed - 3) for _ in range(3)]
    theirs = qparams(ao.PerChannelMinMaxObserver(ch_axis=axis, dtype=torch.qint8, qscheme=scheme), *batches)
    ours = qparams(PerChannelMinMaxObserver(axis=axis, mapping="symmetric" if symmetric else "affine"), *batches)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)


def test_moving_average_starts_at_the_first_batch():
    observer = MovingAverageMinMaxObserver(momentum=0.25)
    qparams(observer, [-4.0, 8.0], [math.nan], [0.0, 4.0])
    assert (observer.min_val.item(), observer.max_val.item()) == (-3.0, 7.0)


def test_block_size_wins_over_axis_and_runs_row_major():
    x = torch.arange(24.0).reshape(4, 6)
    scale, _ = qparams(MinMaxObserver(axis=0, block_size=(2, 3), qmin=0, qmax=1), x)
    assert scale.tolist() == [[8, 11], [20, 23]]
    assert qparams(MinMaxObserver(block_size=(-1,), qmin=0, qmax=1), x)[0].tolist() == [[5], [11], [17], [23]]


def test_output_dtypes():
    scale, zero_point = qparams(MinMaxObserver(scale_dtype=torch.float16, zero_point_dtype=torch.int8), [0.0])
    assert (scale.dtype, zero_point.dtype) == (torch.float16, torch.int8)
    assert scale > 0


def test_factories_chain_and_make_separate_observers():
    base = MinMaxObserver.with_args(qmin=0, qmax=255)
    narrow = base.with_args(qmax=15).with_args(axis=1)
    assert (narrow().qmin, narrow().qmax, narrow().axis, base().qmax) == (0, 15, 1, 255)
    assert narrow() is not narrow()
    assert pickle.loads(pickle.dumps(narrow))().qmax == 15


@every_kind
def test_ranges_come_from_finite_values(kind):
    first, dirty, last = torch.randn(3, 200).unbind()
    spoiled = torch.cat([dirty, torch.tensor([math.nan, math.inf, -math.inf])])
    torch.testing.assert_close(qparams(kind(), first, spoiled, last), qparams(kind(), first, dirty, last))

    observer = kind()
    observer.allocate(3)
    observer.accumulate(dirty, None, 0)
    observer.accumulate(spoiled, None, 1)
    observer.accumulate(torch.tensor([-math.inf]), None, 2)
    assert observer.nonfinite.tolist() == [0, 1, 1]
    observer.commit()
    assert observer.known().tolist() == [True, True, False]
    assert not observer.nonfinite.any()


@every_kind
@pytest.mark.parametrize("options", [{}, {"mapping": "symmetric"}, {"preserve_zero": False}])
@pytest.mark.parametrize("values", [[0.0] * 4, [3.0] * 4, [-3.0], [math.nan], [-3e38, 3e38], [1e-42]])
def test_degenerate_input_gives_a_usable_scale(kind, options, values):
    scale, zero_point = qparams(kind(**options), values)
    assert 0 < scale < math.inf
    if abs(values[0]) == 3:
        assert squared_error(torch.tensor(values), scale, zero_point, -128, 127) < 2e-4


@every_kind
def test_an_empty_batch_changes_nothing(kind):
    observer = kind(axis=1)
    observer(torch.empty(0, 64))
    with pytest.raises(QatError, match="no data"):
        observer.calculate_qparams()
    before = qparams(observer, torch.randn(8, 64))
    torch.testing.assert_close(qparams(observer, torch.empty(0, 64)), before, rtol=0, atol=0)


@every_kind
def test_layout_and_dtype_do_not_matter(kind):
    x = torch.randn(4, 6, 2, 8).bfloat16()
    views = [x.transpose(0, 3), x[..., ::2], x[:1].expand(4, -1, -1, -1), x.to(memory_format=torch.channels_last)]
    for view in views:
        expected = qparams(kind(block_size=(2, 3, -1, 2)), view.float().contiguous())
        torch.testing.assert_close(qparams(kind(block_size=(2, 3, -1, 2)), view), expected)


@every_kind
def test_state_survives_inference_mode_casts_copies_and_loading(kind):
    observer = kind(axis=1)
    with torch.inference_mode():
        observer(torch.randn(8, 4))
    expected = qparams(observer.half(), torch.randn(3, 4), torch.randn(16, 4))
    assert {buffer.dtype for buffer in observer.buffers()} == {torch.float32}

    fresh = kind(axis=1)
    fresh.load_state_dict(observer.state_dict())
    twins = [fresh, copy.deepcopy(observer), pickle.loads(pickle.dumps(observer))]
    wider = torch.randn(5, 4) * 9
    moved = qparams(observer, wider)
    for twin in twins:
        torch.testing.assert_close(twin.calculate_qparams(), expected, rtol=0, atol=0)
        torch.testing.assert_close(qparams(twin, wider), moved, rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_shared_observer_equals_separate_ones(kind, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(4, 32) * 5, torch.rand(100) / 7
    shared = kind()
    shared.allocate(10)
    shared.accumulate(a, (1, 16), 1)
    shared.accumulate(b, None, 9)
    assert not shared.known().any(), "a forward pass never moves a range"
    shared.commit()
    scale, _ = shared.qparams()
    torch.testing.assert_close(scale[1:9], qparams(kind(block_size=(1, 16)), a)[0].flatten())
    torch.testing.assert_close(scale[9], qparams(kind(), b)[0])
    assert 0 < scale[0] < math.inf

    shared.forget(torch.arange(10) == 9)
    shared.accumulate(b / 10, None, 9)
    shared.commit()
    torch.testing.assert_close(shared.qparams()[0][:9], scale[:9], rtol=0, atol=0)
    assert shared.qparams()[0][9].item() == pytest.approx(scale[9].item() / 10, rel=0.05)


@every_kind
def test_reducing_pending_state_equals_seeing_both_shards(kind):
    shards = [torch.randn(300), torch.randn(300) * 100]
    ranks, whole = [kind(), kind()], kind()
    for rank, shard in zip(ranks, shards, strict=True):
        rank.observe(shard)
        whole.observe(shard)
    merge = {"min": torch.minimum, "max": torch.maximum, "sum": torch.add}
    for (mine, how), (other, _) in zip(ranks[0].pending(), ranks[1].pending(), strict=True):
        mine.copy_(merge[how](mine, other))
    ranks[0].commit()
    whole.commit()
    torch.testing.assert_close(ranks[0].qparams(), whole.qparams(), rtol=0, atol=0)


@every_kind
def test_a_step_neither_reads_values_nor_moves_buffers(kind):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
            return func(*args, **(kwargs or {}))

    observer = kind()
    observer.allocate(4)
    addresses = [buffer.data_ptr() for buffer in observer.buffers()]
    with NoReads():
        observer.accumulate(torch.randn(4, 8), (1, 8), 0)
        observer.forget(observer.known())
        observer.commit()
        observer.qparams()
    assert [buffer.data_ptr() for buffer in observer.buffers()] == addresses


DISTRIBUTIONS = {
    "normal": lambda x: x,
    "relu": torch.relu,
    "gelu": lambda x: torch.nn.functional.gelu(3 * x),
    "heavy": lambda x: x**3 * 1e-2,
    "negative": lambda x: -x.abs() * 1e4,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("bits", [2, 3, 4, 8, 16])
def test_least_squares_is_as_good_as_brute_force(name, bits):
    x = DISTRIBUTIONS[name](torch.randn(4000))
    qmax = 2**bits - 1
    shares = torch.linspace(0.05, 1, 20).double()
    lo, hi = torch.cartesian_prod(x.min().clamp(max=0) * shares, x.max().clamp(min=0) * shares).T[..., None]
    scales = (hi - lo) / qmax
    best = squared_error(x, scales, (-lo / scales).round(), 0, qmax).min()
    for kind in (HistogramObserver, MSEObserver):
        assert squared_error(x, *qparams(kind(qmin=0, qmax=qmax, scale_floor=1e-12), x), 0, qmax) < 1.08 * best


@pytest.mark.parametrize("kind", [HistogramObserver, MSEObserver])
@pytest.mark.parametrize(("bits", "step"), [(2, 0.9957), (3, 0.5860), (4, 0.3352)])
def test_least_squares_finds_the_textbook_step_for_a_gaussian(kind, bits, step):
    # J. Max, "Quantizing for minimum distortion" (1960): the best evenly spaced levels without one at zero.
    observer = kind(qmin=-(2 ** (bits - 1)), qmax=2 ** (bits - 1) - 1, mapping="symmetric", zero_point_shift=0.5)
    assert qparams(observer, torch.randn(100_000))[0].item() == pytest.approx(step, rel=0.04)


@pytest.mark.parametrize("seed", range(5))
def test_mse_is_never_worse_than_min_max_in_any_group(seed):
    torch.manual_seed(seed)
    x = torch.randn(64, 32) * torch.rand(64, 1) + torch.randn(64, 1) / 4
    options = {
        "qmin": 0,
        "qmax": 2 ** (seed + 2) - 1,
        "block_size": (32,),
        "mapping": ("affine", "symmetric")[seed % 2],
    }
    searched, plain = (squared_error(x, *qparams(kind(**options), x), 0, options["qmax"]) for kind in KINDS[::-4])
    assert (searched <= plain * 1.0001).all()
    assert searched.mean() < plain.mean()


@pytest.mark.parametrize("outlier", [1e9, -1e30])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_one_outlier_costs_a_histogram_neither_resolution_nor_memory(outlier, bits):
    x = torch.randn(1_000_000)
    clean, dirty = (HistogramObserver(qmin=0, qmax=2**bits - 1) for _ in range(2))
    dirty(torch.tensor([outlier]))
    size = sum(buffer.numel() for buffer in dirty.buffers())
    assert qparams(dirty, x)[0].item() == pytest.approx(qparams(clean, x)[0].item(), rel=0.07)
    assert sum(buffer.numel() for buffer in dirty.buffers()) == size


def test_a_histogram_of_mostly_zeros_keeps_the_rest():
    x = torch.cat([torch.zeros(100_000), torch.rand(20) + 1])
    assert qparams(HistogramObserver(), x)[0].item() == pytest.approx(x.max().item() / 255, rel=0.03)


@pytest.mark.parametrize("percentile", [90, 99, 100])
def test_percentiles_agree_with_quantiles(percentile):
    x, share = torch.randn(50_000) * 3 + 1, percentile / 100
    affine, symmetric = (PercentileObserver(percentile=percentile, mapping=m) for m in ("affine", "symmetric"))
    qparams(affine, *x.chunk(3))
    assert affine.min_val.item() == pytest.approx(x.quantile(1 - share).item(), rel=0.01)
    assert affine.max_val.item() == pytest.approx(x.quantile(share).item(), rel=0.01)
    assert qparams(symmetric, x)[0].item() == pytest.approx(x.abs().quantile(share).item() / 127.5, rel=0.01)


def test_specs_choose_the_observer():
    assert observers.from_spec(Spec(observer="moving_average", momentum=0.5)).momentum == 0.5
    assert observers.from_spec(Spec(observer="percentile", percentile=99)).percentile == 99
    fixed = observers.from_spec(Spec(scale=1 / 256, zero_point=-128))
    assert [value.item() for value in qparams(fixed, [1e3])] == [1 / 256, -128]
    with pytest.raises(ConfigError, match="minmax, moving_average"):
        observers.from_spec(Spec(observer="minimax"))


def test_a_registered_observer_is_found_by_name():
    class Latest(Observer):
        def fold(self):
            seen = self.pending_min <= self.pending_max
            self.min_val.copy_(self.pending_min.where(seen, self.min_val))
            self.max_val.copy_(self.pending_max.where(seen, self.max_val))

    observers.register("test_latest", Latest)
    observer = observers.from_spec(Spec(0, 10, observer="test_latest"))
    assert qparams(observer, [100.0], [5.0])[0] == 0.5
    assert observer.extrema_only and not HistogramObserver().extrema_only
    with pytest.raises(ConfigError, match="already"):
        observers.register("minmax", Latest)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MinMaxObserver(qmin=3, qmax=3), "below qmax"),
        (lambda: MinMaxObserver(dtype=torch.int8, qmax=255), "does not fit"),
        (lambda: MinMaxObserver(dtype=torch.float16), "not an integer"),
        (lambda: MinMaxObserver(mapping="sym"), "symmetric_no_clip"),
        (lambda: MinMaxObserver(scale_floor=0), "scale_floor"),
        (lambda: MinMaxObserver(block_size=(0, 2)), "positive"),
        (lambda: MinMaxObserver(dtype=torch.uint8, zero_point_dtype=torch.int8), "zero points can lie"),
        (lambda: MinMaxObserver(zero_point_domain="float", zero_point_dtype=torch.int32), "floating-point"),
        (lambda: MovingAverageMinMaxObserver(momentum=0), "momentum"),
        (lambda: PercentileObserver(percentile=0.99), "above 50"),
        (lambda: FixedObserver(scale=0.0), "above 0"),
        (lambda: FixedObserver(scale=1.0, zero_point=200), "must lie in"),
        (lambda: MinMaxObserver(block_size=(3,))(torch.ones(2, 4)), "do not tile"),
        (lambda: MinMaxObserver(axis=2)(torch.ones(2, 4)), "axis is 2"),
        (lambda: qparams(MinMaxObserver(axis=0), torch.ones(8, 4), torch.ones(3, 4)), "batch size"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(QatError, match=message):
        make()
