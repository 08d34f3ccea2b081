"""Language models on floating-point grids and with a quantized KV cache, from the config to `from_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import qat
from qat.errors import ConfigError
from qat.export import check_format
from tests.llm.test_compressed_tensors import QUERY, assert_round_trip, export, load
from tests.llm.tiny import build, calibrated, logits, tokens

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning", "ignore:As .*far from its float ones")

PRESETS = ["fp8", "mxfp8", "mxfp4", "nvfp4"]
ATTENTION = "model.layers.0.self_attn"
INT8 = {"format": "int", "bits": 8}


def in_bfloat16(model):
    """As `from_pretrained` makes it, which keeps the rotary frequencies in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("overrides", [[], ["activation=null"]])
@pytest.mark.parametrize("preset", PRESETS)
def test_from_pretrained_gives_the_simulations_logits(tmp_path, preset, overrides):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    model = build() if preset == "fp8" else in_bfloat16(build())
    model.get_submodule(QUERY).weight.data[3] = 0
    model.get_submodule(QUERY).weight.data[4] *= 2.0**-13  # whose NVFP4 scales are subnormal
    assert_round_trip(calibrated(model, preset, "target=vllm", *overrides), tmp_path)

    (group,) = settings(tmp_path)["config_groups"].values()
    ours, usual = QuantizationScheme(**group), preset_name_to_scheme({"fp8": "FP8_DYNAMIC"}.get(preset, preset), [])
    assert ours.weights == usual.weights
    assert (
        ours.input_activations is None
        if overrides
        else ours.input_activations.dynamic == usual.input_activations.dynamic
    )


def test_a_float32_model_is_written_whole_and_loads_in_bfloat16(tmp_path):
    model = calibrated(build(), "nvfp4")
    with pytest.warns(qat.QatWarning, match="only to bfloat16"):
        export(model, tmp_path)
    assert logits(load(tmp_path)).dtype == torch.bfloat16
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    wide.hf_quantizer.compressor.decompress_model(wide)
    assert torch.equal(logits(nn.Module.float(wide)), logits(model))


def test_layers_that_vllm_joins_share_their_tensor_scale(tmp_path):
    def scales(gain, folder):
        model = in_bfloat16(build())
        model.get_submodule(QUERY).weight.data *= gain
        stored = assert_round_trip(calibrated(model, "nvfp4"), tmp_path / folder)
        return {stored[f"{ATTENTION}.{name}_proj.weight_global_scale"].item() for name in "qkv"}

    assert len(scales(9, "near")) == 1
    with pytest.warns(qat.QatWarning, match="vLLM would misread"):
        assert len(scales(2.0**-16, "far")) > 1


def test_rules_mix_them_with_integers(tmp_path):
    parts = {"weight": INT8 | {"granularity": "channel"}, "input_activation": INT8 | {"granularity": "token"}}
    model = calibrated(build(), {"base": "fp8", "rules": [{"match": "*.down_proj", **parts}]}, "target=vllm")
    stored = assert_round_trip(model, tmp_path)
    assert stored[f"{QUERY}.weight"].dtype == torch.float8_e4m3fn
    assert stored["model.layers.0.mlp.down_proj.weight_packed"].dtype == torch.int32
    assert settings(tmp_path)["format"] == "mixed-precision"
    specs = qat.get_config({"base": "nvfp4", "rules": [{"match": "a", **parts}]}).resolve("a", "linear")
    assert (specs.weight.qmin, specs.weight.scale_dtype, specs.input_activation.stores_range) == (
        -128,
        "float32",
        False,
    )


@pytest.mark.parametrize("preset", ["fp8", "mxfp4"])
def test_experts_are_stored_one_by_one(tmp_path, preset):
    model = build("mixtral", num_local_experts=2, num_key_value_heads=1)
    stored = assert_round_trip(
        calibrated(model if preset == "fp8" else in_bfloat16(model), preset, "activation=null"), tmp_path
    )
    assert any(".experts.1." in name and name.endswith("weight_scale") for name in stored)


@pytest.mark.parametrize(
    ("config", "attention"),
    [
        ({"base": "fp8", "kv_cache": {"format": "e4m3"}, "target": "vllm"}, "sdpa"),
        ({"base": "w4g32", "kv_cache": {"bits": 8}}, "eager"),
        ({"kv_cache": {"format": "e4m3"}}, "sdpa"),
    ],
)
def test_the_kv_cache_is_quantized_as_the_loader_does(tmp_path, config, attention):
    model = build()
    model.set_attn_implementation(attention)
    calibrated(model, config)
    export(model, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=attention)
    assert torch.equal(logits(loaded), logits(model))
    assert {f"{ATTENTION}.k_scale", f"{ATTENTION}.v_scale"} < load_file(tmp_path / "model.safetensors").keys()
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(tokens(2)[:1], **options).logits for each in (model, loaded))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_the_cache_alone_leaves_queries_and_skipped_layers_in_float():
    model = calibrated(build(), {"kv_cache": {"bits": 8}, "rules": [{"match": "*.layers.1", "skip": True}]})
    assert list(qat.quantizers(model)) == [f"{ATTENTION}:attention.input1", f"{ATTENTION}:attention.input2"]


