"""Attention, against PyTorch's own functions."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.tools import Apply, levels, quantize, ranges, sites
from tests.zoo import sqnr

CAUSAL = torch.ones(6, 6, dtype=torch.bool).triu(1)
PADDING = torch.arange(6) >= torch.tensor([[6], [4], [5]])


def additive(hidden, low=-math.inf):
    return torch.zeros(hidden.shape).masked_fill(hidden, low)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("placement", ["around", "inside"])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"bias": False}, {"attn_mask": CAUSAL, "is_causal": True}),
        ({"kdim": 5, "vdim": 5}, {"key_padding_mask": PADDING, "attn_mask": additive(CAUSAL)}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING, "attn_mask": CAUSAL}),
        ({}, {"attn_mask": torch.linspace(-2, 2, 216).view(6, 6, 6), "average_attn_weights": False}),
    ],
)
def test_multi_head_attention_matches_pytorch(placement, need_weights, options, call):
    layer = nn.MultiheadAttention(8, 2, **options).eval()
    memory = torch.randn(6, 3, options.get("kdim", 8))
    inputs = {"query": torch.randn(6, 3, 8), "key": memory, "value": memory, "need_weights": need_weights, **call}
    expected = layer(**inputs)
    quantize(layer, inputs, "a16w16", f"attention={placement}", "strict=true")
    torch.testing.assert_close(layer(**inputs), expected, atol=1e-3, rtol=0)
    assert (":probabilities" in sites(layer)) == (need_weights or placement == "inside")


def test_unbatched_attention():
    layer, x = nn.MultiheadAttention(8, 2).eval(), torch.randn(6, 8)
    expected = layer(x, x, x, PADDING[1])
    inputs = (x, x, x, PADDING[1])
    torch.testing.assert_close(quantize(layer, inputs, "a16w16")(*inputs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True, "scale": 0.3}, {"attn_mask": CAUSAL}, {"attn_mask": additive(~CAUSAL)}],
    ids=["causal", "a row that sees nothing", "the same as floats"],
)
def test_quantizing_inside_the_fused_kernel(options):
    model = Apply(lambda _, q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True, **options))
    inputs = torch.randn(2, 4, 6, 8, requires_grad=True), torch.randn(2, 2, 6, 8)
    expected = model(*inputs)
    quantize(model, inputs, "a16w16", "attention=inside")
    assert {":scores", ":probabilities", ":context"} <= ranges(model).keys()
    torch.testing.assert_close(model(*inputs), expected, atol=1e-3, rtol=0)
    assert torch.autograd.grad(model(*inputs).sum(), inputs[0])[0].isfinite().all()


LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "add -inf": lambda scores, hidden: scores + additive(hidden),
    "add the lowest float": lambda scores, hidden: scores + additive(hidden, LOWEST),
    "fill": lambda scores, hidden: scores.masked_fill(hidden, -math.inf),
    "fill in place, then scale": lambda scores, hidden: scores.masked_fill_(hidden, -1e9) * 0.5,
    "where": lambda scores, hidden: torch.where(hidden, torch.full([], LOWEST), scores),
    "from a float mask": lambda scores, hidden: scores + hidden * -1e4,
}


@pytest.mark.parametrize("masks_while_calibrating", [True, False])
@pytest.mark.parametrize("name", MASKINGS)
def test_masked_places_get_no_attention_and_the_rest_keep_their_resolution(name, masks_while_calibrating):
    def attend(self, x, hidden):
        return MASKINGS[name](self.query(x) @ x.transpose(1, 2), hidden).softmax(-1)

    model, x = Apply(attend, query=nn.Linear(4, 4)), torch.randn(50, 6, 4)
    hidden = CAUSAL.float() if name == "from a float mask" else CAUSAL
    expected = model(x, hidden)
    quantize(model, (x, hidden if masks_while_calibrating else torch.zeros_like(hidden)))
    attention = model(x, hidden)
    assert attention[:, CAUSAL].eq(0).all()
    # Without a mask, no calibrated probability came near 1.
    assert sqnr(expected.clamp(max=attention.detach().max()), attention) > 25
    assert attention.max() > 0.4
    assert max(float(found.scale.max()) for found in ranges(model).values()) < 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_transformer_fast_path_cannot_skip_the_quantizers():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval()
    inputs = {"src": torch.randn(3, 6, 16), "tgt": torch.randn(3, 5, 16), "src_key_padding_mask": PADDING}
    layer = copy.deepcopy(model.encoder.layers[0])
    with torch.no_grad():
        assert levels(quantize(layer, inputs["src"], "a4w4")(inputs["src"])) <= 16
        quiet = quantize(model, inputs, "a4w4", "strict=true")(**inputs)
    assert levels(quiet) <= 16
    torch.testing.assert_close(quiet, model(**inputs))
