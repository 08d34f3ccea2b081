"""Rules that name a tensor as the report does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.export import load_runner
from tests.tools import Apply, levels, sites

X = torch.randn(32, 3, 12, 12, generator=torch.Generator().manual_seed(1))


def network():
    def run(self, x):
        y = F.max_pool2d(self.norm(self.first(x)).relu(), 2)
        return self.last(torch.cat([self.left(y), self.right(y)], 1))

    layers = {name: nn.Conv2d(8, 4, 1) for name in ("left", "right", "last")}
    return Apply(run, first=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), **layers).eval()


def quantized(rules, model=None, x=X, precision="a8w8", **options):
    config = qat.get_config({"base": precision, "rules": rules}, **options)
    return qat.calibrate(qat.prepare(model or network(), config, x), [x]).eval()


def bits(model):
    return {name: handle.spec.bits for name, handle in qat.quantizers(model).items()}


def read_by(model, layer, x=X):
    """What a 1×1 convolution is given, and whether it computes on those very values."""
    seen = []
    hook = layer.register_forward_hook(lambda module, args, result: seen.append((args[0], result)))
    for name, handle in qat.quantizers(layer).items():
        handle.enabled = name.endswith(".input")
    model(x)
    hook.remove()
    given, result = seen[0]
    return given, torch.equal(result, F.conv2d(given, layer.weight, layer.bias))


@pytest.mark.parametrize("target", ["onnx", "xnnpack"])
@pytest.mark.parametrize("name", [":relu", "first:conv", "norm:batch_norm", ":rel?"])
def test_a_tensor_left_in_float_is_not_rounded_by_its_readers(name, target):
    model = quantized([{"tensor": name, "skip": True}], target=target)
    assert set(bits(quantized([], target=target))) - set(bits(model)) == {":relu"}
    assert set(bits(model)) < set(bits(quantized([], target=target)))
    given, is_unrounded = read_by(model, model.left)
    assert is_unrounded and levels(given) > 1000


@pytest.mark.slow
def test_a_tensor_given_16_bits_keeps_them_through_pooling_to_its_readers(tmp_path):
    model = quantized([{"tensor": ":relu", "activation": {"bits": 16}}])
    assert bits(model) == {**bits(quantized([])), ":relu": 16}
    qat.export(model, tmp_path / "model.onnx", X)
    step = qat.quantizers(model)["last:conv"].scale.item()
    torch.testing.assert_close(load_runner(tmp_path / "model.onnx")(X)[0], model(X), atol=1.01 * step, rtol=0)
    given, is_unrounded = read_by(model, model.right)
    codes = given / qat.quantizers(model)[":relu"].scale
    assert is_unrounded and levels(given) > 1000 and (codes - codes.round()).abs().max() < 0.01


def test_a_rule_on_the_op_still_leaves_its_readers_their_own_grid():
    model = quantized([{"match": "first", "output_activation": {"bits": 16}}])
    assert bits(model)[":relu"] == 16 and list(bits(model).values()).count(8) == len(bits(quantized([])))


def test_an_input_is_named_for_all_the_layers_that_share_it():
    model = Apply(lambda self, x: self.query(x) * self.key(x), query=nn.Linear(8, 8), key=nn.Linear(8, 8))
    model = quantized([{"tensor": "query:linear.input", "activation": {"bits": 16}}], model, torch.randn(4, 8))
    assert bits(model) == {"query:linear.input": 16, "query.weight": 8, "key.weight": 8}
    assert sites(model)["key:linear"].inputs == sites(model)["query:linear"].inputs


def test_a_shared_grid_changes_for_all_its_tensors():
    before = bits(quantized([], precision="a8w8", target="xnnpack"))
    assert "right:conv" not in before
    after = bits(quantized([{"tensor": "left:conv", "skip": True}], target="xnnpack"))
    assert set(before) - set(after) == {"left:conv"} and set(after) < set(before)


def test_weights_by_name_and_by_pattern():
    rules = [{"tensor": "l*.weight", "weight": {"bits": 4}}, {"tensor": "first.weight", "weight": None}]
    model = quantized(rules)
    weights = {name: width for name, width in bits(model).items() if name.endswith(".weight")}
    assert weights == {"left.weight": 4, "right.weight": 8, "last.weight": 4}
    assert sites(model)["norm:batch_norm"].folded_into is None


def test_a_float_tensor_takes_a_grid_by_its_name_but_not_by_a_wildcard():
    def mlp():
        return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8))

    x = torch.randn(64, 8)
    before = bits(quantized([], mlp(), x))
    model = quantized([{"tensor": "1:layer_norm", "activation": {"bits": 4}}], mlp(), x)
    assert bits(model) == {**before, "1:layer_norm": 4}
    assert levels(model[:2](x)) <= 16
    assert bits(quantized([{"tensor": "*", "activation": {"bits": 16}}], mlp(), x)).keys() == before.keys()


def test_the_rule_is_stored_with_the_model():
    model = quantized([{"tensor": [":relu"], "activation": {"bits": 16}}])
    loaded = qat.load(network(), model.state_dict())
    assert torch.equal(loaded(X), model(X))
    config = qat.get_config("a8w8", overrides=['rules=[{tensor:":relu",activation:{bits:16}}]'])
    assert qat.QuantConfig.from_dict(config.to_dict()) == config and config.rules[0].tensor == (":relu",)


@pytest.mark.parametrize("rule", [{"tensor": ":rule", "skip": True}, {"tensor": ":relu", "weight": {"bits": 4}}])
def test_a_name_that_changes_nothing_is_said(rule):
    with pytest.warns(qat.QatWarning, match=f"No tensor that its rule could change is named '{rule['tensor']}'"):
        quantized([rule])


def test_mistakes_are_refused():
    with pytest.raises(qat.ConfigError, match="either tensors or ops"):
        quantized([{"tensor": ":relu", "op": "conv", "skip": True}])
    with pytest.raises(qat.ConfigError, match="xnnpack"):
        quantized([{"tensor": ":relu", "activation": {"bits": 16}}], target="xnnpack")
    with pytest.raises(qat.ConfigError, match="has no grid"):
        quantized(
            [{"tensor": "0:linear", "activation": {"observer": "minmax"}}],
            nn.Sequential(nn.Linear(32, 4)),
            torch.randn(2, 32),
            "w4g32",
        )
