import copy
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.methods import compensation, streams
from qat.methods.rounding import has_rounded
from qat.simulation.core import simulation_of
from qat.training import operations
from tests.llm.tiny import build
from tests.methods.nets import Residual, calibrated, images, mlp, scales, train
from tests.methods.test_gptq import one_at_a_time as surgeon

ALONE = "methods.rounding=nearest"  # with methods.compensate, that is GPTQ alone


def config(*overrides, compensate=True):
    methods = {"compensate": compensate, "rounding": "compensated" if compensate else "nearest"}
    weights_only = {"weight": {"bits": 3, "mapping": "symmetric"}, "methods": methods}
    return qat.get_config(weights_only, overrides=overrides)


def one_at_a_time(weight, x, scale):
    return surgeon(weight, x, scale, damping=0.05)


def correlated(*shape, axis=-1, count=4):
    """Batches whose channels are mixtures of two sources, and a little noise."""
    x = torch.randn(count, *shape).movedim(axis if axis < 0 else axis + 1, -1)
    x = x[..., :2] @ torch.randn(2, x.shape[-1]) + 0.1 * x
    return list(x.movedim(-1, axis if axis < 0 else axis + 1))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_searched_range_spares_the_weights_that_meet_a_huge_input(transposed):
    layer = Product(lambda self, x: x @ self.weight if transposed else F.linear(x, self.weight))
    layer.weight.data.uniform_(-1, 1).select(0 if transposed else 1, 3).uniform_(1, 2)  # the largest of their groups
    *batches, x = torch.randn(5, 64, 16) * torch.where(torch.arange(16) == 3, 100, 1)
    errors = []
    for search in (False, True):
        overrides = "weight.observer=mse", "weight.group_size=8", f"methods.compensate_ranges={search}"
        model = calibrated(copy.deepcopy(layer), config(*overrides), batches)
        errors.append(F.mse_loss(quantized := model(x), layer(x)))
        torch.testing.assert_close(qat.remove(model)(x), quantized)
    assert errors[1] < 0.1 * errors[0]


@pytest.mark.parametrize("padding", [0, 192])
def test_a_few_massive_tokens_do_not_spoil_the_rounding_for_the_others(padding):
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.LayerNorm(32))
    *batches, x = correlated(64, 64, count=9)
    errors, sink = [], 1000 * torch.randn(1, 64)
    for first in (x[:0], sink):
        padded = [F.pad(torch.cat([first, batch]), (0, 0, 0, padding)) for batch in batches]
        errors.append(F.mse_loss(calibrated(copy.deepcopy(model), config(), padded)(x), model(x)))
    nearest = F.mse_loss(calibrated(copy.deepcopy(model), config(compensate=False), batches)(x), model(x))
    assert errors[1] < 1.5 * errors[0] < 0.2 * nearest


@pytest.mark.parametrize("group", [160, 16])
def test_the_codes_are_those_of_solving_anew_after_each_column(group):
    layer, batches = nn.Linear(160, 3), correlated(64, 160)
    before = layer.weight.detach().clone()
    calibrated(layer, config(ALONE, f"weight.group_size={group}"), batches)
    scale = scales(layer)["weight"].repeat_interleave(group, 1).double()
    torch.testing.assert_close(layer.weight, one_at_a_time(before, torch.cat(batches), scale))


def test_layers_of_one_shape_get_the_codes_that_each_would_get_alone():
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), correlated(64, 16)
    plain, x = copy.deepcopy(model).requires_grad_(False), torch.cat(batches)
    calibrated(model, config(ALONE), batches)
    for index, layer in enumerate(plain):
        scale = scales(model)[f"{index}.weight"].expand(16, 16).double()
        torch.testing.assert_close(model[index].weight, one_at_a_time(layer.weight, x, scale))
        x = layer(x)


