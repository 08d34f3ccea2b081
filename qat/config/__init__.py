"""Specs, precisions, targets and rules, and their validation."""

from qat.config.loading import get_config
from qat.config.methods import Methods
from qat.config.quant_config import QuantConfig
from qat.config.schema import OBSERVERS, OP_KINDS, OpSpecs, Point, Precision, Schedule, Spec
from qat.config.target import Target

__all__ = [
    "OBSERVERS",
    "OP_KINDS",
    "Methods",
    "OpSpecs",
    "Point",
    "Precision",
    "QuantConfig",
    "Schedule",
    "Spec",
    "Target",
    "get_config",
]
