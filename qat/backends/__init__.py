"""The quantization arithmetic, and the backends that carry it out."""

from qat.backends import k_quants as k_quants
from qat.backends.dispatch import dequantize, quantize, quantize_dequantize
from qat.backends.registry import add_backend as add_backend
from qat.backends.registry import backend_name as backend_name
from qat.backends.registry import get_backend as get_backend
from qat.backends.registry import set_backend as set_backend

__all__ = ["dequantize", "quantize", "quantize_dequantize"]