def test_a_convolution_is_rounded_as_the_linear_layers_of_its_groups():
    layer, batches = nn.Conv2d(4, 6, (3, 2), 2, (1, 0), (1, 2), groups=2), correlated(8, 4, 9, 9, axis=1)
    before = layer.weight.detach().flatten(1).clone()
    calibrated(layer, config(ALONE), batches)
    patches = F.unfold(torch.cat(batches), (3, 2), (1, 2), (1, 0), 2).mT.flatten(0, 1)
    scale = scales(layer)["weight"].view(6, 1).expand(6, 12).double()
    expected = list(map(one_at_a_time, before.chunk(2), patches.chunk(2, 1), scale.chunk(2)))
    torch.testing.assert_close(layer.weight.flatten(1), torch.cat(expected))


class Product(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.bias = (
            function,
            nn.Parameter(torch.randn(16, 16)),
            nn.Parameter(torch.ones(16)),
        )

    def forward(self, x):
        return self.function(self, x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def with_norm():
    model = nn.Sequential(nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8))
    model[1].weight.data = torch.tensor([0.0, -1, 1, 0.5, -0.7, 1, 1, 1])
    return model


LAYERS = {
    "addmm": (lambda: Product(lambda self, x: torch.addmm(self.bias, x, self.weight)), (32, 16), -1),
    "transposed view": (lambda: Product(lambda self, x: x @ self.weight.T), (4, 8, 16), -1),
    "attention": (lambda: SelfAttention(16, 2), (8, 4, 16), -1),
    "unbatched conv1d": (lambda: nn.Conv1d(16, 8, 3, padding="same"), (16, 64), 0),
    "conv3d": (lambda: nn.Conv3d(8, 8, 2), (4, 8, 4, 4, 4), 1),
    "channels last": (lambda: nn.Conv2d(8, 8, 2).to(memory_format=torch.channels_last), (4, 8, 6, 6), 1),
    "folded": (with_norm, (4, 16, 4, 4), 1),
}
GRIDS = [(), ("per_channel=false", "weight.mapping=affine"), ("weight.group_size=8", "weight.zero_point_shift=0.5")]


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", LAYERS)
def test_the_error_on_unseen_inputs_falls(name, grid):
    make, shape, axis = LAYERS[name]
    model, (*batches, x) = make().eval(), correlated(*shape, axis=axis, count=5)
    nearest, ours = (calibrated(copy.deepcopy(model), config(*grid, compensate=on), batches) for on in (False, True))
    assert F.mse_loss(ours(x), model(x)) < 0.5 * F.mse_loss(nearest(x), model(x))
    quantized = ours(x)
    with pytest.warns(qat.QatWarning, match="rounded this model's weights in place"):
        qat.remove(ours)
    torch.testing.assert_close(ours(x), quantized)  # the weights themselves lie on the grid


@pytest.mark.parametrize(
    "precision", ["w4g32", "w4g32 weight.mapping=affine", "w2g32", "nvfp4 activation=null methods.rounding=compensated"]
)
def test_small_steps_of_noise_change_no_code(precision):
    name, *overrides = precision.split()
    model, (*batches, x) = nn.Sequential(nn.Linear(64, 16)).eval(), correlated(64, 64, axis=-1, count=5)
    model[0].weight.data += 0.05  # for zero points off the middle
    before = calibrated(model, qat.get_config(name, overrides=overrides), batches)(x)
    step = qat.quantizers(model)["0.weight"].scale.abs().min()
    model[0].weight.data += 0.2 * step * torch.randn(16, 64).sign()
    assert torch.equal(model(x), before)


def test_the_noise_of_activations_does_not_shrink_the_weights():
    """Least squares would weigh a noisy input down, and so lose its signal for good."""
    plain, batches = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), correlated(256, 32)
    weak = torch.randn(4, 256, 32) * 0.3
    settings = [qat.get_config("a4w4", overrides=f"activation.bits={bits}") for bits in (2, 8)]
    coarse, fine = (calibrated(copy.deepcopy(plain), each, list(torch.stack(batches) + weak)) for each in settings)
    assert torch.equal(coarse[2].weight, fine[2].weight)
    assert (coarse[2].weight * plain[2].weight).sum() > 0.9 * plain[2].weight.square().sum()


