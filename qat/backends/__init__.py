"""The quantization arithmetic, and the backends that carry it out."""

from qat.backends.dispatch import dequantize, quantize, quantize_dequantize
from qat.backends.registry import Backend, add_backend, backend_name, get_backend, set_backend

__all__ = [
    "Backend",
    "add_backend",
    "backend_name",
    "dequantize",
    "get_backend",
    "quantize",
    "quantize_dequantize",
    "set_backend",
]
