"""The table of formats. A format's module is imported only when it is used, since it needs optional packages."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from qat.config import QuantConfig, Spec
from qat.config.specs import PARTS
from qat.config.values import normalize, suggest
from qat.errors import QatError


@dataclass(frozen=True)
class Format:
    """Its module has `write`, and may have `check(config)`, `load(path)`, `layer_values(path, inputs)` and
    `float_layers(path)`.
    """

    name: str
    suffix: str | None
    module: str
    extra: str = ""
    packages: tuple[str, ...] = ()
    traced: bool = True  # if not, `write(model, path)` needs no example inputs
    dynamic_batch: bool = False  # by default
    timed: bool = False  # its runtime is one that people ship, so its speed means something

    def open(self) -> ModuleType:
        require(self.packages, self.extra, f"The {self.name} format")
        return import_module(f"qat.export.{self.module}")


_ONNX = ("onnx", "onnxscript", "onnxruntime")
FORMATS = (
    Format("onnx", ".onnx", "onnx_qdq", "onnx", _ONNX, dynamic_batch=True, timed=True),
    Format("pt2", ".pt2", "decomposed"),
    Format("pte", ".pte", "pte", "executorch", ("executorch",), timed=True),
    Format("encodings", ".encodings", "encodings", "onnx", _ONNX, dynamic_batch=True),
    Format("compressed-tensors", None, "compressed_tensors", "llm", ("transformers",), traced=False),
)


def require(packages: Iterable[str], extra: str, what: str) -> None:
    if missing := [package for package in packages if util.find_spec(package) is None]:
        raise QatError(f"{what} needs {', '.join(missing)}. Install it with: pip install 'lightning-qat[{extra}]'")


def by_name(name: str) -> Format:
    for known in FORMATS:
        if normalize(known.name) == normalize(name).lstrip("."):
            return known
    raise QatError(f"Unknown export format '{name}'. {suggest(str(name), [known.name for known in FORMATS])}")


def by_suffix(path: str | os.PathLike[str]) -> Format:
    for known in FORMATS:
        if known.suffix == Path(path).suffix.lower():
            return known
    suffixes = ", ".join(known.suffix for known in FORMATS if known.suffix)
    names = ", ".join(known.name for known in FORMATS)
    raise QatError(f"The suffix of '{path}' names no format. End it in one of {suffixes}, or give format= ({names}).")


def all_specs(config: QuantConfig) -> Iterator[tuple[str, Spec]]:
    """Each part's spec at the top level, and under each rule."""
    for specs in config.variants():
        for part in PARTS:
            if (spec := getattr(specs, part)) is not None:
                yield part, spec