def test_a_head_keeps_the_large_weights_that_give_its_largest_logits(monkeypatch):
    """Each class has one feature of its own, which is large only in its own inputs."""
    plain, classes = nn.Sequential(nn.Linear(512, 64)), torch.arange(64)
    plain[0].weight.data.normal_()[classes, classes] = 6
    *batches, x = torch.randn(9, 64, 512) * 0.3
    x[classes, classes] = 5
    errors = []
    for surcharge in (compensation._FOR_SIZE, 0):
        monkeypatch.setattr(compensation, "_FOR_SIZE", surcharge)
        ours = calibrated(copy.deepcopy(plain), qat.get_config("a8w4", overrides="activation=null"), batches)
        errors.append(F.mse_loss(ours(x).diagonal(), plain(x).diagonal()))
    assert errors[0] < 0.5 * errors[1]


def test_an_input_far_from_zero_is_rounded_for_as_well_as_one_about_zero():
    model, (*batches, x) = nn.Sequential(nn.Linear(64, 16)).eval(), correlated(256, 64, count=5)
    errors = []
    for mean in (0, 10):
        ours = calibrated(copy.deepcopy(model), config(), [batch + mean for batch in batches])
        errors.append(F.mse_loss(ours(x + mean), model(x + mean)))
    assert errors[1] < 1.5 * errors[0]


def test_a_rounding_that_ends_worse_than_the_nearest_codes_is_undone():
    class Difference(nn.Module):
        """The errors of its layers' nearest codes cancel, which those of another rounding do not."""

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 16), nn.Linear(64, 16)
            self.second.load_state_dict(self.first.state_dict())

        def forward(self, x):
            return self.first(x) - self.second(x + x.flip(0)) + self.second(x.flip(0)) + 0.01 * x[:, :16]

    model, batches = Difference().eval(), list(torch.randn(2, 32, 64))
    with pytest.warns(qat.QatWarning, match="only their nearest codes.*more noise"):
        ours = calibrated(copy.deepcopy(model), qat.get_config("w4g32"), batches)
    nearest = calibrated(copy.deepcopy(model), qat.get_config("w4g32", overrides=[ALONE]), batches)
    assert torch.equal(ours.first.weight, model.first.weight)
    assert torch.equal(ours(batches[0]), nearest(batches[0]))


def test_the_scales_of_rounded_weights_follow_their_size_and_no_gradient():
    model, batches = nn.Sequential(nn.Linear(64, 16)), correlated(256, 64)
    start = scales(calibrated(model, qat.get_config("a8w4", overrides=["activation=null"]), batches))["0.weight"]
    for batch in batches:
        model(batch).sum().backward()
        model[0].weight.data *= 0.5
        qat.step(model)
    torch.testing.assert_close(scales(model)["0.weight"], start / 16)


@pytest.mark.parametrize("reloaded", [False, True])
def test_only_the_scales_of_weights_that_were_not_rounded_learn_whichever_are_frozen_later(reloaded):
    model, batches = nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 16)), correlated(256, 64)
    plain = copy.deepcopy(model)
    model[1].requires_grad_(False)
    start = scales(calibrated(model, qat.get_config("a8w4", overrides=["activation=null"]), batches))
    model = qat.load(plain, model.state_dict()) if reloaded else model
    model[0].requires_grad_(False), model[1].requires_grad_(True)
    for batch in batches:
        model.train()(batch).square().sum().backward()
        qat.step(model)
    moved = [name for name, scale in scales(model).items() if not torch.allclose(scale, start[name], 1e-5, 0)]
    assert moved == ["1.weight"]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_layer_of_a_language_model_is_taken(kind, caplog):
    model, batches = build(kind).eval(), list(torch.randint(8, (4, 4, 16)))
    with caplog.at_level("INFO", "qat"):
        nearest, ours = (
            calibrated(copy.deepcopy(model), qat.get_config("w3g32", overrides=f"methods.rounding={how}"), batches)
            for how in ("nearest", "compensated")
        )
    assert f"rounded {len(scales(ours))} of {len(scales(ours))} weights" in caplog.text
    errors = [F.mse_loss(twin(batches[0]).logits, model(batches[0]).logits) for twin in (ours, nearest)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("learned", [False, True])
def test_the_weights_grids_stay_through_training_loading_and_another_calibration(learned):
    batches = images(6)
    model = calibrated(Residual(), config("activation.bits=8", f"weight.learned={learned}"), batches)
    first, weight = scales(model), model.head.weight.detach().clone()
    assert torch.equal(qat.calibrate(model, batches[:1]).head.weight, weight)
    for twin in (qat.load(Residual(), model.state_dict()), copy.deepcopy(model), model):
        moved = {name for name, scale in scales(train(twin, batches)).items() if not torch.equal(scale, first[name])}
        assert moved and not any(name.endswith("weight") for name in moved)
        assert not torch.equal(twin.head.weight, weight)


def test_without_calibration_it_warns_and_the_ranges_still_move():
    batches = images()
    with pytest.warns(qat.QatWarning, match="has rounded no weight"):
        model = train(qat.prepare(Residual(), config(), batches[0]), batches[:1])
    first = scales(model)["head.weight"]
    assert not torch.equal(scales(train(model, batches))["head.weight"], first)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 16), nn.Linear(16, 16)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(x + self.table(x.argmax(-1)))


