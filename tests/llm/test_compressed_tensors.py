import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, AutoTokenizer

import qat
from qat.export import check_format
from qat.tasks.lora import add_lora
from tests.llm.tiny import build, calibrated, logits, save_model, tokens

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning", "ignore:As w2g32.*far from its float ones")

QUERY = "model.layers.0.self_attn.q_proj"
EVERY_WEIGHT = {"weight": {"bits": 4, "mapping": "symmetric", "group_size": 32}}
STATIC_INPUTS = {
    "weight": {"bits": 8, "mapping": "symmetric"},
    "rules": [{"op": "linear", "input_activation": {"bits": 8}}, {"op": "embedding", "skip": True}],
}


def export(model, folder):
    qat.export(model, folder, format="compressed-tensors")


def load(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return model


def assert_round_trip(model, folder):
    expected = logits(model)
    export(model, folder)
    torch.testing.assert_close(logits(load(folder)), expected, rtol=0, atol=0)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ("w4g32", [], 4),
        ("w3g32", [], 3),
        ("a8w4g32", [], 4),
        ("w4g32", ["weight.mapping=affine"], 4),
        ("w4g32", ["weight.dtype=uint4"], 4),
        ("w4g32", ["weight.qmin=-7"], 4),
        ("w4g32", ["weight.bits=8", "weight.granularity=channel", "weight.mapping=affine"], 8),
        ("w4g32", ["weight.granularity=tensor", "weight.mapping=affine"], 4),
        ("w2g32", ["weight.zero_point_shift=0", "weight.mapping=affine"], 2),
        ("w4g32", ["weight.group_size=64", "weight.indivisible=channel"], 4),
        ({"base": "w4g32", "rules": [{"match": "*.0.self_attn", "weight": {"bits": 6}}]}, [], 6),
    ],
)
def test_from_pretrained_gives_the_simulations_logits(tmp_path, config, overrides, words):
    stored = assert_round_trip(calibrated(build(), config, *overrides), tmp_path)
    assert stored[f"{QUERY}.weight_packed"].shape == (32, words)
    assert f"{QUERY}.weight" not in stored


@pytest.mark.parametrize("kind", ["qwen2", "opt", "gpt_neox"])
def test_other_architectures(tmp_path, kind):
    stored = assert_round_trip(calibrated(build(kind), "w4g32"), tmp_path)
    assert sum(name.endswith("weight_packed") for name in stored) >= 8


def test_what_transformers_cannot_load_packed_is_stored_on_its_grid(tmp_path):
    with pytest.warns(qat.QatWarning, match="stored as floats"):
        assert_round_trip(calibrated(build("falcon"), "w4g32"), tmp_path)


def test_static_input_ranges_and_int32_biases(tmp_path):
    stored = assert_round_trip(calibrated(build("qwen2"), STATIC_INPUTS), tmp_path)
    assert stored[f"{QUERY}.input_scale"].shape == (1,)


@pytest.mark.parametrize(
    ("config", "stays_tied", "stored_as"),
    [
        ("w4g32", True, ["model.embed_tokens.weight"]),
        (EVERY_WEIGHT, True, ["model.embed_tokens.weight_packed"]),
        (
            {**EVERY_WEIGHT, "rules": [{"op": "embedding", "skip": True}]},
            False,
            ["lm_head.weight_packed", "model.embed_tokens.weight"],
        ),
    ],
)
def test_tied_weights(tmp_path, config, stays_tied, stored_as):
    model = calibrated(build(tie_word_embeddings=True), config)
    stored = assert_round_trip(model, tmp_path)
    assert (
        sorted(key for key in stored if "layers" not in key and len(stored[key].shape) == 2 and "scale" not in key)
        == stored_as
    )
    loaded = load(tmp_path)
    assert loaded.config.tie_word_embeddings == stays_tied
    assert not stays_tied or loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert model.config.tie_word_embeddings


def test_for_vllm_a_packed_head_is_stored_apart_from_its_embedding(tmp_path):
    config = qat.get_config(EVERY_WEIGHT, target="vllm")
    stored = assert_round_trip(calibrated(build(tie_word_embeddings=True), config), tmp_path)
    assert torch.equal(stored["lm_head.weight_packed"], stored["model.embed_tokens.weight_packed"])
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    assert "Embedding" in groups["group_0"]["targets"]


def test_an_embedding_that_transformers_would_misread_is_stored_on_its_grid(tmp_path):
    rules = [{"op": "embedding", "weight": {"bits": 8}}, {"match": "lm_head", "weight": {"bits": 8}}]
    model = calibrated(build(tie_word_embeddings=True), {**EVERY_WEIGHT, "rules": rules})
    with pytest.warns(qat.QatWarning, match="would be misread|embed_tokens are stored as floats"):
        stored = assert_round_trip(model, tmp_path)
    assert f"{QUERY}.weight_packed" in stored
    assert not any("lm_head" in name for name in stored)


