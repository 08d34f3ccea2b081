"""For MkDocs: the README is the site's first page, and the reference goes on with the docstring of each public name."""

from collections.abc import Iterator
from importlib import import_module
from inspect import ismodule
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

# The modules whose public names are those of their `__all__`, and then the others'.
_LISTED = ("qat", "qat.methods", "qat.export", "qat.observers", "qat.metrics")
_NAMED = {
    "qat.integrations.transformers": ["QuantizationAwareTraining"],
    "qat.capture": ["enable", "disable"],
    "qat.backends": ["quantize", "dequantize", "quantize_dequantize"],
    "qat.config": ["Spec"],
    "qat.tasks.lora": ["add_lora"],
}
_RETURNED = ("qat.simulation.handles.QuantizerHandle", "qat.report.api.Report")


def _entries() -> Iterator[str]:
    for module, names in ({module: import_module(module).__all__ for module in _LISTED} | _NAMED).items():
        yield f"## `{module}`"
        found = (getattr(import_module(module), name) for name in names)
        yield from (f"::: {own.__module__}.{own.__name__}" for own in found if not ismodule(own))
    yield "## What they return"
    yield from (f"::: {name}" for name in _RETURNED)


def on_files(files: Files, config: Any) -> Files:
    readme = (Path(config.config_file_path).parent / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return "\n\n".join([markdown, *dict.fromkeys(_entries())]) if page.file.src_uri == "reference.md" else markdown