LEFT_OUT = {
    "tied to an embedding": Tied,
    "also transposed": lambda: Product(lambda self, x: (x @ self.weight).relu() @ self.weight.T),
    "copied": lambda: Product(lambda self, x: x @ self.weight.clone()),
    "on the left": lambda: Product(lambda self, x: self.weight @ x.T),
    "einsum": lambda: Product(lambda self, x: torch.einsum("ib,io->bo", x.T, self.weight)),
    "computed": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
    "recurrent": lambda: nn.GRU(16, 4),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_cannot_be_rewritten_is_named_and_left_alone(name):
    model = LEFT_OUT[name]()
    before = copy.deepcopy(list(model.parameters()))
    with pytest.warns(qat.QatWarning, match="methods.compensate leaves out"):
        calibrated(model, config(), correlated(32, 16))
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.parametrize("fill", [0.0, float("nan"), 1e30])
def test_inputs_that_say_nothing_give_the_nearest_codes(fill):
    model, x = nn.Linear(16, 4).eval(), torch.randn(8, 16)
    batches = [torch.full((8, 16), fill), torch.empty(0, 16)]
    nearest, ours = (calibrated(copy.deepcopy(model), config(compensate=on), batches) for on in (False, True))
    torch.testing.assert_close(ours(x), nearest(x))


def test_autocast_and_a_generator_of_batches_change_nothing():
    model, batches = mlp(16, 8), correlated(32, 16)
    twin = qat.prepare(copy.deepcopy(model), config(), batches[0])
    with torch.autocast("cpu", torch.bfloat16):
        qat.calibrate(twin, iter(batches))
    assert torch.equal(twin[0].weight, calibrated(model, config(), batches)[0].weight)


CONVOLUTIONS = [
    {"kernel_size": (3, 2), "stride": 2, "padding": (1, 0), "dilation": (1, 2), "groups": 2},
    {"kernel_size": (4, 3), "padding": "same", "dilation": (1, 2)},
    {"kernel_size": 3, "padding": "valid", "groups": 4},
]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("geometry", CONVOLUTIONS)
def test_the_vectors_of_a_convolution_times_its_weight_are_its_outputs(geometry):
    layer, x = nn.Conv2d(4, 8, bias=False, **geometry), torch.randn(2, 4, 9, 9)
    rows = compensation._patches(layer.weight.shape, (layer.stride, layer.padding, layer.dilation), {}, x)
    outputs = (rows @ layer.weight.view(layer.groups, 8 // layer.groups, -1).mT).mT.flatten(0, 1)
    torch.testing.assert_close(outputs, layer(x).transpose(0, 1).flatten(1))


def error_of(model, plain, x):
    return F.mse_loss(model.eval()(x), plain.eval()(x)).item()


def test_a_later_layer_takes_up_the_error_of_an_earlier_one():
    """The second layer has more inputs than the first has, and so can undo any linear error."""
    plain, (*batches, x) = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4)), torch.randn(5, 256, 8)
    both = config("rules=[{match: '1', weight: {bits: 8}}]")
    first_alone = config("rules=[{match: '1', skip: true}]")
    errors = [error_of(calibrated(copy.deepcopy(plain), each, batches), plain, x) for each in (both, first_alone)]
    assert errors[0] < 0.05 * errors[1]


@pytest.mark.parametrize("has_norm", [False, True])
def test_the_bias_takes_the_mean_error(has_norm):
    plain = nn.Sequential(nn.Conv1d(3, 4, 1, bias=not has_norm), *[nn.BatchNorm1d(4)] * has_norm).eval()
    x = torch.randn(64, 3, 8) + 5
    model = calibrated(copy.deepcopy(plain), config(), [x])
    torch.testing.assert_close(model(x).mean((0, 2)), plain(x).mean((0, 2)), atol=1e-4, rtol=0)


class Stack(nn.Module):
    """Its blocks write to their input, add to a list that all share, and read a side input."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        self.blocks, self.between, self.runs = nn.ModuleList(Block() for _ in range(3)), between, 0

    def forward(self, x):
        self.runs += 1
        side, seen, x = x.flip(-1), [], x.clone()
        for block in self.blocks:
            x = self.between(block(x, side, seen=seen))
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(8, 16, 8)

    def forward(self, x, side, seen):
        assert self not in seen
        seen.append(self)
        return self.inner(x.mul_(2) + side) + x


def test_handing_inputs_on_gives_the_codes_of_running_the_model_again():
    chained, batches = Stack(), correlated(64, 8, count=6)
    run_again = copy.deepcopy(chained)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_is_same", lambda *_: False)
        calibrated(run_again, config(), batches)
    calibrated(chained, config(), batches)
    assert all(map(torch.equal, chained.parameters(), run_again.parameters()))
    assert chained.runs == run_again.runs - 2 * 2 * len(batches)  # two streams, for two blocks


def test_ops_between_blocks_are_part_of_their_inputs():
    plain, (*batches, x) = Stack(lambda x: x.roll(1, -1) * 0.5), correlated(64, 8, count=5)
    nearest, ours = (calibrated(copy.deepcopy(plain), config(compensate=on), batches) for on in (False, True))
    assert error_of(ours, plain, x) < 0.2 * error_of(nearest, plain, x)


def test_batches_beyond_the_bound_on_memory_are_left_out(monkeypatch):
    model, batches = mlp(16, 4), correlated(32, 16)
    first_two = calibrated(copy.deepcopy(model), config(), batches[:2])
    monkeypatch.setattr(streams, "_BYTES", 2 * batches[0].nbytes)
    assert torch.equal(calibrated(model, config(), batches)[0].weight, first_two[0].weight)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = mlp(16, 16, 16)

    def forward(self, x):
        return torch.cat([self.head(x[:, :16]), self.head(x[:, 16:])], 1)


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_a_block_that_is_called_twice_is_rounded_for_both_inputs():
    plain, settings = Shared(), [config("activation.bits=8", compensate=on) for on in (False, True)]
    *batches, x = map(torch.cat, zip(correlated(64, 16, count=5), correlated(64, 16, count=5), strict=True), [1] * 5)
    nearest, ours = (calibrated(copy.deepcopy(plain), each, batches)(x) - plain(x) for each in settings)
    assert (ours.square().view(-1, 2, 16).mean((0, 2)) < 0.5 * nearest.square().view(-1, 2, 16).mean((0, 2))).all()


def test_a_failure_leaves_the_weights_and_their_ranges_as_they_were(monkeypatch):
    plain, batches = Stack(), correlated(64, 8)
    nearest = calibrated(copy.deepcopy(plain), qat.get_config("a8w4", overrides="methods.rounding=nearest"), batches)
    model, move_to = qat.prepare(copy.deepcopy(plain), "a8w4", batches[0]), streams.Streams.move_to

    def interrupted(self, path, is_repeated):
        if path == "blocks.2":
            raise KeyboardInterrupt
        move_to(self, path, is_repeated)

    monkeypatch.setattr(streams.Streams, "move_to", interrupted)
    with pytest.raises(KeyboardInterrupt, match="as they were"):
        qat.calibrate(model, batches)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    torch.testing.assert_close(scales(model), scales(nearest), rtol=0, atol=0)


def test_by_default_a_block_that_cannot_run_again_costs_a_warning_and_nothing_else():
    class Locking(Stack):
        def forward(self, x):
            return self.blocks[0](x.clone(), x, [threading.Lock()])

    plain, batches = Locking(), correlated(64, 8)
    with pytest.warns(qat.QatWarning, match="only their nearest codes.*lock"):
        model = calibrated(copy.deepcopy(plain), "a8w4", batches)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert error_of(model, plain, batches[0]) < 0.01 * plain(batches[0]).square().mean()


def test_a_whole_data_set_is_not_kept_in_memory(monkeypatch):
    alive, most = weakref.WeakSet(), []

    def batches():
        for _ in range(40):
            alive.add(x := torch.randn(8, 16))
            most.append(len(alive))
            yield x

    monkeypatch.setattr(operations, "_FOR_ROUNDING", (512, 6 * 8 * 16 * 4))
    qat.calibrate(qat.prepare(mlp(16, 4), "a8w4", torch.randn(8, 16)), batches())
    assert max(most) <= 6 + 16 + 2  # calibration itself keeps the last 16


def is_rounded(model):
    return has_rounded(simulation_of(model))


@pytest.mark.parametrize("precision", ["a8w4", "a4w4", "a16w4", "w4g32", "w2g32"])
def test_few_bits_are_rounded_well_by_default(precision):
    plain, (*batches, x) = mlp(32, 32, 8), correlated(128, 32, count=5)
    settings = [qat.get_config(precision, overrides=changes) for changes in (["methods.rounding=nearest"], [])]
    nearest, ours = (calibrated(copy.deepcopy(plain), each, batches) for each in settings)
    assert error_of(ours, plain, x) < 0.8 * error_of(nearest, plain, x)
    assert is_rounded(qat.load(mlp(32, 32, 8), ours.state_dict()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_weight_lies_on_its_grid(dtype):
    model = calibrated(mlp(32, 8).to(dtype), "w4g32", [x.to(dtype) for x in correlated(64, 32)])
    codes = model[0].weight / scales(model)["0.weight"]
    torch.testing.assert_close(codes, codes.round().clamp(-8, 7), atol=0.04, rtol=0)


def test_eight_bits_a_frozen_layer_and_a_trained_model_keep_their_weights():
    batches = images()
    wide, frozen, trained = Residual(), Residual(), train(qat.prepare(Residual(), "a8w4", batches[0]), batches)
    frozen.head.requires_grad_(False)
    qat.prepare(wide, qat.get_config("a8w4", overrides="weight.bits=8"), batches[0])
    qat.prepare(frozen, "a8w4", batches[0])
    for model in (wide, frozen, trained, qat.load(Residual(), trained.state_dict())):
        before = model.head.weight.clone()
        assert torch.equal(qat.calibrate(model, batches).head.weight, before)
    assert is_rounded(frozen)


def test_a_second_calibration_changes_no_code_and_training_frees_the_ranges():
    batches = images(6)
    model = calibrated(Residual().eval(), "a8w4", batches)
    weight, first = model.head.weight.clone(), scales(model)["head.weight"]
    assert torch.equal(qat.calibrate(model, batches).head.weight, weight)
    assert torch.equal(scales(model)["head.weight"], first)
    assert not torch.equal(scales(train(model, batches))["head.weight"], first)


def test_a_run_that_rounds_late_starts_from_the_float_weights():
    plain, batches = mlp(32, 8), correlated(32, 32)
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), "w4g32", batches[0], total_steps=20), batches)
    assert torch.equal(model[0].weight, plain[0].weight)


@pytest.mark.slow
def test_learned_rounding_improves_on_compensation_and_leaves_no_gradient():
    plain, (*batches, x) = Stack(), correlated(256, 8, count=17)
    ways = [[], ["methods.rounding=learned", "methods.rounding_steps=150"]]
    models = [calibrated(copy.deepcopy(plain), qat.get_config("a4w4", overrides=way), batches) for way in ways]
    assert error_of(models[1], plain, x) < 0.97 * error_of(models[0], plain, x)
    assert all(parameter.grad is None for parameter in models[1].parameters())