def test_the_half_step_grid_takes_one_more_bit(tmp_path):
    with pytest.warns(qat.QatWarning, match="one more bit"):
        stored = assert_round_trip(calibrated(build(), "w2g32"), tmp_path)
    assert stored[f"{QUERY}.weight_packed"].shape == (32, 3)


def test_gpt2_layers_are_stored_on_their_grid_with_a_warning(tmp_path):
    with pytest.warns(qat.QatWarning, match="c_attn and 7 more are stored as floats"):
        stored = assert_round_trip(calibrated(build("gpt2"), "w3g32"), tmp_path / "weights")
    assert len(stored["transformer.h.0.attn.c_attn.weight"][:, 0].unique()) <= 8
    with pytest.raises(qat.QatError, match="Conv1D with a quantized input"):
        export(calibrated(build("gpt2"), "a8w4g32"), tmp_path / "inputs")


def test_bfloat16_warns_that_scales_are_rounded(tmp_path):
    model = calibrated(build().bfloat16(), "w4g32")
    with pytest.warns(qat.QatWarning, match="rounds the scales"):
        export(model, tmp_path)
    loaded = load(tmp_path)
    assert loaded.dtype == torch.bfloat16
    assert (logits(loaded) - logits(model)).norm() < 0.03 * logits(model).norm()


@pytest.mark.parametrize("extra", ["lora", "pruning"])
def test_a_trained_model_is_exported_merged_and_left_as_it_was(tmp_path, extra):
    model = build()
    if extra == "lora":
        add_lora(model, 4)
    else:
        prune.l1_unstructured(model.get_submodule(QUERY), "weight", 0.5)
    calibrated(model, "w4g32", "weight.learned=true").train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(3):
        model(input_ids=tokens(), labels=tokens(), use_cache=False).loss.backward()
        optimizer.step()
        qat.step(model)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    export(model, tmp_path)
    assert model.training
    assert not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(logits(load(tmp_path)), logits(model.eval()))


def test_the_tokenizer_and_generation_settings_come_along(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "float"))
    model.generation_config.max_new_tokens = 5
    export(calibrated(model, "w4g32"), tmp_path / "packed")
    prompt = AutoTokenizer.from_pretrained(tmp_path / "packed")("w1 w2", return_tensors="pt").input_ids
    assert prompt.tolist() == [[5, 6]]
    assert torch.equal(load(tmp_path / "packed").generate(prompt), model.generate(prompt))


def test_an_earlier_export_is_replaced_but_no_other_file(tmp_path):
    folder = tmp_path / "model"
    export(calibrated(build(), "w3g32"), folder)
    model = calibrated(build(), "w4g32")
    assert_round_trip(model, folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(qat.QatError, match=r"no export wrote \(notes.txt\)"):
        export(model, folder)
    with pytest.raises(qat.QatError, match="is a file"):
        export(model, folder / "notes.txt")
    with pytest.raises(qat.QatError, match="Cannot write"):
        export(model, folder / "notes.txt" / "below")
    assert (folder / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [("a8w8", [], "quantizes the outputs"), ("w4g32", ["weight.bits=16"], "packs at most 8")],
)
def test_a_precision_that_the_format_lacks_is_refused_before_training(config, overrides, message):
    with pytest.raises(qat.ConfigError, match=message):
        check_format(qat.get_config(config, overrides=overrides), "compressed-tensors")


def test_what_the_format_cannot_hold_is_refused_and_nothing_is_written(tmp_path):
    wrapped, diverged = build(), calibrated(build(), "w4g32")
    wrapped.lm_head = nn.Sequential(wrapped.lm_head)
    diverged.get_submodule(QUERY).weight.data[0, 0] = torch.nan
    softened = {"base": "w4g32", "rules": [{"op": "silu", "output_activation": {"bits": 8}}]}
    plain = qat.calibrate(qat.prepare(nn.Linear(32, 2), "w4g32", torch.ones(1, 32)), [torch.ones(1, 32)])
    for model, message in (
        (build(), "not prepared"),
        (qat.prepare(build(), "w4g32", tokens()), "no range yet|calibrate"),
        (calibrated(wrapped, "w4g32"), "lm_head is not the layer"),
        (calibrated(build(), softened), "silu quantizes activations"),
        (diverged, "holds NaN"),
        (plain, "one transformers model"),
    ):
        with pytest.raises(qat.QatError, match=message):
            export(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
