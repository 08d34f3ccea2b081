"""Each op of the table, in each of its spellings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.tools import Apply, config, levels, quantize, ranges, sites
from tests.zoo import sqnr


def add_in_place(x, y):
    x = x.clone()
    x += y
    return x


def discarded(method):
    def run(x, y):
        x = x.clone()
        getattr(x, method)(y.abs() + 1)
        return x

    return run


def through_a_view(x, y):
    x = x.clone()
    x.view(-1).add_(y.view(-1))
    return x


def into_out(x, y):
    result = torch.empty_like(x)
    torch.add(x, y, out=result)
    return result


FUNCTIONS = {
    "add": [
        lambda x, y: x + y,
        lambda x, y: 2 + x,
        lambda x, y: torch.add(input=x, other=y, alpha=2),
        add_in_place,
        discarded("add_"),
        through_a_view,
        into_out,
    ],
    "sub": [lambda x, y: x - y, lambda x, y: 1 - x, lambda x, y: x.sub(y), discarded("sub_")],
    "mul": [lambda x, y: x * y, torch.mul, lambda x, y: torch.addcmul(x, x, y), discarded("mul_")],
    "div": [lambda x, y: x / (y.abs() + 1), lambda x, y: 1 / (y.abs() + 1), discarded("div_")],
    "matmul": [
        lambda x, y: x @ y,
        lambda x, y: x.flatten(0, 1).bmm(y.flatten(0, 1)),
        lambda x, y: torch.einsum("bcij,bcjk->bcik", x, y),
        lambda x, y: torch.einsum("bcij,bcjk->bcik", [x, y]),
    ],
    "cat": [lambda x, y: torch.cat([x, y * 3], 1), lambda x, y: torch.stack(tensors=(x, y * 3))],
    "avg_pool": [lambda x, y: F.avg_pool2d(x, 2), lambda x, y: F.adaptive_avg_pool2d(x, 3)],
    "max_pool": [lambda x, y: F.max_pool2d(x, 2), lambda x, y: F.max_pool2d(x, 2, return_indices=True)[0]],
    "mean": [lambda x, y: x.mean(-1)],
    "interpolate": [lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear")],
    "relu": [lambda x, y: x.relu(), lambda x, y: F.relu(x.clone(), True), lambda x, y: torch.relu_(x.clone())],
    "relu6": [lambda x, y: F.relu6(x), lambda x, y: F.hardtanh(x, 0.0, 6.0)],
    "gelu": [
        lambda x, y: F.gelu(x),
        lambda x, y: 0.5 * x * (1.0 + torch.tanh(0.79788 * (x + 0.044715 * torch.pow(x, 3.0)))),
        lambda x, y: x * (0.5 * (1.0 + torch.erf(x / 2**0.5))),
    ],
    "silu": [lambda x, y: F.silu(x.clone(), inplace=True)],
    "hardswish": [lambda x, y: F.hardswish(x)],
    "hardsigmoid": [lambda x, y: F.hardsigmoid(x)],
    "sigmoid": [lambda x, y: F.sigmoid(x), lambda x, y: x.clone().sigmoid_()],
    "tanh": [lambda x, y: torch.tanh(x)],
    "prelu": [lambda x, y: F.prelu(x, torch.tensor([0.3]))],
    "softmax": [lambda x, y: F.softmax(x, -1), lambda x, y: x.softmax(dim=-1)],
    "group_norm": [lambda x, y: F.group_norm(x, 2)],
    "layer_norm": [
        lambda x, y: F.layer_norm(x, (8,)),
        lambda x, y: (x - x.mean(-1, True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5),
    ],
    "rms_norm": [
        lambda x, y: F.rms_norm(x, (8,)),
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6),
        lambda x, y: x / ((x * x).mean(-1, True) + 1e-6).sqrt(),
    ],
    "attention": [lambda x, y: F.scaled_dot_product_attention(x, y, value=y, is_causal=True)],
}


@pytest.mark.parametrize(("kind", "index"), [(kind, i) for kind, forms in FUNCTIONS.items() for i in range(len(forms))])
def test_an_op_puts_its_result_on_the_grid(kind, index):
    function = FUNCTIONS[kind][index]
    inputs = torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8)
    copies = copy.deepcopy(inputs)
    expected = function(*inputs)

    coarse = quantize(Apply(lambda _, x, y: function(x, y)), inputs, "a4w4", "strict=true")
    assert list(sites(coarse).values())[-1].kind == kind
    assert 2 < levels(coarse(*inputs)) <= 16 < levels(expected)
    fine = quantize(Apply(lambda _, x, y: function(x, y)), inputs, "a16w16")
    assert sqnr(expected, fine(*inputs)) > 60
    torch.testing.assert_close(inputs, copies, rtol=0, atol=0)


def on_weight(function, *shape):
    return lambda: Apply(lambda self, x: function(x, self.weight), weight=torch.randn(*shape))


LAYERS = {  # a layer with 6 output channels, its input, and the axis of the channels in its output
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, bias=False), (2, 4, 9), 1),
    "grouped conv2d": (lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), (2, 4, 9, 9), 1),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, bias=False), (2, 4, 4, 4, 4), 1),
    "transposed conv1d": (lambda: nn.ConvTranspose1d(4, 6, 3, bias=False), (2, 4, 9), 1),
    "grouped transposed conv2d": (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2, bias=False), (2, 4, 5, 5), 1),
    "linear": (lambda: nn.Linear(4, 6, bias=False), (9, 4), 1),
    "addmm": (on_weight(lambda x, w: torch.addmm(torch.zeros(6), x, w), 4, 6), (9, 4), 1),
    "matmul": (on_weight(lambda x, w: x @ w, 4, 6), (9, 4), 1),
    "matmul, transposed": (on_weight(lambda x, w: x @ w.T, 6, 4), (9, 4), 1),
    "matmul, from the left": (on_weight(lambda x, w: w @ x, 6, 4), (4, 9), 0),
    "einsum": (on_weight(lambda x, w: torch.einsum("...i,io->...o", x, w), 4, 6), (9, 4), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_weights_have_a_range_per_true_output_channel(name):
    make, shape, axis = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    # The gradient of one output channel shows which weights are its own. Make each channel 5 times the last.
    with torch.enable_grad():
        owned = [torch.autograd.grad(layer(x).select(axis, c).sum(), layer.weight)[0] != 0 for c in range(6)]
    with torch.no_grad():
        for channel, mask in enumerate(owned):
            layer.weight[mask] *= 5.0**channel
    expected = layer(x)
    quantize(layer, x, "a16w8", "output_activation=null")
    for channel in range(6):
        assert 30 < sqnr(expected.select(axis, channel), layer(x).select(axis, channel)) < 75


def test_embedding_rows_have_their_own_ranges():
    table = nn.Embedding(6, 64)
    table.weight.data *= 5.0 ** torch.arange(6)[:, None]
    expected = table(torch.arange(6))
    rows = quantize(table, torch.arange(6), "a16w4", "output_activation=null")(torch.arange(6))
    assert all(8 < levels(row) <= 16 and sqnr(exact, row) > 15 for exact, row in zip(expected, rows, strict=True))


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.RNN, nn.GRUCell, nn.LSTMCell])
def test_recurrent_layers(make):
    layer, x = make(4, 16), torch.randn(12, 4)
    expected = layer(x)
    coarse = quantize(copy.deepcopy(layer), x, "a4w4")
    assert sum(name.startswith("weight") for name in ranges(coarse)) == 2
    assert ":rnn.input" in ranges(coarse)
    assert levels(coarse(x)[0]) <= 16
    torch.testing.assert_close(quantize(layer, x, "a16w16")(x), expected, atol=1e-3, rtol=0)


def test_an_unknown_op_is_listed_and_strict_refuses_it():
    def make():
        return Apply(lambda self, x: self.last(torch.cumsum(x, 1)), last=nn.Linear(4, 4))

    x = torch.randn(3, 4)
    with pytest.warns(qat.QatWarning, match="cumsum: not in the op table"):
        assert ":cumsum" in sites(quantize(make(), x))
    model = make()
    with pytest.raises(qat.QatError, match="cumsum"):
        quantize(model, x, "a8w8", "strict=true")
    assert "forward" not in vars(model)
    assert model.state_dict().keys() == make().state_dict().keys()


def test_a_user_adds_ops():
    qat.register_op(torch.asinh)

    @qat.register_op
    def gated(x, gate):
        return torch.cumsum(x, 1) * gate.sigmoid()

    @torch.library.custom_op("qat_tests::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight.T

    qat.register_op(project, weight=1)
    model = Apply(lambda self, x: project(gated(torch.asinh(x), gate=x), self.weight), weight=torch.randn(30, 4))
    x = torch.randn(30, 4)
    assert list(sites(quantize(model, x, "a4w4", "strict=true"))) == [":asinh", ":gated", ":project"]
    assert ranges(model)["weight"].scale.shape == (30, 1)
    assert levels(model(x)) <= 16
    with pytest.raises(qat.QatError, match="already"):
        qat.register_op(torch.add)


def test_only_a_function_of_one_tensor_is_taken_for_gelu():
    inputs = torch.randn(8, 8), torch.randn(8, 8)
    gate = quantize(Apply(lambda _, x, y: y * (1 + torch.tanh(x * 2))), inputs)
    assert [site.float_reason for site in sites(gate).values()] == [None] * 4


def test_each_expert_of_a_mixture_has_its_own_ranges():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes))
    found = ranges(quantize(model, torch.randint(50, (2, 16)), "a16w8", "strict=true"))
    assert [grid.scale.shape for name, grid in found.items() if "experts" in name and "weight" in name] == [
        (4, 1, 32)
    ] * 2


def test_sparse_embeddings_are_refused_by_name():
    with pytest.raises(qat.QatError, match="sparse=False"):
        qat.prepare(nn.Embedding(5, 4, sparse=True), config("a8w8", "strict=true"), torch.arange(3))
