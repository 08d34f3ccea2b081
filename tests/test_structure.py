"""The layout that docs/architecture.md describes, and the names that the manual uses."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "qat").rglob("*.py")
}


def imported(path):
    """Every module that a file imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


IMPORTS = {module: set(imported(path)) for module, path in FILES.items()}


def test_each_layer_imports_only_from_those_before_it():
    table = ARCHITECTURE.partition("## Layout")[2].partition("\n## ")[0]
    cells = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    layers = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(cells))
    rank = {module: layers.index(f"{module}.__init__".split(".")[1]) for module in FILES}
    assert len(set(rank.values())) == len(layers)
    upward = {(a, b) for a in FILES for b in IMPORTS[a] if b in FILES and rank[b] > rank[a]}
    assert upward == {("qat.tasks.sweep", "qat.app.sweep_listener")}  # the path that saved configs name


def test_no_modules_import_each_other_in_a_circle():
    order = list(TopologicalSorter(IMPORTS).static_order())
    assert set(FILES) <= set(order)


def reached(module):
    return {module}.union(*map(reached, IMPORTS.get(module, ())))


def test_the_planner_imports_no_tensor_code():
    found = set().union(*(reached(module) for module in FILES if module.startswith("qat.planning.")))
    assert "qat.config.schema" in found
    assert not {module.split(".")[0] for module in found} & {"torch", "numpy", "triton"}


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", ARCHITECTURE)
    assert len(named) > 20
    assert [name for name in named if not (ROOT / "qat" / name).exists() and not (ROOT / name).exists()] == []


# File names, and keys of the app's configs.
NOT_PYTHON = re.compile(r"qat\.(ckpt|json|safetensors|epochs|lr|steps)$")


@pytest.mark.slow
def test_every_documented_name_resolves_after_importing_qat():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "conf").rglob("*.yaml")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    names = {name for name in re.findall(r"(?<![\w./-])qat(?:\.[A-Za-z_]\w*)+", text) if not NOT_PYTHON.match(name)}
    assert {"qat.capture", "qat.metrics", "qat.tasks.lora.add_lora"} <= names
    for name in ("qat.export.load_runner, qat.capture.enable, qat.tasks.lora.add_lora", "\n".join(sorted(names))):
        result = subprocess.run([sys.executable, "-c", f"import qat\n{name}"], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-500:]
