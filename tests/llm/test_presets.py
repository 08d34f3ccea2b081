import copy

import pytest
import torch
from torch import nn

import qat
from tests.llm.tiny import build, calibrated, logits

NEAREST = "methods.rounding=nearest"
ROUNDING = ("weight.observer=minmax", "weight.learned=false", NEAREST)


def rounded(rows, bits, group, signed=False):
    """Min-max rounding, written out: whole steps around zero, or half steps at 2 bits."""
    groups = rows.reshape(-1, group)
    extreme = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scale = extreme / -(2 ** (bits - 1)) if signed else extreme.abs() / ((2**bits - 1) / 2)
    shift = 0.5 if bits == 2 else 0.0
    codes = (groups / scale - shift).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return ((codes + shift) * scale).reshape(rows.shape)


def rounded_copy(model, bits, group, signed=False):
    twin = copy.deepcopy(model).eval()
    for module in twin.base_model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = rounded(module.weight.data, bits, group, signed)
        elif type(module).__name__ == "Conv1D":
            module.weight.data = rounded(module.weight.data.T, bits, group, signed).T.contiguous()
    return twin


@pytest.mark.parametrize("bits", [4, 3, 2])
@pytest.mark.parametrize(("kind", "group"), [("llama", 128), ("gpt2", 32)])
def test_a_preset_rounds_the_blocks_and_leaves_embeddings_and_head(kind, bits, group):
    model = build(kind, **({"hidden_size": 128, "intermediate_size": 256} if group == 128 else {}))
    expected = logits(rounded_copy(model, bits, group, signed=bits > 2))
    torch.testing.assert_close(logits(calibrated(model, f"w{bits}g{group}", *ROUNDING)), expected)


def test_a8w4g32_rounds_each_token_that_enters_a_linear_layer():
    model = build()
    twin = rounded_copy(model, 4, 32)
    for module in twin.base_model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 8, inputs[0].shape[-1]))
    torch.testing.assert_close(logits(calibrated(model, "a8w4g32", *ROUNDING)), logits(twin))


def test_searched_signed_scales_beat_unsearched_ones_in_every_group():
    model = calibrated(build(), "w4g32", NEAREST)
    layer = model.model.layers[0].mlp.up_proj
    searched, plain = layer(torch.eye(32)).T, rounded(layer.weight, 4, 32, signed=True)
    ours, theirs = ((values - layer.weight).square().sum(1) for values in (searched, plain))
    assert (ours <= theirs * 1.0001).all()
    assert ours.sum() < 0.95 * theirs.sum()


def test_skip_false_gives_a_tied_embedding_and_head_one_grid():
    rules = [{"op": "embedding", "skip": False}, {"match": "*lm_head", "skip": False}]
    model = build(tie_word_embeddings=True)
    expected = rounded(model.lm_head.weight.detach(), 4, 32, signed=True)
    calibrated(model, {"base": "w4g32", "rules": rules}, *ROUNDING)
    torch.testing.assert_close(model.model.embed_tokens(torch.arange(64)), expected)
    torch.testing.assert_close(model.lm_head(torch.eye(32)).T, expected)


def test_a_target_adapts_a_presets_rules_but_not_the_users():
    assert qat.get_config("a8w4g32", target="xnnpack").resolve("a", "linear").input_activation.mapping == "affine"
    own = {"base": "a8w4g32", "rules": [{"op": "linear", "input_activation": {"mapping": "symmetric"}}]}
    with pytest.raises(qat.ConfigError, match="mapping=symmetric"):
        qat.get_config(own, target="xnnpack").resolve("a", "linear")


def test_an_indivisible_width_is_refused_with_the_ways_out():
    model = build(intermediate_size=48)
    with pytest.raises(qat.ConfigError, match=r"down_proj.weight sums over 48 .* weight.indivisible=channel"):
        calibrated(model, "w4g32")
    ranges = qat.quantizers(calibrated(model, "w4g32", "weight.indivisible=channel"))
    assert ranges["model.layers.0.mlp.down_proj.weight"].scale.shape == (32,)
