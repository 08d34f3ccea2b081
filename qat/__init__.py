"""Quantization-aware training for unmodified PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qat import methods, observers
from qat.api import calibrate, prepare, remove, step
from qat.backends import add_backend, get_backend, set_backend
from qat.config import Precision, QuantConfig, get_config
from qat.emulate import emulate_int
from qat.errors import ConfigError, QatError, QatWarning
from qat.export import export
from qat.fake_quantize import FakeQuantize
from qat.intercept.registration import register_op
from qat.report import report
from qat.simulation.handles import disabled, quantizers
from qat.training.search import search_precision as _search_precision

if TYPE_CHECKING:
    from qat.callbacks import QuantizationAwareTraining
    from qat.checkpoint import QuantizedCheckpointMixin, load

# The function hides the package of the same name, so it carries that package's public names.
vars(export).update({name: getattr(import_module("qat.export"), name) for name in import_module("qat.export").__all__})

# The search calibrates and reads the report, both of which build on the methods.
vars(methods).update(search_precision=_search_precision, __all__=sorted([*methods.__all__, "search_precision"]))

# Lightning takes seconds to import, and a plain loop does not need it.
_LAZY = {
    "QuantizationAwareTraining": "qat.callbacks",
    "QuantizedCheckpointMixin": "qat.checkpoint",
    "load": "qat.checkpoint",
}
_LAZY_MODULES = ("callbacks", "capture", "integrations", "metrics", "tasks")

__all__ = [
    "ConfigError",
    "FakeQuantize",
    "Precision",
    "QatError",
    "QatWarning",
    "QuantConfig",
    "QuantizationAwareTraining",
    "QuantizedCheckpointMixin",
    "add_backend",
    "calibrate",
    "disabled",
    "emulate_int",
    "export",
    "get_backend",
    "get_config",
    "load",
    "methods",
    "observers",
    "prepare",
    "quantizers",
    "register_op",
    "remove",
    "report",
    "set_backend",
    "step",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name in _LAZY_MODULES:
        return import_module(f"qat.{name}")
    raise AttributeError(f"module 'qat' has no attribute {name!r}")
