"""The commands of the README and the manual run."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from qat.cli import main
from tests.app.running import SHORT, train
from tests.llm import llama_cpp
from tests.llm.tiny import build
from tests.test_manual import PAGES, all_of, words


def commands():
    for line in "".join(all_of("sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "qat-train":
            yield arguments
        elif [program, *arguments] != ["make", "test"]:  # which is running
            assert (program, arguments[0]) == ("make", "train")
            yield arguments[1].removeprefix("ARGS=").split()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", list(commands()), ids=" ".join)
def test_the_commands_run(arguments, tmp_path, capsys):
    """For a few steps, and with tiny models in place of pretrained ones."""
    line, short = " ".join(arguments), [word for word in SHORT if not word.startswith(("model=", "export=", "data."))]
    if "data.root=photos" in line:
        for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)):
            Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.jpg")
        short = [word for word in short if "experiment=" not in line or not word.startswith("float.")]
        save_file(timm.create_model("test_resnet", layers=[1, 0, 0, 1]).state_dict(), "model.safetensors")
        head = {"classifier": "fc", "num_classes": 1000}
        settings = {"architecture": "test_resnet", "model_args": {"layers": [1, 0, 0, 1]}, "pretrained_cfg": head}
        Path("config.json").write_text(json.dumps(settings))
        short += [f"model.name='local-dir:{tmp_path}'", "data.image_size=32", "data.num_workers=0"]
    elif "data.source=corpus.txt" in line:
        name = re.search(r"model\.name=(\S+)", line)[1]
        build(vocab_size=352, num_hidden_layers=1).save_pretrained(name)
        llama_cpp.tokenizer("smollm").save_pretrained(name)
        Path("corpus.txt").write_text(llama_cpp.TEXT * 40, encoding="utf-8")
        Path("model.gguf").write_text("another model, which must not be read in place of the run's")
        short = [*(word for word in short if not word.startswith("float.")), "data.sequence_length=8"]
    elif "from_run=" in line:
        train(*SHORT, folder="outputs/DATE/TIME")
        short = []
    else:
        short.append("model=depthwise")
    main([*arguments, *short])
    assert [*tmp_path.rglob("model.onnx"), *tmp_path.glob("*/**/model.gguf"), *tmp_path.rglob("qat.json")]
    printed = words(capsys.readouterr().out)
    assert "export=gguf" not in line or "gguf in transformers" in printed
    for before, shown in re.findall(r"```sh\n([^`]*)```[^`]*```text\n([^`]*)```", PAGES[0].read_text(encoding="utf-8")):
        assert before != f"qat-train {line}\n" or words(shown) in printed
