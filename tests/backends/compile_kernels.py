"""Compiles each kernel for sm_90, with the arguments that real calls give it, and prints the PTX of each as JSON.

A process of its own, because the one that runs the tests may have loaded Triton as an interpreter.
"""

import json
import math

import torch
from triton.backends.compiler import GPUTarget

import qat
from qat.backends import fused, quantize_dequantize
from qat.backends.operands import Bias, Ranges, TensorScale
from qat.backends.tensor_lists import BiasList, WeightList, rows_of
from qat.backends.triton import kernels
from qat.backends.triton.checksums import checksums
from qat.backends.triton.launch import Kernel
from qat.config import Spec

SLOPES = {torch.int8: "slopes", torch.int16: "fine slopes"}


def main():
    found = {}

    def compile_only(kernel, programs, *args):
        family = kernel.function.__module__.rpartition(".")[2]
        slopes = [SLOPES[arg.dtype] for arg in args if getattr(arg, "dtype", None) in SLOPES]
        name = f"{family}.{kernel.function.__name__} {slopes[0] if slopes else kernel.constants.get('JOB', '')}"
        name += " across" * kernel.constants.get("STRIDED", False)
        name = f"{name.strip()} {kernel.constants.get('FORMAT', 'int')}".removesuffix(" int")
        name += f" {kernel.constants['MAPPING']}" if family == "floats" else ""
        found[name] = kernel.compile(args, GPUTarget("cuda", 90, 32)).asm["ptx"]

    Kernel.__call__ = compile_only
    qat.set_backend("triton")
    x = torch.zeros(64, 64, dtype=torch.bfloat16, requires_grad=True)
    scale = torch.ones(64, 2, requires_grad=True)
    ranges = Ranges(Spec(), *torch.ones(5, 64), torch.zeros(2, 64))
    weight = torch.zeros(64, 256, requires_grad=True)
    listed = WeightList(kernels, [rows_of(weight, (1, 256), 0, 0)] * 2, weight.dtype, weight.device)
    outputs = [
        quantize_dequantize(x, scale, scale, -8, 7, (1, 32)),
        fused.activation(kernels, x, ranges, 0, learner=scale),
        fused.activation(kernels, x, ranges, 0, (0.0, math.inf), observe=True),
        fused.activation(kernels, weight, ranges, 0, learner=scale),
        fused.dynamic(kernels, x, Spec(), 64) * 2,
        *listed.quantize([weight] * 2, ranges, ranges.scale, x.dtype, scale),
    ]
    with torch.autocast("cpu"):
        outputs.append(fused.activation(kernels, x, ranges, 0, (0.0, 6.0), learner=scale))
    sum(y.sum() for y in outputs).backward()
    kernels.observing(x.detach(), Ranges(Spec(), *torch.ones(5, 64, 2)), (1, 32))
    across = WeightList(kernels, [rows_of(weight, (32, 1), 0, -1)], weight.dtype, weight.device)
    across.quantize([weight], ranges, ranges.scale, x.dtype, scale)[0].sum().backward()
    across.observe([weight], ranges, ranges.scale)
    listed.observe([weight] * 2, ranges, ranges.scale)
    BiasList(kernels, [Bias(64, scale, 0, 1)], weight.dtype, weight.device).quantize([weight[0]], scale, x.dtype)
    fused.observe(x, *ranges[3:6], 0, torch.zeros(1, 2048))
    kernels.commit(ranges, *ranges[3:5], torch.zeros(64, dtype=torch.bool), ranges.scale, 0.05, False)
    checksums(torch.zeros(1, 2, dtype=torch.int64))
    for preset, width in (("fp8", 64), ("mxfp4", 32), ("nvfp4", 16)):
        spec = qat.get_config(preset).input_activation
        fused.dynamic(kernels, x, spec, width, stored=TensorScale(ranges, 0, True) if spec.is_two_level else None)
    floats = ranges._replace(spec=qat.get_config("nvfp4").weight)
    listed.quantize([weight] * 2, floats, ranges.scale, x.dtype, None)
    kernels.commit(floats, *ranges[3:5], torch.zeros(64, dtype=torch.bool), ranges.scale, None, True)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
