import csv
import json
import logging

import pyarrow.parquet
import pytest
import torch

import qat
from qat.cli import main
from qat.tasks.language import CausalLM
from qat.tasks.text import TextData
from tests.llm import llama_cpp
from tests.llm.llama_cpp import TEMPLATE, needs_llama_cpp
from tests.llm.test_gguf import pretrained

MARKED = TEMPLATE.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '' }}",
)


def conversation(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


CHATS = [conversation("the cats", "sat on the mat", "and?", "naïve 猫"), conversation("THE END", "THE END")]


def write(path, chats):
    rows = [{"messages": chat} for chat in chats]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["messages"], *([json.dumps(chat)] for chat in chats)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(folder, chats, name="chats.jsonl", template=TEMPLATE, **options):
    tokenizer = llama_cpp.tokenizer("smollm")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    file = write(folder / name, chats)
    data = TextData(file, str(folder), val=file, test=file, **{"sequence_length": 100, **options})
    data.setup()
    return next(iter(data.val_dataloader())), tokenizer


@pytest.mark.parametrize(
    ("name", "template", "column"),
    [
        ("chats.jsonl", TEMPLATE, "text"),
        ("chats.jsonl", MARKED, "text"),
        ("chats.parquet", TEMPLATE, "text"),
        ("chats.csv", TEMPLATE, "messages"),
    ],
)
def test_the_labels_are_the_answers_and_their_ends(tmp_path, name, template, column):
    batch, tokenizer = read(tmp_path, CHATS, name, template, column=column)
    answers = [tokenizer.decode(row[row >= 0]) for row in batch["labels"]]
    assert answers == ["sat on the mat<|end|>naïve 猫<|end|>", "THE END<|end|>"]
    whole = tokenizer.apply_chat_template(CHATS[0])["input_ids"]
    assert batch["input_ids"][0].tolist() == whole[:-1]  # without the line break after the last answer


def test_the_loss_is_that_of_transformers_on_a_masked_batch(tmp_path):
    pretrained(tmp_path)[0].save_pretrained(tmp_path)
    (batch, _), task = read(tmp_path, CHATS), CausalLM(str(tmp_path))
    task.log = lambda *args, **kwargs: None
    expected = task.network(**batch, attention_mask=batch["input_ids"] > 0).loss
    torch.testing.assert_close(task.training_step(batch), expected)


def test_what_is_skipped_or_cut_is_counted(tmp_path, caplog):
    chats = [conversation("a", "b"), conversation("a"), conversation("x" * 50, "b"), conversation("a", "x" * 50)]
    with caplog.at_level(logging.INFO, "qat"):
        batch, _ = read(tmp_path, chats, sequence_length=30)
    assert batch["labels"].shape == (2, 30)
    assert "6 conversations, 3 of them cut short, 6 skipped without an answer in the first 30 tokens" in caplog.text


@pytest.mark.parametrize(
    ("chats", "template", "message"),
    [
        ([CHATS[0], [{"from": "human", "value": "a"}]], TEMPLATE, "row 2: a conversation is a list of"),
        ([conversation("a", 7)], TEMPLATE, "row 1: the content of a message is text, not 7"),
        ([conversation("a")], TEMPLATE, "has an answer of the assistant"),
        (CHATS, None, "has no chat template"),
        (CHATS, "{{ raise_exception('Roles must alternate') }}", "refuses this conversation: Roles must"),
        (CHATS, TEMPLATE.replace("m.content", "m.content[2:]"), "rewrites an answer"),
    ],
)
def test_mistakes_name_the_row_and_the_cause(tmp_path, chats, template, message):
    with pytest.raises(qat.ConfigError, match=message):
        read(tmp_path, chats, template=template)


@needs_llama_cpp
@pytest.mark.slow
def test_one_command_teaches_an_answer_that_llama_cpp_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = pretrained(tmp_path / "tiny")
    model.generation_config.eos_token_id = [2, 4]
    model.save_pretrained(tmp_path / "tiny")
    data = [f"data.source={write(tmp_path / 'chats.jsonl', CHATS * 20)}", "data.batch_size=2"]
    short = ["float.epochs=0", "float.lr=1e-2", "qat.steps=40", "precision.schedule.calibration_batches=2"]
    shipping = ["target=llama_cpp", "export=gguf", "hydra.run.dir=run"]
    main(["experiment=llm", "model.name=tiny", "trainer.accelerator=cpu", *data, *short, *shipping])
    tokens = llama_cpp.chat(tmp_path / "run/model.gguf", "the cats", limit=30)
    assert tokenizer.decode(tokens) == "<|turn|>user\nthe cats<|end|>\n<|turn|>assistant\nsat on the mat"
