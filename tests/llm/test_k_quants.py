"""Q4_K, against the `gguf` package and llama.cpp."""

import copy

import gguf
import pytest
import torch
from torch import nn

import qat
from qat.backends.formats import format_of
from qat.export import check_format
from tests.llm import llama_cpp
from tests.llm.llama_cpp import TEXT, needs_llama_cpp
from tests.llm.test_gguf import for_llama_cpp, pretrained, stored, train, values
from tests.llm.test_presets import NEAREST

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")

Q4_K = "weight.format=q4_k"
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "tie_word_embeddings": True}


def layer(*overrides):
    torch.manual_seed(0)
    model, x = nn.Linear(512, 24, bias=False), torch.randn(64, 512)
    nn.init.normal_(model.weight, std=0.05)
    return qat.calibrate(qat.prepare(model.eval(), qat.get_config("w4g32", overrides=overrides), x), [x])


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[NEAREST], ["methods.compensate=true"]])
def test_the_file_holds_the_trained_values(tmp_path, overrides):
    model, _ = pretrained(tmp_path, options=WIDE)
    down = model.model.layers[0].mlp.down_proj
    with torch.no_grad():  # rows of zeros, of one sign, with one huge weight, and too small for a normal float16
        down.weight[0], down.weight[1], down.weight[2, 40] = 0, down.weight[1].abs(), 30
        down.weight[3] *= 1e-4
    qat.export(train(for_llama_cpp(model, Q4_K, *overrides)), tmp_path / "model.gguf")
    tensors = stored(tmp_path / "model.gguf")
    found = tensors["blk.0.ffn_down.weight"]
    assert (found.tensor_type.name, tensors["token_embd.weight"].tensor_type.name) == ("Q4_K", "Q8_0")
    assert found.n_bytes == down.weight.numel() * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_0][1] // 32
    with torch.no_grad():
        simulated = down(torch.eye(512)).T
    assert ((values(found) - simulated).abs() <= 1e-6 * simulated.abs().amax(1, keepdim=True)).all()


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_predicts_as_the_simulation_does(tmp_path):
    model, _ = pretrained(tmp_path, options=WIDE)
    qat.export(for_llama_cpp(model, Q4_K, NEAREST), tmp_path / "model.gguf")
    ids, logits = llama_cpp.predict(tmp_path / "model.gguf", TEXT)
    with torch.no_grad():
        simulated = model(torch.tensor([ids])).logits[0, -1]
        with qat.disabled(model):
            in_float = model(torch.tensor([ids])).logits[0, -1]
    assert (logits - simulated).norm() < 0.25 * (in_float - simulated).norm()


def test_it_rounds_more_finely_than_q4_0_and_passes_gradients_straight_through():
    models = layer(Q4_K, NEAREST), layer(NEAREST)
    ours, theirs = ((model(torch.eye(512)).T - model.weight).square().mean() for model in models)
    assert ours < 0.85 * theirs
    models[0].train()(torch.eye(512)).sum().backward()
    assert set(models[0].weight.grad.unique().tolist()) <= {0, 1} and models[0].weight.grad.mean() > 0.95


def test_a_stored_grid_stays_as_it_is():
    numbers = format_of(qat.get_config("w4g32", overrides=[Q4_K]).weight)
    size = torch.logspace(-9, 4, 4000).repeat_interleave(8)
    scale, zero_point = numbers.qparams(-torch.rand(32000) * size, torch.rand(32000) * size)
    again, offset = numbers.storable_grid(scale, -zero_point)
    assert torch.equal(again, scale) and torch.equal(offset, -zero_point) and zero_point.frac().any()


def test_a_checkpoint_keeps_the_fractional_offsets():
    model, x = layer(Q4_K), torch.randn(4, 512)
    loaded = qat.load(nn.Linear(512, 24, bias=False), copy.deepcopy(model.state_dict())).eval()
    assert torch.equal(loaded(x), model(x))


def test_what_it_cannot_hold_is_refused():
    with pytest.raises(qat.ConfigError, match=r"multiple of 256 inputs, and weight has the shape \(8, 576\)"):
        qat.prepare(nn.Linear(576, 8), qat.get_config("w4g32", overrides=[Q4_K]), torch.randn(2, 576))
    for setting in ("weight.learned=true", "weight.group_size=64"):
        with pytest.raises(qat.ConfigError, match="format 'q4_k' has"):
            qat.get_config("w4g32", overrides=[Q4_K, setting])
    for name in ("onnx", "pt2", "compressed-tensors"):
        with pytest.raises(qat.ConfigError, match="q4_k"):
            check_format(qat.get_config("w4g32", overrides=[Q4_K]), name)
