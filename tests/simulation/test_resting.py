"""Calls that stay off PyTorch's stack of modes give the values, and the warnings, of those that see every op."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat import torch_private
from qat.errors import QatWarning

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning", "ignore:As .*far from its float ones")


class Block(nn.Module):
    """It notes whether a mode sees its ops."""

    def __init__(self, inside=lambda block, x: x):
        super().__init__()
        self.norm, self.up, self.down, self.spare = nn.LayerNorm(32), *(nn.Linear(32, 32) for _ in range(3))
        self.drop, self.inside, self.seen, self.recomputes = nn.Dropout(0.0), inside, [], False

    def branch(self, x):
        return self.down(self.inside(self, self.drop(F.gelu(self.up(self.norm(x))))))

    def forward(self, x):
        self.seen.append(torch_private.mode_count())
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recomputes else self.branch(x))


def prepared(model, precision="a8w8", *overrides):
    x = torch.randn(4, 8, 32)
    config = qat.get_config(precision, overrides=["schedule.compensate=null", *overrides])
    return qat.calibrate(qat.prepare(model, config, (x,)), [x])


@pytest.mark.parametrize("precision", ["a8w8", "w4g32", "a8w4g32"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_training_and_eval_give_the_same_bits(precision, recomputes):
    torch.manual_seed(0)
    resting = prepared(Block(), precision)
    torch.manual_seed(0)
    watchful = prepared(Block(), precision, "strict=true")
    batches, outputs = torch.randn(5, 4, 8, 32), []
    for model in (resting, watchful):
        model.recomputes, model.seen, optimizer = recomputes, [], torch.optim.SGD(model.parameters(), 0.01)
        for x in batches:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            qat.step(model)
        with torch.no_grad():
            outputs.append([model.eval()(x) for x in batches])
    assert resting.seen == [1, 1, 0, 0, 0] * 2 and watchful.seen == [1] * 10
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["a8w8", "w4g32"])
@torch.no_grad()
def test_a_fused_encoder_layer_keeps_its_quantizers(precision):
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model, x = prepared(nn.Sequential(layer).eval(), precision), torch.randn(4, 8, 32)
    first, *later = (model(x) for _ in range(5))
    assert all(torch.equal(first, y) for y in later)


def by_an_attribute(block, x):
    return block.spare(x) if hasattr(block, "switch") else x


def by_the_data(block, x):
    return F.linear(x, block.spare.weight) if x.isnan().any() else x


def by_the_shape(block, x):
    return F.linear(x, block.spare.weight) if x.shape[1] == 1 else x


@pytest.mark.parametrize("inside", [by_an_attribute, by_the_data, by_the_shape])
@torch.no_grad()
def test_a_new_path_is_told_at_once(inside):
    model, x = prepared(Block(inside).eval()), torch.randn(4, 8, 32)
    for _ in range(5):
        model(x)
    model.switch = True
    with pytest.warns(QatWarning, match="runs in float"):
        model({by_the_data: x / 0 * 0, by_the_shape: x[:, :1]}.get(inside, x))


def test_a_model_that_writes_through_data_is_always_watched():
    def masking(block, x):
        block.down.weight.data[:, ::2] = 0
        return x

    model, x = prepared(Block(masking)), torch.randn(4, 8, 32)
    for _ in range(5):
        model.down.weight.data[:, ::2] = model.up.weight.data[:, ::2]
        twin = copy.deepcopy(model)
        with qat.set_backend("torch_builtins"):
            expected = twin(x)
        assert torch.equal(model(x), expected)
