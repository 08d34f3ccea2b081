"""Eval mode on fused kernels and kept weights, against the reference that computes everything in each call."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import qat
from qat.backends import stamps
from qat.errors import ConfigError, QatWarning
from qat.quantizers.memo import LIMIT
from qat.simulation.core import simulation_of
from qat.simulation.deployed import DeployedLayer
from qat.simulation.evaluation import Evaluation
from qat.simulation.fast_evaluation import FastEvaluation
from qat.simulation.injection import executing
from tests.backends.oracle import DEVICE, needs_gpu
from tests.simulation.test_fast_training import CONFIGS, images, prepared

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold a grid", "ignore:The weights have changed")
DEVICES = sorted({"cpu", str(DEVICE)})


def reference(model, *inputs):
    """On a copy, so that it leaves no trace in the model's own memory."""
    simulation = simulation_of(twin := copy.deepcopy(model))
    with executing(simulation, partial(Evaluation, simulation)):
        return twin(*inputs)


@pytest.fixture
def computed(monkeypatch):
    """The weights that have been quantized, by name."""
    names, values = [], DeployedLayer.values
    monkeypatch.setattr(DeployedLayer, "values", lambda *args: names.append(args[0].quantizer.name) or values(*args))
    return names


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_values_are_the_references_and_stored_weights_are_quantized_once(config, device, mode, computed):
    model = prepared(CONFIGS[config](), device).eval()
    with mode():
        for batch in (4, 3, 4):
            x = images(batch, device) * 1.5
            expected = reference(model, x)
            computed.clear()
            assert torch.equal(model(x), expected)
    assert all(name.startswith("mix") for name in computed)  # whose weight is computed in each pass


@needs_gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_the_same_under_autocast_and_without_it_again(config):
    model, x = prepared(CONFIGS[config]()).eval(), images()
    for enabled in (True, True, False, True):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled):
            assert torch.equal(model(x), reference(model, x))


@torch.no_grad()
def test_a_norm_that_takes_no_shortcut_gives_the_rounded_bias_too():
    model, x = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU()), torch.randn(16, 3, 20)
    model(x)
    qat.calibrate(qat.prepare(model.eval(), "a4w4", (x,)), [x])
    assert all(torch.equal(model(x), reference(model, x)) for _ in range(2))


@torch.no_grad()
@pytest.mark.parametrize("precision", ["a8w8", "w4g32", "a8w4g32"])
def test_gpt2s_layers_run_without_the_mode_and_follow_their_tensors(precision, monkeypatch):
    model, x = nn.Sequential(Conv1D(64, 32), nn.GELU(), Conv1D(8, 64)).to(DEVICE), torch.randn(4, 7, 32, device=DEVICE)
    qat.calibrate(qat.prepare(model.eval(), precision, (x,)), [x])
    monkeypatch.setattr(FastEvaluation, "run_site", None)
    for tensor in model.parameters():
        tensor.data.add_(0.01)
        assert all(torch.equal(model(x), reference(model, x)) for _ in range(4))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*runs in float")
def test_a_shortcut_takes_no_site_that_was_planned_for_another_line():
    class Block(nn.Sequential):
        def forward(self, x, both):
            return super().forward(x) if both else self[0](x)

    class Twice(nn.Sequential):
        def forward(self, x):
            x = self[0](x, False)
            return self[0](x.relu(), True)

    model, x = Twice(Block(nn.Linear(8, 8), nn.Linear(8, 8))), torch.randn(4, 8)
    qat.calibrate(qat.prepare(model.eval(), "a8w8", (x,)), [x])
    simulation = simulation_of(twin := copy.deepcopy(model))
    with executing(simulation, partial(Evaluation, simulation)):
        expected = twin[0](x, True)
    assert torch.equal(model[0](x, True), expected)


def through_an_old_alias(model):
    alias = model.head.weight.data[1]
    return lambda: alias.neg_()


def through_numpy(model):
    array = model.cpu().head.weight.detach().numpy()
    return lambda: array.__setitem__(slice(2), array[[1, 0]])


def in_foreign_memory(model):
    array = model.cpu().head.weight.detach().numpy().copy()
    model.head.weight.data = torch.from_numpy(array)
    return lambda: array.__imul__(-1)


