"""The table of file formats. A format's module is imported only when it is used, since it needs optional packages."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Iterable
from importlib import util
from pathlib import Path
from typing import NamedTuple

from qat.config.values import normalize, suggest
from qat.errors import QatError
from qat.export.file_format import FileFormat


class Entry(NamedTuple):
    name: str
    suffix: str | None
    source: str  # module:class
    extra: str = ""  # that installs the packages
    packages: tuple[str, ...] = ()

    def open(self) -> FileFormat:
        require(self.packages, self.extra, f"The {self.name} format")
        return pkgutil.resolve_name(self.source)(self.name, self.suffix)


_ONNX = "onnx", ("onnx", "onnxscript", "onnxruntime")
_LLM = "llm", ("transformers", "compressed_tensors")
FORMATS = (
    Entry("onnx", ".onnx", "qat.export.onnx.qdq:Onnx", *_ONNX),
    Entry("pt2", ".pt2", "qat.export.executorch.pt2:Pt2"),
    Entry("pte", ".pte", "qat.export.executorch.pte:Pte", "executorch", ("executorch",)),
    Entry("encodings", ".encodings", "qat.export.onnx.encodings:Encodings", *_ONNX),
    Entry("tflite", ".tflite", "qat.export.litert.tflite:Tflite", "litert", ("litert_torch", "ai_edge_litert")),
    Entry("compressed-tensors", None, "qat.export.weights.compressed_tensors:CompressedTensors", *_LLM),
    Entry("gguf", ".gguf", "qat.export.weights.gguf:Gguf", "llm", ("transformers", "gguf")),
)


def require(packages: Iterable[str], extra: str, what: str) -> None:
    if missing := [package for package in packages if util.find_spec(package) is None]:
        raise QatError(f"{what} needs {', '.join(missing)}. Install it with: pip install 'lightning-qat[{extra}]'")


def by_name(name: str) -> FileFormat:
    for known in FORMATS:
        if normalize(known.name) == normalize(name).lstrip("."):
            return known.open()
    raise QatError(f"Unknown export format '{name}'. {suggest(str(name), [known.name for known in FORMATS])}")


def by_suffix(path: str | os.PathLike[str]) -> FileFormat:
    for known in FORMATS:
        if known.suffix == Path(path).suffix.lower():
            return known.open()
    suffixes = ", ".join(known.suffix for known in FORMATS if known.suffix)
    names = ", ".join(known.name for known in FORMATS)
    raise QatError(f"The suffix of '{path}' names no format. End it in one of {suffixes}, or give format= ({names}).")
