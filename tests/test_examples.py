"""Each script in `examples/` runs to its file, on a tiny model from a folder."""

import json
import runpy
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from qat.export import load_runner
from tests.llm import llama_cpp
from tests.llm.tiny import WORDS, build, counting_text, save_tokenizer

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run


@pytest.fixture
def photos(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((32, 32)).save(tmp_path / f"{number}.{['jpg', 'JPEG', 'png'][number % 3]}")
    return tmp_path


def test_image_classifier(run, photos):
    import timm

    sizes = {"layers": [1, 0, 0, 1]}
    save_file(timm.create_model("test_resnet", **sizes).state_dict(), "model.safetensors")
    settings = {"architecture": "test_resnet", "model_args": sizes, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    Path("config.json").write_text(json.dumps(settings))
    found = run("image_classifier", photos, "--model", f"local-dir:{photos}", "--steps", 2)
    assert torch.equal(found["from_file"], found["network"](found["held_out"]).argmax(1))


def test_detector(run, photos):
    config = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=3, **SIZES)
    transformers.YolosForObjectDetection(config).save_pretrained("tiny")
    transformers.DetrImageProcessor().save_pretrained("tiny")
    found = run("detector", photos, "--model", "tiny", "--size", 32)
    torch.testing.assert_close(found["own_boxes"], found["boxes"], rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["image_classifier", "detector", "text_encoder"])
def test_too_little_data_is_named(run, name, capsys):
    Path("few").write_text("One sentence.") if name == "text_encoder" else Path("few").mkdir()
    with pytest.raises(SystemExit):
        run(name, "few")
    assert "few holds" in capsys.readouterr().err


def test_text_encoder(run):
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SIZES)).save_pretrained("tiny")
    transformers.AutoTokenizer.from_pretrained(save_tokenizer("tiny"), pad_token="<unk>").save_pretrained("tiny")
    Path("lines.txt").write_text("w1 w2\n" + counting_text(63))
    found = run("text_encoder", "lines.txt", "--model", "tiny", "--max-loss", 0.001)
    assert found["found"].bits and torch.cosine_similarity(found["from_file"], found["in_float"]).mean() > 0.998
    assert load_runner("encoder.onnx")(*torch.ones(2, 1, 5, dtype=torch.int64))[0].shape == (1, 16)


def test_streaming_audio(run):
    found = run("streaming_audio", "--steps", 40)
    noisy, clean, streamed = (found[name] for name in ("noisy", "clean", "streamed"))
    assert (streamed - clean).norm() < 0.7 * (noisy - clean).norm()
    with torch.no_grad():  # training mode takes the clip whole, so a state that was lost between chunks would show
        torch.testing.assert_close(streamed, found["model"].train()(noisy), rtol=0, atol=0.05)


def test_language_model(run):
    build(vocab_size=352, num_hidden_layers=1).save_pretrained("tiny")
    llama_cpp.tokenizer("smollm").save_pretrained("tiny")
    Path("corpus.txt").write_text(llama_cpp.TEXT * 20, encoding="utf-8")
    run("language_model", "corpus.txt", "--model", "tiny", "--length", 8, "--steps", 2)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["token_embd.weight"]) == ("Q4_0", "Q8_0")
