"""The presets on mixtures of experts, hybrids and encoder-decoders, and what vLLM takes."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qat
from tests.llm.test_presets import ROUNDING, rounded
from tests.llm.tiny import WORDS, build, calibrated, logits, tokens

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")

MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
LINEAR_ATTENTION = {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
LINEAR_ATTENTION |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, **LINEAR_ATTENTION},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
}


def tiny(kind, **options):
    return build(kind, num_key_value_heads=1, **{**MIXTURES, **HYBRIDS}[kind], **options)


def reloaded(model, folder):
    qat.export(model, folder, format="compressed-tensors")
    return type(model).from_pretrained(folder), load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_each_expert_is_rounded_and_the_router_is_not(kind, kernel):
    model = tiny(kind)
    model.set_experts_implementation(kernel)
    twin = copy.deepcopy(model).eval()
    for name, weight in twin.model.layers.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            weight.data = rounded(weight.data, 4, 32, signed=True)
    torch.testing.assert_close(logits(calibrated(model, "w4g32", *ROUNDING)), logits(twin))


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_trained_mixture_ships_packed(tmp_path, kind):
    model = calibrated(tiny(kind), "w4g32").train()
    handle = qat.quantizers(model)["model.layers.0.mlp.experts.down_proj"]
    before = handle.scale.clone()
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    qat.step(model)
    assert (handle.scale != before).view(4, -1).any(1).tolist() == [True] * 4
    loaded, stored = reloaded(model.eval(), tmp_path)
    torch.testing.assert_close(logits(loaded), logits(model))
    assert sum(".experts." in name and name.endswith("weight_packed") for name in stored) == 2 * 4 * 3
    assert sum(name.endswith(".gate.weight") for name in stored) == 2


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_trains_and_ships_packed(tmp_path, kind):
    model = calibrated(tiny(kind), "w4g32").train()
    model(input_ids=tokens(), labels=tokens(), use_cache=False).loss.backward()
    qat.step(model)
    loaded, stored = reloaded(model.eval(), tmp_path)
    torch.testing.assert_close(logits(loaded), logits(model))
    assert any("in_proj" in name and name.endswith("weight_packed") for name in stored)
    assert torch.equal(*(each.generate(tokens()[:1], max_new_tokens=3) for each in (model, loaded)))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(WORDS), **sizes))


@pytest.mark.slow
@pytest.mark.parametrize("make", [t5, lambda: tiny("mamba")])
def test_quantized_inputs_ship_where_transformers_reads_weights_as_it_loads(tmp_path, make):
    batch = {"input_ids": tokens(), "labels": tokens(1), "use_cache": False}
    model = qat.calibrate(qat.prepare(make(), "a8w4g32", batch), [batch]).eval()
    with pytest.warns(qat.QatWarning, match="a byte for each weight"):
        loaded, stored = reloaded(model, tmp_path)
    assert torch.int8 in {tensor.dtype for tensor in stored.values()}
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)


def test_t5_trains_and_ships_packed(tmp_path):
    model, batch = t5(), {"input_ids": tokens(), "labels": tokens(1)}
    qat.calibrate(qat.prepare(model, "w4g32", batch), [batch]).train()
    model(**batch).loss.backward()
    qat.step(model)
    loaded, stored = reloaded(model.eval(), tmp_path)
    assert sum(name.endswith("weight_packed") for name in stored) == 16
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("precision", "override", "message"),
    [
        ("w3g32", "name=w3g32", "bits=3"),
        ("w4g32", "weight.group_size=16", "group_size=16"),
        ("w4g32", "weight.granularity=tensor", "granularity=tensor"),
        ("w4g32", "methods.average_bits=3.3", "bit_choices"),
        ("a8w8", "name=a8w8", "granularity=tensor"),
    ],
)
def test_vllm_refuses_what_its_loader_does(precision, override, message):
    with pytest.raises(qat.ConfigError, match=message):
        qat.get_config(precision, target="vllm", overrides=[override])


def test_layers_that_vllm_fuses_get_one_scheme(tmp_path):
    apart = {"base": "w4g32", "rules": [{"match": "*.v_proj", "weight": {"bits": 8}}]}
    with pytest.raises(qat.ConfigError, match=r"runs these layers as one.*v_proj is 8-bit"):
        calibrated(build(), qat.get_config(apart, target="vllm"))
    with pytest.warns(qat.QatWarning, match="for vLLM, train with target=vllm"):
        reloaded(calibrated(build(), apart), tmp_path)

    budget = ["methods.average_bits=5.5", "methods.bit_choices=[4,8]"]
    model = calibrated(build(), qat.get_config("w4g32", target="vllm", overrides=budget))
    bits = {name.removesuffix("_proj.weight"): handle.spec.bits for name, handle in qat.quantizers(model).items()}
    assert set(bits.values()) == {4, 8}
    for layer in ("model.layers.0", "model.layers.1"):
        assert len({bits[f"{layer}.self_attn.{part}"] for part in "qkv"}) == 1
        assert bits[f"{layer}.mlp.gate"] == bits[f"{layer}.mlp.up"]


def test_vllm_is_told_to_leave_the_router_in_float(tmp_path):
    reloaded(calibrated(tiny("qwen3_moe"), qat.get_config("w4g32", target="vllm")), tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate", "lm_head"]
