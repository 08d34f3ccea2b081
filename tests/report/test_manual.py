import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "report.md"


def test_the_examples_run_and_print_what_the_manual_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(\w+)\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(code for language, code in blocks if language == "python"), {})
    (shown,) = (text for language, text in blocks if language == "text")

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.e+]*", "N", text).split())  # figures differ between releases of torch

    assert words(shown) in words(capsys.readouterr().out)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "report.csv"}
