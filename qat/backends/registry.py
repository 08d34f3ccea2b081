"""Which backend is in use."""

import functools
import importlib.util
import warnings
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from qat.backends import torch_builtins
from qat.backends.grid import BlockSize
from qat.errors import ConfigError, QatError, QatWarning

_FUNCTIONS = ("quantize", "dequantize", "quantize_dequantize")
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Backend(Protocol):
    """A module or object with these three functions. `offset` is minus the zero point."""

    def quantize(
        self, input: Tensor, scale: Tensor, offset: Tensor, qmin: int, qmax: int, block_size: BlockSize = None
    ) -> Tensor: ...

    def dequantize(self, input: Tensor, scale: Tensor, offset: Tensor, block_size: BlockSize = None) -> Tensor: ...

    def quantize_dequantize(
        self,
        input: Tensor,
        scale: Tensor,
        offset: Tensor,
        qmin: int,
        qmax: int,
        block_size: BlockSize = None,
        zero_point_shift: float = 0.0,
    ) -> Tensor: ...


class _Auto:
    """The default: Triton for CUDA tensors if it is installed, the reference for all others."""

    name = "auto"

    def quantize(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _default_for(input).quantize(input, *args, **kwargs)

    def dequantize(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _default_for(input).dequantize(input, *args, **kwargs)

    def quantize_dequantize(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _default_for(input).quantize_dequantize(input, *args, **kwargs)


class _Selection:
    # Shared by all threads: autograd recomputes checkpointed code on threads of its own.
    name = "auto"


selection = _Selection()
_backends: dict[str, Any] = {"auto": _Auto(), "torch_builtins": torch_builtins}


def triton_backend() -> Backend:
    if not _HAS_TRITON:
        raise QatError("Triton is not installed. Install it, or call qat.set_backend('torch_builtins').")
    from qat.backends.triton import ops

    return cast(Backend, ops)


def cuda_has_triton() -> bool:
    """Whether `auto` gives CUDA tensors to Triton. If not, it says so once."""
    if not _HAS_TRITON and not torch.compiler.is_dynamo_compiling():
        _warn_no_triton()
    return _HAS_TRITON


@functools.cache
def _warn_no_triton() -> None:
    warnings.warn(
        "Triton is not installed, so the GPU runs the reference backend, which gives the same values more slowly. "
        "Install Triton for the fused kernels, or call qat.set_backend('torch_builtins') to silence this.",
        QatWarning,
        stacklevel=4,
    )


def _default_for(input: Tensor) -> Backend:
    return triton_backend() if input.is_cuda and cuda_has_triton() else cast(Backend, torch_builtins)


def _names() -> list[str]:
    return sorted([*_backends, "triton"])


def get_backend() -> Backend:
    """The current backend. The built-in ones have a `name`."""
    return triton_backend() if selection.name == "triton" else _backends[selection.name]


def backend_name(device: torch.device | str) -> str:
    """The name of the backend that now serves tensors on `device`."""
    if selection.name != "auto":
        return selection.name
    return "triton" if torch.device(device).type == "cuda" and cuda_has_triton() else "torch_builtins"


class set_backend:
    """Switch to the backend `name`: for good as a statement, or for the length of a `with` block."""

    def __init__(self, name: str) -> None:
        if name not in _names():
            raise ConfigError(f"Unknown backend {name!r}. The known ones are: {', '.join(_names())}.")
        if name == "triton":
            triton_backend()
        self._previous, selection.name = selection.name, name

    def __enter__(self) -> Backend:
        return get_backend()

    def __exit__(self, *exception: object) -> None:
        selection.name = self._previous


def add_backend(name: str, backend: Backend) -> None:
    """Register a module or object with `quantize`, `dequantize` and `quantize_dequantize` for `set_backend`."""
    if name in _names():
        raise ConfigError(f"A backend named {name!r} exists already. Choose another name.")
    missing = [function for function in _FUNCTIONS if not callable(getattr(backend, function, None))]
    if missing:
        raise ConfigError(f"The backend {name!r} lacks {', '.join(missing)}. It needs {', '.join(_FUNCTIONS)}.")
    _backends[name] = backend
