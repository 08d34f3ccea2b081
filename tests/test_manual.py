"""Every code block of the README and the manual runs, and their links lead somewhere. `app/` runs the commands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import qat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def all_of(language):
    return [code for page in PAGES for _, code in blocks(page, language)]


def words(text):
    return " ".join(re.sub(r"[-+]?\d[\d.e+]*|-{2,}|\*", "", text).split())  # figures differ between machines


def test_no_block_is_of_a_kind_that_nothing_runs():
    assert {language for page in PAGES for language, _ in blocks(page)} == {"python", "sh", "yaml", "text"}


@pytest.mark.slow
def test_the_python_runs_and_prints_what_is_shown(tmp_path):
    # In a process of its own, since it registers ops and observers.
    pages = {f"page_{page.stem}": blocks(page, "python") for page in PAGES if blocks(page, "python")}
    for name, found in pages.items():
        (tmp_path / f"{name}.py").write_text("\n".join(code for _, code in found), encoding="utf-8")
    program = f"import {', '.join(pages)}; assert page_export.result.verification.max_steps <= 1"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert {"model.onnx", "report.html", "mixed.yaml", "quantized.ckpt"} <= {path.name for path in tmp_path.iterdir()}
    ((_, shown),) = blocks(ROOT / "docs/accuracy.md", "text")
    assert words(shown) in words(done.stdout.decode())


@pytest.mark.parametrize("text", all_of("yaml"), ids=lambda text: text.split()[1])
def test_the_yaml_loads(text, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(text)
    if "precisions:" in text:
        assert qat.get_config("a8w8", target=file).input_activation.qmax == 255
    else:
        assert len(qat.get_config(file).rules) > len(qat.get_config(text.split()[1]).rules)


def test_the_scripts_and_options_that_the_figures_name_exist():
    named = re.findall(r"`(?:python )?((?:experiments|examples)/\w+\.py)([^`]*)`", "".join(map(Path.read_text, PAGES)))
    assert len(named) > 10
    for script, rest in named:
        source = (ROOT / script).read_text(encoding="utf-8")
        assert [option for option in re.findall(r"--[\w-]+", rest) if f'"{option}"' not in source] == [], script


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
