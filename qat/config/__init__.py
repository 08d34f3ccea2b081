"""Specs, precisions, targets and rules, and their validation."""

from qat.config.loading import get_config as get_config
from qat.config.methods import Methods as Methods
from qat.config.op_kinds import OP_KINDS as OP_KINDS
from qat.config.quant_config import QuantConfig as QuantConfig
from qat.config.schema import OBSERVERS as OBSERVERS
from qat.config.schema import OpSpecs as OpSpecs
from qat.config.schema import Point as Point
from qat.config.schema import Precision as Precision
from qat.config.schema import Schedule as Schedule
from qat.config.schema import Spec
from qat.config.target import Target as Target

__all__ = ["Spec"]