def by_an_optimizer(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    return torch.optim.AdamW([model.head.weight], 0.1, fused=True).step


def by_loading(model):
    other = prepared(simulation_of(model).config, model.head.weight.device).state_dict()
    return lambda: model.load_state_dict(other)


CHANGES = {
    "data": lambda model: lambda: model.head.weight.data[0].neg_(),
    "new data": lambda model: lambda: setattr(model.head.weight, "data", -model.head.weight.data),
    "new strides": lambda model: lambda: setattr(model.up.weight, "data", model.up.weight.data.transpose(0, 1)),
    "new parameter": lambda model: lambda: setattr(model.head, "weight", nn.Parameter(-model.head.weight.data)),
    "bias": lambda model: lambda: model.head.bias.data.add_(0.1),
    "folded bias": lambda model: lambda: model.branch[0].bias.data.add_(1),
    "mean": lambda model: lambda: model.stem[1].running_mean.data.add_(0.3),
    "variance": lambda model: lambda: model.branch[1].running_var.data.mul_(0.1),
    "gain": lambda model: lambda: model.stem[1].weight.data.neg_(),
    "eps": lambda model: lambda: setattr(model.stem[1], "eps", 1.0),
    "range": lambda model: lambda: qat.quantizers(model)["head.weight"].set(-0.05, 0.05),
    "calibration": lambda model: lambda: qat.calibrate(model, [images(8, model.head.weight.device) * 5]),
    "foreach": lambda model: lambda: torch._foreach_mul_([model.head.weight.data], -1.0),
    "alias": through_an_old_alias,
    "numpy": through_numpy,
    "foreign": in_foreign_memory,
    "optimizer": by_an_optimizer,
    "loading": by_loading,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("device", DEVICES)
def test_every_change_is_noticed(change, device):
    model = prepared(qat.get_config("a8w8"), device).eval()
    make_change = CHANGES[change](model)
    x = images(16, model.head.weight.device)
    with torch.no_grad():
        before = [model(x) for _ in range(3)][-1]
        make_change()
        after = model(x)
        assert torch.equal(after, reference(model, x)) and not torch.equal(after, before)


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 70_000, -1])
@torch.no_grad()
def test_checksums_notice_a_write_that_leaves_no_mark(place):
    x = torch.randn(4, 300, device=DEVICE)
    model = qat.calibrate(qat.prepare(nn.Sequential(nn.Linear(300, 301)).to(DEVICE), "a16w8", (x,)), [x]).eval()
    weight = model[0].weight
    with qat.set_backend("triton"):
        before = [model(x) for _ in range(2)][-1]
        with stamps.only_reading([weight]):  # as a fused optimizer writes on a GPU
            weight.data.view(-1)[place].neg_()
        after = model(x)
    assert torch.equal(after, reference(model, x)) and not torch.equal(after, before)


def test_gradients_reach_the_weights_after_calls_without_them():
    model, x = prepared(qat.get_config("a8w8"), "cpu").eval(), images(device="cpu")
    twin = copy.deepcopy(model)
    with torch.inference_mode():
        model(x)
    model(x).square().sum().backward()
    with qat.set_backend("torch_builtins"):
        twin(x).square().sum().backward()
    assert model.head.weight.grad.any()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    model.requires_grad_(False)(inputs[0]).sum().backward()
    reference(model, inputs[1]).sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)


class Language(nn.Module):
    """A tied head, a layer that is a function call, and a path that `prepare` does not take."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(16, 64), nn.LayerNorm(64)
        self.block = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64, bias=False))
        self.attention, self.head = nn.MultiheadAttention(64, 2), nn.Linear(64, 16, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, detour=False):
        x = self.block(self.norm(self.embed(tokens)))
        x = x + self.attention(x, x, x)[0]
        return F.linear(x, self.block[0].weight) if detour else self.head(x)


def language(device="cpu", **settings):
    config = qat.get_config({"weight": {"bits": 4, "granularity": "group", "group_size": 32}, **settings})
    tokens = torch.randint(16, (5, 2), device=device)
    return qat.calibrate(qat.prepare(Language().to(device), config, (tokens,)), [tokens]).eval(), tokens


@pytest.mark.parametrize("megabytes", ["inf", "0.02", "0"])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_weights_only_within_any_limit(device, megabytes, monkeypatch, computed):
    monkeypatch.setenv(LIMIT, megabytes)
    model, tokens = language(device)
    expected = reference(model, tokens)
    for _ in range(5):
        computed.clear()
        assert torch.equal(model(tokens), expected)
    kept = [entry.results[0].nbytes for entry in simulation_of(model).quantizers.memo._entries.values()]
    assert sum(kept) <= float(megabytes) * 2**20 and bool(kept) == (megabytes != "0")
    assert not [name for name in computed if not name.startswith("attention")]
    model.embed.weight.data.neg_()
    assert torch.equal(model(tokens), reference(model, tokens))


@torch.no_grad()
def test_a_limit_that_is_no_number_is_named(monkeypatch):
    model, tokens = language()
    monkeypatch.setenv(LIMIT, "1GB")
    with pytest.raises(ConfigError, match=f"{LIMIT} is '1GB'"):
        copy.deepcopy(model)(tokens)


@torch.no_grad()
def test_a_new_path_is_told_of_in_the_end_and_at_once_under_strict():
    (model, tokens), (strict, _) = language(), language(strict=True)
    for _ in range(5):
        model(tokens), strict(tokens)
    with pytest.raises(qat.QatError, match="would run in float"):
        strict(tokens, detour=True)
    with pytest.warns(QatWarning, match="runs in float"):
        for _ in range(64):
            model(tokens, detour=True)


def test_training_frees_what_was_kept_and_no_copy_carries_it():
    model, tokens = language()
    size, memo = len(pickle.dumps(copy.deepcopy(model))), simulation_of(model).quantizers.memo
    with torch.no_grad():
        model(tokens)
    assert memo._entries and len(pickle.dumps(model)) < size + 8000  # the least of its weights takes 16,000
    model.train()(tokens)
    assert not memo._entries


def test_threads_share_a_model():
    model, tokens = language()
    start = threading.Barrier(4)

    @torch.no_grad()
    def serve(_):
        start.wait()
        return [model(tokens) for _ in range(8)]

    with torch.no_grad():
        expected = reference(model, tokens)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for results in pool.map(serve, range(4)) for y in results)


@needs_gpu
def test_graphs_of_the_users_own_never_leave_old_weights():
    model, tokens = language("cuda")
    with torch.no_grad():
        model(tokens)
        with torch.cuda.graph(forward := torch.cuda.CUDAGraph()):
            y = model(tokens)
        qat.step(model)
        with torch.cuda.graph(step := torch.cuda.CUDAGraph()):
            model.block[0].weight.neg_()
            qat.step(model)
        model(tokens)
        step.replay()
        forward.replay()
        assert torch.equal(model(tokens), reference(model, tokens)) and torch.equal(y, model(tokens))
