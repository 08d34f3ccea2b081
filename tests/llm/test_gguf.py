import gguf
import pytest
import torch

import qat
from qat.export import check_format
from tests.llm import llama_cpp
from tests.llm.llama_cpp import TEMPLATE, TEXT, needs_llama_cpp
from tests.llm.test_presets import NEAREST
from tests.llm.tiny import build, calibrated, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::qat.QatWarning")]

SIZES = {"vocab_size": 352, "hidden_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 256}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "smollm": ("llama", "smollm", {"tie_word_embeddings": True}),
    "llama2": ("llama", "llama2", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", {"rope_parameters": {**LLAMA3, "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "linear": ("llama", "gpt2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 64, "rope_parameters": YARN}),
    "gemma": ("gemma", "gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", "gemma", {**GEMMA, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", "gemma", {**GEMMA, "num_hidden_layers": 6}),
}


def pretrained(folder, kind="llama", words="smollm", options=()):
    model = build(kind, **{**SIZES, **dict(options)})
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * 0.2 * ("norm" in name)
    tokenizer = llama_cpp.tokenizer(words)
    tokenizer.save_pretrained(folder)
    model.name_or_path = str(folder)
    return model, tokenizer


def for_llama_cpp(model, *overrides, config="w4g32"):
    return calibrated(model, qat.get_config(config, target="llama_cpp", overrides=overrides))


def train(model):
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-2)
    for seed in range(2):
        model(input_ids=tokens(seed), labels=tokens(seed), use_cache=False).loss.backward()
        optimizer.step()
        qat.step(model)
    return model.eval()


def stored(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_reads_and_predicts_as_the_simulation_does(tmp_path, name):
    model, tokenizer = pretrained(tmp_path, *MODELS[name])
    qat.export(for_llama_cpp(model, NEAREST), tmp_path / "model.gguf")
    found, logits = llama_cpp.predict(tmp_path / "model.gguf", TEXT)
    assert found == tokenizer(TEXT).input_ids
    with torch.no_grad():
        simulated = model(torch.tensor([found])).logits[0, -1]
        with qat.disabled(model):
            in_float = model(torch.tensor([found])).logits[0, -1]
    # What is left is llama.cpp's rounding of activations to 8 bits.
    assert (logits - simulated).norm() < 0.25 * (in_float - simulated).norm()


@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_0"), (5, "Q5_0"), (8, "Q8_0")])
def test_the_file_holds_the_trained_values(tmp_path, bits, kind):
    model, _ = pretrained(tmp_path, options={"tie_word_embeddings": True})
    train(for_llama_cpp(model, f"weight.bits={bits}"))
    qat.export(model, tmp_path / "model.gguf")
    tensors = stored(tmp_path / "model.gguf")
    assert "output.weight" not in tensors
    assert [tensors[name].tensor_type.name for name in ("blk.1.ffn_up.weight", "token_embd.weight")] == [kind, "Q8_0"]
    with torch.no_grad():
        assert torch.equal(values(tensors["blk.1.ffn_up.weight"]), model.model.layers[1].mlp.up_proj(torch.eye(64)).T)
        assert torch.equal(values(tensors["token_embd.weight"]), model.lm_head(torch.eye(64)).T)
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    assert reader.get_field("tokenizer.chat_template").contents() == TEMPLATE


def test_a_tied_table_of_five_bits_lets_the_layers_be_compensated(tmp_path):
    rules = [{"op": "embedding", "weight": {"bits": 5}}, {"match": "*lm_head", "weight": {"bits": 5}}]
    model, _ = pretrained(tmp_path, options={"tie_word_embeddings": True})
    for_llama_cpp(model, "weight.bits=5", "methods.compensate=true", config={"base": "w4g32", "rules": rules})
    qat.export(model, tmp_path / "model.gguf")
    tensors = stored(tmp_path / "model.gguf")
    assert {tensor.tensor_type.name for tensor in tensors.values() if len(tensor.shape) == 2} == {"Q5_0"}
    assert torch.equal(values(tensors["blk.1.ffn_up.weight"]), model.model.layers[1].mlp.up_proj.weight)
    assert "output.weight" not in tensors


def test_pefts_adapters_are_merged(tmp_path):
    import peft

    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = for_llama_cpp(peft.get_peft_model(pretrained(tmp_path)[0], adapters))
    qat.export(model, tmp_path / "model.gguf")
    expected = model.get_base_model().model.layers[1].mlp.up_proj(torch.eye(64)).T
    assert torch.equal(values(stored(tmp_path / "model.gguf")["blk.1.ffn_up.weight"]), expected)


def test_plain_rounding_gives_the_blocks_of_the_gguf_package(tmp_path):
    model, _ = pretrained(tmp_path)
    qat.export(for_llama_cpp(model, "weight.observer=minmax", NEAREST), tmp_path / "model.gguf")
    tensors = stored(tmp_path / "model.gguf")
    for name, layer in (
        ("blk.0.ffn_down.weight", model.model.layers[0].mlp.down_proj),
        ("output.weight", model.lm_head),
    ):
        theirs = gguf.quantize(layer.weight.detach().numpy(), tensors[name].tensor_type)
        assert (theirs == tensors[name].data).mean() > 0.98  # it divides by the scale before rounding that to float16


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, "F32"), (torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_a_layer_in_float_keeps_its_dtype(tmp_path, dtype, kind):
    model = pretrained(tmp_path)[0].to(dtype)
    config = {"base": "w4g32", "rules": [{"match": "*.down_proj", "skip": True}]}
    qat.export(for_llama_cpp(model, config=config), tmp_path / "model.gguf")
    tensor = stored(tmp_path / "model.gguf")["blk.0.ffn_down.weight"]
    assert tensor.tensor_type.name == kind
    assert torch.equal(values(tensor).float(), model.model.layers[0].mlp.down_proj.weight.float())


@pytest.mark.parametrize(
    ("kind", "words", "options", "message"),
    [
        ("opt", "gpt2", {"word_embed_proj_dim": 64}, "OPTForCausalLM of the family 'opt'.*llama, qwen2"),
        ("llama", "gpt2", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen3", "qwen2", {"attention_bias": True, "head_dim": 32}, "the bias"),
        ("gemma2", "gemma", {**GEMMA, "query_pre_attn_scalar": 5}, "query_pre_attn_scalar=5"),
        ("llama", "unknown", {}, "cuts text into words by"),
        ("llama", "gpt2", {"vocab_size": 64}, "beyond the 64 rows"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, kind, words, options, message):
    model, _ = pretrained(tmp_path, kind, words, options)
    with pytest.raises(qat.QatError, match=message):
        qat.export(for_llama_cpp(model), tmp_path / "model.gguf")
    assert not list(tmp_path.glob("*gguf*"))


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(qat.QatError, match="holds its tokenizer"):
        qat.export(for_llama_cpp(build()), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("precision", "message"), [("w4g128", "group_size=128"), ("w3g32", "bits=3"), ("a8w4g32", "quantized activations")]
)
def test_the_target_refuses_grids_that_gguf_lacks(precision, message):
    with pytest.raises(qat.ConfigError, match=message):
        qat.get_config(precision, target="llama_cpp")


def test_the_format_asks_for_its_target():
    with pytest.raises(qat.ConfigError, match="target=llama_cpp"):
        check_format(qat.get_config("w4g32"), "gguf")
