import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.methods import gptq
from tests.llm.tiny import build
from tests.methods.nets import Residual, calibrated, images, mlp, scales, train


def config(*overrides, compensate=True):
    weights_only = {"weight": {"bits": 3, "mapping": "symmetric"}, "methods": {"compensate": compensate}}
    return qat.get_config(weights_only, overrides=overrides)


def correlated(*shape, axis=-1, count=4):
    """Batches whose channels are mixtures of two sources, and a little noise."""
    x = torch.randn(count, *shape).movedim(axis if axis < 0 else axis + 1, -1)
    x = x[..., :2] @ torch.randn(2, x.shape[-1]) + 0.1 * x
    return list(x.movedim(-1, axis if axis < 0 else axis + 1))


def one_at_a_time(weight, x, scale):
    """Optimal brain surgeon, in float64: round a column, then solve for the best values of all that are left."""
    weight, gram = weight.double().clone(), x.double().T @ x.double()
    left = gram.diagonal().argsort(descending=True).tolist()
    gram += 0.05 * gram.diagonal().mean() * torch.eye(len(gram))
    while left:
        column = left.pop(0)
        rounded = (weight[:, column] / scale[:, column]).round().clamp(-4, 3) * scale[:, column]
        error, weight[:, column] = weight[:, column] - rounded, rounded
        weight[:, left] += error[:, None] * torch.linalg.solve(gram[left][:, left], gram[left, column])
    return weight.float()


@pytest.mark.parametrize("group", [160, 16])
def test_the_codes_are_those_of_solving_anew_after_each_column(group):
    layer, batches = nn.Linear(160, 3), correlated(64, 160)
    before = layer.weight.detach().clone()
    calibrated(layer, config(f"weight.group_size={group}"), batches)
    scale = scales(layer)["weight"].repeat_interleave(group, 1).double()
    torch.testing.assert_close(layer.weight, one_at_a_time(before, torch.cat(batches), scale))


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


def test_layers_of_one_shape_get_the_codes_that_each_would_get_alone():
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), correlated(64, 16)
    plain, x = copy.deepcopy(model).requires_grad_(False), torch.cat(batches)
    calibrated(model, config(), batches)
    for index, layer in enumerate(plain):
        scale = scales(model)[f"{index}.weight"].expand(16, 16).double()
        torch.testing.assert_close(model[index].weight, one_at_a_time(layer.weight, x, scale))
        x = layer(x)


def test_a_convolution_is_rounded_as_the_linear_layers_of_its_groups():
    layer, batches = nn.Conv2d(4, 6, (3, 2), 2, (1, 0), (1, 2), groups=2), correlated(8, 4, 9, 9, axis=1)
    before = layer.weight.detach().flatten(1).clone()
    calibrated(layer, config(), batches)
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
    torch.testing.assert_close(qat.remove(ours)(x), quantized)  # the weights themselves lie on the grid


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_layer_of_a_language_model_is_taken_also_in_several_passes(kind, monkeypatch, caplog):
    monkeypatch.setattr(gptq, "_GRAM_ELEMENTS", 3000)
    model, batches = build(kind).eval(), list(torch.randint(8, (4, 4, 16)))
    with caplog.at_level("INFO", "qat"):
        nearest, ours = (
            calibrated(copy.deepcopy(model), qat.get_config("w3g32", overrides=f"methods.compensate={on}"), batches)
            for on in (False, True)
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
