"""Compiling and launching kernels.

`kernel[grid](...)` binds and specializes every argument on every call, which takes longer than most of our kernels run.
A `Kernel` looks only at the arguments that can change the compiled code, and calls the compiled launcher itself.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from qat.errors import QatError

INTERPRETED = bool(triton.knobs.runtime.interpret)

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Kernel:
    """A Triton function with its constants fixed. The constants are its last parameters.

    The first `varying` arguments, a tensor first, get a compilation for each dtype and for being a multiple of 16 or
    not, which allows wide loads. The types of the other arguments must follow from those and from the constants.
    """

    def __init__(self, function: Any, varying: int, warps: int, constants: dict[str, Any]) -> None:
        self.function = function
        self.varying = varying
        self.warps = warps
        self.constants = constants
        self._tail = tuple(constants[name] for name in function.arg_names[len(function.arg_names) - len(constants) :])
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, *args: Any) -> None:
        if INTERPRETED:
            # NumPy carries out the arithmetic, and would warn of each NaN and overflow that a GPU passes on quietly.
            with np.errstate(all="ignore"):
                self.function[(programs,)](*args, **self.constants)
            return
        device = args[0].get_device()
        if device < 0:
            raise QatError(
                f"The triton backend needs CUDA tensors, but got one on {args[0].device}. "
                "Move the model, or call qat.set_backend('auto')."
            )
        if _several_devices() and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(programs, *args)
        key: list[Any] = [device]
        passed = [*args, *self._tail]
        for place in range(self.varying):
            value = args[place]
            if type(value) is not int:
                key.append(value.dtype)
                value = passed[place] = value.data_ptr()  # which spares the launcher a question to the driver
            key.append(not value & 15)
        try:
            run, stream, function, metadata, _ = self._compiled[tuple(key)]
        except KeyError:
            compiled = self.compile(args)
            # Reading `run` loads the binary, so it comes before `function`. The binary lives as long as `compiled`.
            run, stream = compiled.run, triton.runtime.driver.active.get_current_stream
            function, metadata = compiled.function, compiled.packed_metadata
            self._compiled[tuple(key)] = run, stream, function, metadata, compiled
        run(programs, 1, 1, stream(device), function, metadata, None, None, None, *passed)

    def compile(self, args: tuple[Any, ...], target: Any = None) -> Any:
        """Compile for arguments like `args`. With a `target`, this needs no GPU."""
        names = self.function.arg_names
        signature = dict(zip(names, map(_type, args), strict=False)) | dict.fromkeys(names[len(args) :], "constexpr")
        absent = {name: None for name, arg in zip(names, args, strict=False) if arg is None}
        values = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args[: self.varying]]
        aligned = {(i,): [["tt.divisibility", 16]] for i, value in enumerate(values) if value % 16 == 0}
        source = ASTSource(self.function, signature, self.constants | absent, aligned)
        # A fused multiply-add rounds once where the reference rounds twice.
        return triton.compile(source, target=target, options={"num_warps": self.warps, "enable_fp_fusion": False})


@functools.cache
def kernel(function: Any, varying: int, warps: int = 8, **constants: Any) -> Kernel:
    return Kernel(function, varying, warps, constants)


@functools.cache
def _several_devices() -> bool:
    return torch.cuda.device_count() > 1


def _type(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return _POINTERS[arg.dtype]
    if isinstance(arg, tuple):
        return tuple(map(_type, arg))
    return {int: "i64", float: "fp32", type(None): "constexpr"}[type(arg)]
