import json
import logging

import datasets
import pyarrow.parquet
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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a [1].csv", "text,label\n" + "w1 w2 w3 w4,w9,\n" * 20),
        ("a.csv", "label;text\n" + "w9;w1 w2 w3 w4\n" * 20),
        ("a.TSV", "label\ttext\n" + "w9\tw1 w2 w3 w4\n" * 20),
        ("a.ndjson", '{"label": "w9", "text": "w1 w2 w3 w4"}\n' * 20),
    ],
    ids=range(4),
)
def test_a_table_gives_the_tokens_of_its_text_column(tmp_path, tokenizer, name, content):
    (tmp_path / name).write_text(content)
    splits = read(tmp_path / name, tokenizer)
    assert splits["train"] + splits["val"] + splits["test"] == ["w1", "w2", "w3", "w4", "</s>"] * 20


def test_a_parquet_file(tmp_path, tokenizer):
    path = tmp_path / "a [1].parquet"
    pyarrow.parquet.write_table(pyarrow.table({"id": range(40), "text": ["w1 w2 w3 w4", None] * 20}), path)
    assert read(path, tokenizer)["train"] == ["w1", "w2", "w3", "w4", "</s>"] * 16
    with pytest.raises(qat.ConfigError, match=r"one of \['id', 'text'\]"):
        read(path, tokenizer, column="body")
    with pytest.raises(qat.ConfigError, match="no plain text, but 0"):
        read(path, tokenizer, column="id")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(qat.ConfigError, match="as Parquet"):
        read(path, tokenizer)


def test_a_folder_of_tables_is_read_as_its_files_are_and_says_what_it_found(tmp_path, tokenizer, caplog):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.csv").write_text("Reviews\ntext;label\n" + "w1 w2;w9;\nNone;w9;\n;w9;\n" * 20)
    (folder / "test.csv").write_text("text\n" + "w7\n" * 5)
    (folder / "more.csv").write_text("text\nw8\n")
    with caplog.at_level(logging.INFO, "qat"), pytest.warns(qat.QatWarning, match=r"Skipped .*more\.csv: not named"):
        splits = read(folder, tokenizer)
    assert splits["train"] + splits["val"] == ["w1", "w2", "</s>", "<unk>", "</s>"] * 20
    assert caplog.messages == [
        f"Read {folder} (train): 40 rows with text in 'text', 1 skipped above the header, 20 skipped without text",
        f"Read {folder} (test): 5 rows with text in 'text'",
        "Sequences of 10 tokens: 9 train, 1 val, 1 test",
    ]


@pytest.mark.parametrize("max_tokens", [None, 100])
def test_a_card_decides_how_its_data_set_is_read(tmp_path, tokenizer, caplog, max_tokens):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.csv").write_text("w9:w1 w2 w3 w4\n" * 20)
    files = [{"split": split, "path": "a.csv"} for split in ("train", "unlabelled")]
    card = {"configs": [{"config_name": "default", "data_files": files, "sep": ":", "names": ["label", "text"]}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    with caplog.at_level(logging.INFO, "qat"):
        assert read(folder, tokenizer, max_tokens=max_tokens)["train"] == ["w1", "w2", "w3", "w4", "</s>"] * 16
    assert f"Skipped in {folder}: the splits unlabelled" in caplog.messages


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no text: it has no rows"),
        ("a.csv", "", "holds no text: it has no rows"),
        ("a.csv", "text,label\n", "holds no text: it has no rows"),
        ("a.csv", "text,label\n,yes\n", "its column 'text' is blank in every row"),
        ("a.jsonl", '{"text": ["w1"]}', r"holds no plain text, but \['w1'\]"),
        ("set [1]/train.csv", "text\nw1\n", r"set \[1\] for a pattern"),
    ],
    ids=range(6),
)
def test_a_table_without_text_names_the_cause(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(qat.ConfigError, match=message):
        read(tmp_path / name.partition("/")[0], tokenizer)