def test_a_cache_that_the_loader_would_not_quantize_is_not_written(tmp_path):
    model = calibrated(build(), {"kv_cache": {"bits": 8}, "rules": [{"match": "*.layers.1", "skip": True}]})
    with pytest.raises(qat.QatError, match=r"layers\.1\.self_attn\.k_scale"):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_gptq_beats_rounding_and_gains_by_searching_the_scales():
    def error(preset, *overrides):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(512, 8) @ torch.randn(8, 64) + torch.randn(512, 64)
        expected, config = model(x), qat.get_config(preset, overrides=["activation=null", *overrides])
        qat.calibrate(qat.prepare(model, config, (x,)), [x])
        if overrides:
            assert torch.equal(model.eval()(x), nn.functional.linear(x, *model.parameters()))
        return (model.eval()(x) - expected).square().mean()

    plain = "methods.compensate=true", "methods.compensate_ranges=false"
    assert error("nvfp4", "methods.compensate=true") < error("nvfp4", *plain) < 0.6 * error("nvfp4")
    assert error("mxfp4", *plain) < 0.6 * error("mxfp4")


def test_a_step_keeps_the_scales_that_rounding_has_searched_for():
    model, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(128, 64)
    config = qat.get_config("nvfp4", overrides=["methods.rounding=compensated"])
    expected = qat.calibrate(qat.prepare(model, config, (x,)), [x]).eval()(x)
    qat.step(model.train())
    assert torch.equal(model.eval()(x), expected)


def test_a_checkpoint_and_the_report_take_two_levels():
    model = calibrated(build(), "nvfp4", "kv_cache.format=e5m2")
    restored = qat.prepare(build(), "a8w8", {"input_ids": tokens(), "use_cache": False})
    restored.load_state_dict(model.state_dict())
    assert torch.equal(logits(restored.eval()), logits(model))

    report = qat.report(model, [{"input_ids": tokens(), "use_cache": False}])
    grids = {row["grid"]: row for row in report.sites if row["bits"]}
    assert set(grids) == {"e2m1 per 16, e4m3 scales", "e2m1 per 16, e4m3 scales, dynamic", "e5m2"}
    assert "weight.format=e4m3" in report.findings[-1]["overrides"]
    blocks = [row for name, row in grids.items() if "e2m1" in name]
    assert all(19 < row["sqnr"] < 22 and row["clipped"] == 0 for row in blocks)  # normal values give 20.4 dB


def test_averaged_scales_go_back_to_those_that_can_be_stored():
    model = calibrated(build(), "nvfp4")
    state = {key: value * 1.02 if key.endswith(".scale") else value for key, value in model.state_dict().items()}
    expected = logits(model)
    model.load_state_dict(state)
    assert torch.equal(logits(model), expected)


@pytest.mark.slow
def test_two_levels_compile_into_one_graph():
    model, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(4, 32)
    qat.calibrate(qat.prepare(model, "nvfp4", (x,)), [x])
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


@pytest.mark.parametrize(
    "target", ["arm", "litert", "llama_cpp", "mediatek", "openvino", "qualcomm", "tensorrt", "xnnpack"]
)
def test_a_target_without_them_refuses(target):
    for preset in PRESETS:
        with pytest.raises(ConfigError, match=f"'{target}' cannot run .*e[42]m[31]"):
            qat.get_config(preset, target=target, overrides=["activation=null"])
    with pytest.raises(ConfigError, match="cannot run a quantized KV cache"):
        qat.get_config("w4g32" if target == "llama_cpp" else "a8w8", target=target, overrides=["kv_cache.bits=8"])


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("nvfp4", ["weight.learned=true"], "learned cannot be combined"),
        ("nvfp4", ["weight.dynamic=true"], "dynamic is for activations"),
        ("nvfp4", ["input_activation.observer=histogram"], "observer must be minmax or moving_average"),
        ("nvfp4", ["input_activation.dynamic=false"], "dynamic=true"),
        ("nvfp4", ["weight.group_size=32", "target=vllm"], "cannot run weight.group_size=32"),
        ("w4g32", ["weight.scale_dtype=e8m0"], "one of the formats e4m3"),
        ("fp8", ["weight.format=e5m2", "target=vllm"], "cannot run weight in e5m2"),
        ("fp8", ["weight.format=int", "weight.bits=8", "target=vllm"], "weights in integers on inputs in e4m3"),
        ("fp8", ["kv_cache.bits=8", "target=vllm"], "cannot run kv_cache in integers"),
        ("fp8", ["kv_cache.observer=minmax"], "kv_cache has no grid"),
        ("fp8", ["kv_cache.bits=8", "kv_cache.granularity=token"], "must be 'tensor'"),
    ],
)
def test_what_cannot_work_is_refused(preset, overrides, message):
    with pytest.raises(ConfigError, match=message):
        qat.get_config(preset, overrides=overrides)


def test_the_name_follows_overrides():
    overrides = [], ["activation=null"], ["weight.format=e4m3"]
    assert [qat.get_config("nvfp4", overrides=each).name for each in overrides] == [
        "nvfp4",
        "nvfp4a16",
        "a4w8g16-e2m1-e4m3",
    ]


def test_what_a_model_or_a_file_lacks_is_refused_before_training():
    model, x = nn.Sequential(nn.Conv2d(32, 32, 1)), torch.randn(1, 32, 2, 32)
    with pytest.raises(ConfigError, match="runs neither"):
        qat.prepare(model, qat.get_config({"kv_cache": {"bits": 8}}), (x,))
    with pytest.raises(ConfigError, match="0:conv does not sum over that"):
        qat.prepare(model, qat.get_config({"base": "mxfp4", "rules": [{"op": "conv", "skip": False}]}), (x,))
    with pytest.raises(ConfigError, match=r"e5m2 .* which compressed-tensors lacks"):
        check_format(qat.get_config("fp8", overrides=["weight.format=e5m2"]), "compressed-tensors")
