"""Ways of writing a model that are easily taken for something else: a constant, a mask, a weight or a loss."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.simulation.core import simulation_of
from tests.tools import Apply, config, levels, quantize, ranges, sites
from tests.zoo import sqnr

STRICT = "strict=true"


def layers(function, **members):
    return Apply(function, first=nn.Linear(8, 8), second=nn.Linear(8, 8), **members)


def in_float(model):
    return {name: site.float_reason for name, site in sites(model).items() if site.float_reason}


def test_attention_after_a_complex_rotation_is_quantized():
    def run(self, x):
        turn = torch.polar(torch.ones(4), torch.arange(4.0))
        query = torch.view_as_real(torch.view_as_complex(self.first(x).view(-1, 4, 2)) * turn).flatten(1)
        return (query @ query.T).softmax(-1)

    x = torch.randn(32, 8)
    model = quantize(layers(run), x, "a4w4", STRICT)
    assert levels(model(x)) <= 16
    assert in_float(model)[":mul"] == "complex numbers have no integer grid"


def test_a_layer_with_complex_weights_is_not_in_float_on_purpose():
    weight = torch.randn(5, 5, dtype=torch.cfloat)
    model = layers(lambda self, x: (torch.fft.rfft(self.first(x)) @ self.weight).abs(), weight=weight)
    with pytest.raises(qat.QatError, match="matmul: a layer on complex numbers"):
        qat.prepare(model, config("a8w8", STRICT), torch.randn(4, 8))


def test_a_residual_stream_that_reaches_a_softmax_is_no_mask():
    def run(self, x):
        x = x + self.first(x)
        x = x + self.second(x)
        return x * x.softmax(-1)

    x = torch.randn(32, 8)
    model = quantize(layers(run), x, "a4w4")
    assert in_float(model) == {}
    assert levels(model(x)) <= 16


@pytest.mark.parametrize("pool", [lambda x: x.max(1).values, lambda x: x.amax(1)])
def test_a_maximum_ends_a_mask(pool):
    def run(self, x, padding):
        return pool(self.first(x).masked_fill(padding, -1e9)) * torch.linspace(1, 2, 8)

    inputs = torch.randn(32, 5, 8), torch.arange(5)[:, None] > 2
    assert levels(quantize(layers(run), inputs, "a4w4")(*inputs)) <= 16


def test_a_mild_mask_leaves_the_scores_their_resolution():
    x = torch.randn(32, 8)
    model = layers(lambda self, x: self.first(x).masked_fill(x > 1, -1e3).softmax(-1))
    expected = model(x)
    assert sqnr(expected, quantize(model, x)(x)) > 30


def test_a_squeezed_batch_of_one_is_no_loss():
    model = Apply(lambda self, x: self.head(x).sigmoid().squeeze(), head=nn.Linear(8, 1))
    qat.prepare(model, config("a4w4"), torch.randn(1, 8))
    x = torch.randn(64, 8)
    qat.calibrate(model, [x])
    assert ":sigmoid" in ranges(model)


@pytest.mark.parametrize("lookup", [lambda table, ids: table[ids[:, 0]], lambda t, ids: t.index_select(0, ids[:, 0])])
def test_rows_that_an_integer_input_picks_are_no_constants(lookup):
    ids = torch.arange(20)[:, None]
    tables = {"users": torch.randn(20, 8), "items": torch.randn(30, 8)}
    model = quantize(Apply(lambda self, ids: lookup(self.users, ids) @ self.items.T, **tables), ids, "a4w4", STRICT)
    assert levels(model(ids)) <= 16
    assert simulation_of(model).plan.float_parameters == {}


def test_both_operands_of_a_product_are_quantized_where_one_is_a_plain_tensor():
    basis = torch.randn(8, 8)
    model = quantize(Apply(lambda self, x: x @ basis), torch.randn(4, 8))
    assert ranges(model)[":matmul.input1"].scale == pytest.approx(float(basis.max() - basis.min()) / 255)


@torch.no_grad()
def test_a_cache_in_buffers_is_no_weight():
    def run(self, x):
        self.keys[:5] = self.first(x)
        self.values.index_copy_(0, torch.arange(5), self.second(x))
        return (x @ self.keys.T).softmax(-1) @ self.values

    x, model = torch.randn(5, 8), layers(run)
    model.register_buffer("keys", torch.zeros(5, 8))
    model.register_buffer("values", torch.zeros(5, 8))
    expected = copy.deepcopy(model)(x)
    quantize(model, x, "a16w16", STRICT)
    assert [weight.name for weight in simulation_of(model).quantizers.weights] == ["first.weight", "second.weight"]
    assert sqnr(expected, model(x)) > 60


def test_the_states_of_a_cell_are_no_weights():
    def run(self, x, cell_state):
        return self.cell(x, (self.start.expand(len(x), 8), cell_state))[0]

    model = Apply(run, cell=nn.LSTMCell(8, 8), start=torch.randn(1, 8))
    quantize(model, (torch.randn(6, 8), torch.randn(6, 8)))
    assert set(sites(model)["cell:rnn"].inputs) == {0, 1}
    assert [weight.name for weight in simulation_of(model).quantizers.weights] == ["cell.weight_ih", "cell.weight_hh"]


def test_a_shorter_loop_than_the_recorded_one_raises_no_alarm():
    def run(self, x):
        state = x[0]
        for item in x[1:]:
            state = torch.tanh(self.first(state) + item)
        return self.second(state)

    x, model = torch.randn(6, 64, 8), layers(run)
    expected = model(x[:3])
    assert sqnr(expected, quantize(model, x, "a8w8", STRICT)(x[:3])) > 25


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_sparse_adjacency_matrix(is_buffer):
    x, edges = torch.randn(32, 8), torch.eye(32).roll(1, 0).to_sparse()
    model = layers(lambda self, x, given: self.second((self.edges if is_buffer else given) @ self.first(x)))
    model.register_buffer("edges", edges.clone())
    expected = model(x, edges)
    assert 25 < sqnr(expected, quantize(model, (x, edges), "a8w8", STRICT)(x, edges)) < 60


def test_stock_layers_and_distributions_need_no_registration():
    def run(self, x):
        return torch.distributions.Normal(self.body(x), self.first(x).tanh() + 2)

    x, body = torch.randn(32, 8), nn.Sequential(nn.Linear(8, 8), nn.SELU(), nn.AlphaDropout())
    policy = quantize(layers(run, body=body), x, "a4w4", STRICT)(x)
    assert levels(policy.loc) <= 16
    assert levels(policy.scale) <= 16


def test_an_embedding_with_max_norm_is_listed_and_trains():
    ids, model = torch.arange(10), nn.Sequential(nn.Embedding(10, 8, max_norm=1.0), nn.Linear(8, 8))
    with pytest.warns(qat.QatWarning, match="max_norm"):
        quantize(model, ids).train()
    for _ in range(2):
        model(ids).sum().backward()
        qat.step(model)
    assert model[0].weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_is_never_silently_float():
    x, model = torch.randn(4, 8), nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8)))
    with pytest.raises(qat.QatError, match="TorchScript hides its ops, so the weights of '1'"):
        qat.prepare(model, config("a8w8", STRICT), x)
    with pytest.warns(qat.QatWarning, match="TorchScript"):
        qat.prepare(model, config(), x)


def test_preparing_moves_no_average_that_training_keeps():
    def run(self, x):
        y = self.first(x)
        if self.training:
            self.average = 0.9 * self.average + 0.1 * y.mean(0)
            self.codebook.data.mul_(0.9).add_(y.mean())
            self.second.weight.data = 0.9 * self.second.weight.data + 0.1 * self.first.weight.data
        return self.second(y - self.average) @ self.codebook

    model = layers(run, codebook=torch.randn(8, 8))
    model.register_buffer("average", torch.zeros(8))
    before = copy.deepcopy(model.state_dict())
    qat.remove(qat.prepare(model, config(), torch.randn(4, 8)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_calibration_takes_in_a_module_that_was_swapped_in():
    x = torch.randn(32, 8)
    model = quantize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), x, "a4w4", STRICT)
    names = set(ranges(model))
    model[1] = nn.Linear(8, 8)
    qat.calibrate(model, [x])
    assert set(ranges(model)) == names
    assert levels(model(x)) <= 16


POLES = {
    "log": lambda x: torch.log(x.relu() + 1e-6),
    "log of softmax": lambda x: (4 * x).softmax(-1).log(),
    "root": lambda x: (x * x + 1e-6).sqrt(),
    "generalized mean": lambda x: x.clamp(min=1e-6).pow(3).view(-1, 2).mean(1).pow(1 / 3),
    "quotient": lambda x: x / (x.abs() + 1e-3),
    "reciprocal": lambda x: 1 / x.abs().clamp(min=1e-3),
}


@pytest.mark.parametrize("name", POLES)
def test_a_small_divisor_or_radicand_is_not_rounded_to_zero(name):
    x = torch.randn(256, 8)
    model = qat.prepare(layers(lambda self, x: POLES[name](self.first(x))), config("a8w8", STRICT), x)
    model(x)  # rather than calibration, which under `strict` refuses a result that a pole has thrown far off
    qat.step(model)
    model.eval()
    assert levels(model(x)) <= 256
    model.train()(x).sum().backward()
    assert model.first.weight.grad.isfinite().all()
    assert any("must not be rounded to zero" in reason for reason in in_float(model).values())


def test_a_weight_that_changed_its_shape_is_refused():
    x = torch.randn(4, 8)
    model = quantize(nn.Linear(8, 8, bias=False), x)
    model.weight = nn.Parameter(torch.randn(3, 8))
    with pytest.raises(qat.QatError, match="shape"):
        model(x)
