import csv
import json
from collections import Counter

import pytest

import qat
from qat.tasks.text_files import read_rows

TEXTS = ["The cat sat, and slept.", 'She said "café"; twice', "None", "NA", "two\nlines\there", " 1984 ", "x" * 200_000]


def texts_in(path, notes=None):
    return [row["text"] for row in read_rows(path, "text", Counter() if notes is None else notes)]


def saved(folder, name, content):
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("suffix", "delimiter"), [("csv", ","), ("csv", ";"), ("csv", "\t"), ("csv", "|"), ("tsv", "\t")]
)
def test_a_spreadsheets_export_gives_its_texts_as_written(tmp_path, encoding, suffix, delimiter):
    with (path := tmp_path / f"a.{suffix}").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "score"), *((text, "1,5") for text in TEXTS)])
    assert texts_in(path) == TEXTS


@pytest.mark.parametrize(
    ("content", "texts", "notes"),
    [
        ("text,label\na,yes,\nb,no,,\n", ["a", "b"], {}),
        ("text,label,\na,yes,a note\n", ["a"], {}),
        (",text\n0,a\n", ["a"], {}),
        ("id,text\n1\n2,b\n", [None, "b"], {}),
        ('text\na, b; c\n\n  \n"d, e"\n', ["a, b; c", "d, e"], {}),
        ('id, Text \n1, "a, b"\n', ["a, b"], {}),
        ("Text,text\na,b\n", ["b"], {}),
        ("sep=;\nReviews\n\nid;text\n1;a\n", ["a"], {"skipped above the header": 2}),
        ("id,text\n1,a\nid,text\n2,text\n", ["a", "text"], {"skipped for repeating the header": 1}),
        ('id,text\n1,"Hi\n2,b\n3,"No" he said\n', ['"Hi', "b", '"No" he said'], {"with a stray quote": 2}),
        ('text,id\n"a, b" ,1\n', ["a, b "], {"with a stray quote": 1}),
    ],
)
def test_an_untidy_csv_file(tmp_path, content, texts, notes):
    assert texts_in(saved(tmp_path, "a.csv", content), found := Counter()) == texts
    assert +found == notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "write",
    [
        lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        lambda rows: "\n".join(json.dumps(row, indent=place % 2 or None) for place, row in enumerate(rows)),
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: json.dumps([row["text"] for row in rows]),
    ],
)
def test_json_in_any_layout(tmp_path, encoding, write):
    rows = [{"text": text, "mixed": [place] if place % 2 else text[:3]} for place, text in enumerate(TEXTS)]
    (tmp_path / "a.json").write_text(write(rows), encoding=encoding, newline="\r\n")
    assert texts_in(tmp_path / "a.json") == TEXTS


def test_nan_in_json_is_no_text(tmp_path):
    assert texts_in(saved(tmp_path, "a.jsonl", '{"text": NaN}\n{"text": "NaN"}\n')) == [None, "NaN"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",yes\nc, d,no\n', "line 4, has 3 cells, but its header has 2"),
        ("a.csv", "text,label,\nc, d,no,\n", "line 2, has 4 cells"),
        ("a.csv", "body;kind\na;text\n", r"no column 'text'. Set data.column to one of \['body', 'kind'\]"),
        ("a.tsv", "a\tyes\n", "add a first line that names the columns"),
        ("a.csv", "text,body\n1,a\n2.5,b\n", "no plain text, but numbers"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "not valid JSON at line 3"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(qat.ConfigError, match=message):
        texts_in(saved(tmp_path, name, content))


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("text\ncafé au lait\n", encoding="cp1252")
    with pytest.raises(qat.ConfigError, match="Save it as UTF-8"):
        texts_in(tmp_path / "a.csv")
