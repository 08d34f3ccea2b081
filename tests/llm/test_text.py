import json

import datasets
import pytest

import qat
from qat.tasks.text import TextData
from tests.llm.tiny import WORDS, counting_text, save_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(autouse=True)
def offline_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def read(source, tokenizer, **options):
    """The words of each split."""
    data = TextData(source, tokenizer, **{"sequence_length": 10, **options})
    data.setup()
    return {split: [WORDS[token] for token in rows.flatten()] for split, rows in data.sequences.items()}


def write_rows(path, texts, column="text"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return path


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")]
)
def test_a_file_is_split_in_order_without_overlap(tmp_path, tokenizer, encoding, newline):
    text = "é" + counting_text(20).removeprefix(counting_text(20).split()[0]) + "w1 w2"
    (tmp_path / "a.txt").write_text(text, encoding=encoding, newline=newline)
    words = text.split()
    expected = {"train": words[:160], "val": words[160:180], "test": words[180:200]}
    assert read(tmp_path / "a.txt", tokenizer, held_out=0.1) == expected


def test_a_test_file_stays_apart(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(counting_text(20))
    (tmp_path / "b.txt").write_text(counting_text(3, seed=1))
    splits = read(tmp_path / "a.txt", tokenizer, test=tmp_path / "b.txt")
    assert splits["test"] == counting_text(3, seed=1).split()
    assert splits["train"] + splits["val"] == counting_text(20).split()


def test_every_sequence_gets_the_start_token_that_the_tokenizer_asks_for(tmp_path):
    (tmp_path / "a.txt").write_text(counting_text(5))
    splits = read(tmp_path / "a.txt", save_tokenizer(tmp_path / "t", starts=True), sequence_length=11)
    assert splits["train"] == [word for line in counting_text(3).splitlines() for word in ["<s>", *line.split()]]


@pytest.mark.parametrize("max_tokens", [None, 30])
def test_a_data_set_brings_its_splits_and_ends_its_documents(tmp_path, tokenizer, max_tokens):
    write_rows(tmp_path / "set" / "train.jsonl", ["w1 w2 w3 w4", "", None] * 20)
    write_rows(tmp_path / "set" / "validation.jsonl", ["w7 w8\n"] * 5)
    splits = read(tmp_path / "set", tokenizer, max_tokens=max_tokens)
    assert splits["val"] == ["w7", "w8"] * 5
    assert splits["train"] + splits["test"] == ["w1", "w2", "w3", "w4", "</s>"] * (6 if max_tokens else 20)


def test_mistakes_name_the_way_out(tmp_path, tokenizer):
    (tmp_path / "short.txt").write_text("w1 w2")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_text("é " * 100, encoding="latin-1")
    (tmp_path / "broken.jsonl").write_text("{no")
    table = write_rows(tmp_path / "table.jsonl", ["w1"], column="body")
    for source, options, message in (
        ("missing.txt", {}, "there is no file missing.txt"),
        (tmp_path / "short.txt", {}, "too short .* lower data.sequence_length"),
        (tmp_path / "empty.txt", {}, "too short"),
        (tmp_path / "latin.txt", {}, "Save it as UTF-8"),
        (tmp_path / "broken.jsonl", {}, "cannot load .*broken.jsonl"),
        (table, {}, r"Set data.column to one of \['body'\]"),
        (table, {"sequence_length": 1}, "sequence_length must be"),
        (table, {"held_out": 5}, "held_out must be"),
    ):
        with pytest.raises(qat.ConfigError, match=message):
            read(source, tokenizer, **options)
