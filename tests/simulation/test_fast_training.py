"""Training on the fused kernels against training on the reference backend's three functions."""

import copy
import pickle
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import qat
from qat.backends import fused
from qat.backends.triton.launch import Kernel
from qat.simulation.core import simulation_of
from qat.simulation.shortcuts import DirectTraining
from tests.backends.oracle import DEVICE, needs_gpu
from tests.tools import Apply

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold a grid", "ignore:All-NaN slice")
LEARNED = ["activation.learned=true", "weight.learned=true"]


class Net(nn.Module):
    """Folded and plain layers, each fused clip, in-place ops, and weights that no batch takes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU6())
        self.up = nn.ConvTranspose2d(8, 8, 2)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(8, 32))
        self.head = nn.Linear(32, 4)
        self.wrap = lambda function, x: function(x)
        nn.init.normal_(self.stem[1].weight).data[0] = 0

    def residual(self, x):
        y = self.branch(x) * 0.5
        y += x
        return y

    def forward(self, x):
        x = self.wrap(self.residual, self.stem(x))
        return self.head(F.hardtanh(self.mix(self.up(x).mean((2, 3)))))


def images(batch=4, device=DEVICE):
    return torch.randn(batch, 3, 5, 5, device=device).contiguous(memory_format=torch.channels_last)


def prepared(config, device=DEVICE):
    x = images(8, device)
    model = Net().to(device, memory_format=torch.channels_last)
    return qat.calibrate(qat.prepare(model, config, (x,)), [x])


def one_pass(model, x, backend, autocast=False):
    """Everything that a forward and a backward pass leave behind."""
    model.zero_grad()
    with qat.set_backend(backend):
        with torch.autocast(x.device.type, torch.bfloat16) if autocast else nullcontext():
            y = model(x)
        y.float().square().sum().backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return y, grads, {name: buffer.clone() for name, buffer in simulation_of(model).state.named_buffers()}


def assert_same_training(model, backend, device, autocast=False):
    plain = copy.deepcopy(model)
    for batch in (4, 3, 4):  # the first call learns which weights can share a launch
        x = images(batch, device) * 1.5
        (y, *rest), (expected_y, *expected) = (
            one_pass(model, x, backend, autocast),
            one_pass(plain, x, "torch_builtins", autocast),
        )
        assert torch.equal(y, expected_y)
        torch.testing.assert_close(rest, expected, rtol=2e-2 if autocast else 1e-3, atol=1e-2 if autocast else 1e-4)
        for each, name in ((model, backend), (plain, "torch_builtins")):
            with torch.no_grad(), qat.set_backend(name):
                each.head.weight *= 0.9
                qat.step(each)
        state, other = simulation_of(model).state, simulation_of(plain).state
        if not any(table.learner for table in state.tables):  # Adam makes whole steps of a gradient's rounding error
            torch.testing.assert_close(dict(state.named_buffers()), dict(other.named_buffers()), rtol=1e-5, atol=0)
        plain.load_state_dict(model.state_dict())
        for own, theirs in zip(state.buffers(), other.buffers(), strict=True):  # also those that are not stored
            theirs.copy_(own)


CONFIGS = {
    "observed": lambda: qat.get_config("a8w8"),
    "per tensor": lambda: qat.get_config("a8w8", target="xnnpack", per_channel=False),
    "learned": lambda: qat.get_config("a8w8", overrides=LEARNED),
    "histogram": lambda: qat.get_config("a8w8", overrides=["activation.observer=histogram"]),
    "tokens": lambda: qat.get_config(
        "a8w4g32", overrides=["weight.indivisible=channel", "weight.learned=false", "weight.observer=minmax"]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("backend", "device"), [("auto", "cpu"), ("triton", DEVICE)])
def test_values_gradients_and_ranges_equal_the_reference(config, backend, device):
    assert_same_training(prepared(CONFIGS[config](), device), backend, device)


@needs_gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_the_same_under_autocast(config):
    assert_same_training(prepared(CONFIGS[config]()), "auto", DEVICE, autocast=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("config", ["observed", "learned", "histogram"])
def test_the_same_under_checkpointing(config, reentrant):
    model = prepared(CONFIGS[config]())
    model.wrap = lambda function, x: checkpoint(function, x, use_reentrant=reentrant)
    assert_same_training(model, "auto", DEVICE)


def test_a_changed_layout_or_dtype_is_noticed():
    model = prepared("a8w8")
    assert_same_training(model, "auto", DEVICE)
    model.stem[0].weight.data = model.stem[0].weight.data.contiguous()
    model.head.weight = nn.Parameter(model.head.weight.detach().T.contiguous().T)
    assert_same_training(model, "auto", DEVICE)
    x = images().double()
    assert torch.equal(one_pass(model.double(), x, "auto")[0], one_pass(model, x, "torch_builtins")[0])


def mlp(depth):
    model = nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.ReLU())]).to(DEVICE)
    x = torch.randn(4, 8, device=DEVICE)
    config = qat.get_config("a8w8", target="xnnpack", overrides=["placement=every_op"])
    return qat.calibrate(qat.prepare(model, config, (x,)), [x]), x


def test_all_weights_take_one_launch_each_way(monkeypatch):
    model, x = mlp(3)
    launches, launch = Counter(), Kernel.__call__

    def counted(kernel, *args):
        launches[kernel.constants.get("JOB", kernel.function.__name__)] += 1
        launch(kernel, *args)

    monkeypatch.setattr(Kernel, "__call__", counted)
    with qat.set_backend("triton"):
        for _ in range(2):
            launches.clear()
            model(x).sum().backward()
            qat.step(model)
    assert launches == {
        "forward": 1,
        "backward": 1,
        "observe": 1,
        "_biases": 1,
        "_commit": 2,
        "_forward": 4,
        "_masked": 3,
    }


@pytest.mark.parametrize("config", ["observed", "per tensor", "learned"])
def test_stock_modules_give_the_same_without_their_shortcuts(config, monkeypatch):
    def block():
        return nn.Sequential(nn.Linear(5, 5), nn.GELU(), nn.Dropout(), nn.LayerNorm(5), nn.ReLU())

    shared, reflected = block(), nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
    model, x = (
        nn.Sequential(block(), Conv1D(5, 5), shared, shared, reflected, nn.BatchNorm2d(3), Net()).to(DEVICE),
        images(),
    )
    qat.calibrate(qat.prepare(model, CONFIGS[config](), (x,)), [x])
    results = []
    for shortcuts in (DirectTraining.shortcuts, {}):
        monkeypatch.setattr(DirectTraining, "shortcuts", shortcuts)
        torch.manual_seed(0)
        results.append(one_pass(copy.deepcopy(model), x, "auto"))
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_copy_reads_its_own_tensors():
    model, x = mlp(2)
    expected = [model(x) for _ in range(2)][-1]
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for tensor in [*model.parameters(), *simulation_of(model).state.buffers()]:
        tensor.detach().fill_(1)
    assert all(torch.equal(twin(x), expected) for twin in twins for _ in range(2))


class Projections(nn.Module):
    """Three layers read one tensor, which then changes in place before a fourth reads it."""

    def __init__(self, wrap):
        super().__init__()
        self.layers, self.wrap = nn.ModuleList(nn.Linear(32, 32) for _ in range(5)), wrap

    def forward(self, x):
        x = self.layers[0](x).float() * 2
        y = self.layers[1](x) + self.wrap(self.layers[2], x) + self.layers[3](x)
        return y if self.wrap is recomputed else y + self.layers[4](x.add_(1))


def recomputed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=needs_gpu)])
@pytest.mark.parametrize(("wrap", "launches"), [(lambda layer, x: layer(x), 3), (recomputed, 4)])
def test_layers_that_read_one_tensor_share_its_tokens(wrap, launches, autocast, monkeypatch):
    x, calls, dynamic = torch.randn(4, 32, device=DEVICE), [], fused.dynamic
    model = qat.calibrate(qat.prepare(Projections(wrap).to(DEVICE), CONFIGS["tokens"](), (x,)), [x])
    expected = one_pass(copy.deepcopy(model), x, "torch_builtins", autocast)
    monkeypatch.setattr(fused, "dynamic", lambda *args: calls.append(None) or dynamic(*args))
    found = one_pass(model, x, "auto", autocast)
    assert len(calls) == launches
    assert torch.equal(found[0], expected[0])
    for name, grad in expected[1].items():
        assert grad is None or (found[1][name] - grad).norm() <= (1e-2 if autocast else 1e-5) * grad.norm(), name


class Readers(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.first, self.left, self.right, self.how = *(nn.Linear(32, 32) for _ in range(3)), how

    def forward(self, x):
        return self.how(self, self.first(x))


def needing_a_gradient_later(self, x):
    y = self.left(x := x.detach())
    return y + torch.autograd.grad(self.right(x.requires_grad_()).sum(), x, create_graph=True)[0]


def differentiated_in_turn(self, x):
    return x * sum(torch.autograd.grad(y.sum(), x)[0] for y in (self.left(x), self.right(x)))


def offloaded(self, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return checkpoint(lambda a, b: self.left(a) + self.right(b), x, x, use_reentrant=False)


@pytest.mark.parametrize("how", [needing_a_gradient_later, differentiated_in_turn, offloaded])
def test_readers_of_one_tensor_keep_their_own_gradients(how):
    x = torch.randn(4, 32, device=DEVICE)
    model = Readers(lambda self, x: self.left(x) + self.right(x)).to(DEVICE)
    qat.calibrate(qat.prepare(model, CONFIGS["tokens"](), (x,)), [x]).how = how
    torch.testing.assert_close(one_pass(copy.deepcopy(model), x, "auto"), one_pass(model, x, "torch_builtins"))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x, both=True):
        return self.left(x), self.right(x) if both else None


def test_weights_of_one_launch_keep_their_own_backward_passes():
    x = torch.randn(4, 8, device=DEVICE)
    model = qat.calibrate(qat.prepare(TwoHeads().to(DEVICE), "a8w8", (x,)), [x])
    model(x)
    left, right = model(x)
    left.sum().backward()
    assert model.right.weight.grad is None
    right.sum().backward()
    assert model.right.weight.grad.any()

    model(x, both=False)
    reached = []
    model.right.weight.register_hook(reached.append)
    model(x, both=False)[0].sum().backward()
    assert not reached


def test_a_gradient_penalty_equals_the_reference():
    model, x = mlp(2)
    grads = []
    for backend in ("auto", "auto", "torch_builtins"):
        with qat.set_backend(backend):
            (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
            grads.append(torch.autograd.grad(slope.square().sum(), [model[0].weight, model[2].weight]))
    torch.testing.assert_close(grads[1], grads[2])
    assert grads[2][0].any()


@needs_gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_a_step_never_waits_for_the_device(config):
    model, x = prepared(CONFIGS[config]()), images()
    try:
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(3):
            model(x).sum().backward()
            qat.step(model)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.grad.isfinite().all()


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data.tril_()
        return super().forward(x)


def test_a_weight_that_its_layer_masks_through_data_trains_masked():
    model, x = nn.Sequential(Masked(8, 8), Masked(8, 8), Masked(8, 8)).to(DEVICE), torch.randn(16, 8, device=DEVICE)
    qat.calibrate(qat.prepare(model, "a8w8", x), [x])
    for _ in range(3):
        for layer in model:
            layer.weight.data += 0.05
        (slope,) = torch.autograd.grad(model(x.requires_grad_())[:, 3].sum(), x)
        assert slope[:, :4].any() and not slope[:, 4:].any()


def test_an_input_that_is_written_through_data_between_two_layers_is_quantized_again():
    def run(self, x):
        x = x.clone()
        first = self.first(x)
        x.data.neg_()
        return first + self.second(x)

    model, x = Apply(run, first=nn.Linear(32, 8), second=nn.Linear(32, 8)).to(DEVICE), torch.randn(4, 32, device=DEVICE)
    found = qat.calibrate(qat.prepare(model, "a8w4g32", x), [x])(x)
    with qat.set_backend("torch_builtins"):
        assert torch.equal(found, model(x))


@pytest.mark.parametrize("overrides", [[], LEARNED])
def test_batched_gradients_are_those_taken_one_by_one(overrides):
    model, x = prepared(qat.get_config("a8w8", overrides=overrides)), images(2) * 1.5
    jacobian = torch.autograd.functional.jacobian
    with torch.backends.cudnn.flags(enabled=False):  # whose BatchNorm takes no batched gradients in channels-last
        torch.testing.assert_close(jacobian(model, x, vectorize=True), jacobian(model, x))
