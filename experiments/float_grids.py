"""What the floating-point grids cost in time. `language.py` has their perplexities. Needs torchao and a GPU.

python experiments/float_grids.py kernels step
"""

import argparse
import importlib.util
from collections.abc import Iterator
from functools import partial

import speed_kernels
import speed_steps
import torch
from language import add_torchao
from speed_models import WORKLOADS, Quantized, ours
from speed_report import table
from torch import Tensor, nn

import qat
from qat.backends import fused
from qat.backends.formats import format_of
from qat.backends.operands import Ranges, TensorScale
from qat.observers.mapping import block_extrema

PRESETS = ("fp8", "mxfp8", "mxfp4", "nvfp4")


def kernel_shares(elements: int, rounds: int) -> Iterator[list[str]]:
    """Of a copy's speed, in bfloat16. An input's pass also finds the scales and writes the mask for its gradient."""
    x = torch.randn(elements // speed_kernels.WIDTH, speed_kernels.WIDTH, device="cuda", dtype=torch.bfloat16)
    y, kernels = torch.empty_like(x), fused.kernels_for(x)
    copy = speed_kernels.milliseconds(partial(y.copy_, x), tuple, rounds)
    for preset in PRESETS:
        config = qat.get_config(preset)
        spec, numbers = config.input_activation, format_of(config.weight)
        width = spec.group_size or speed_kernels.WIDTH
        ranges = Ranges(spec, *torch.tensor([[2.0**-8], [0], [0], [0], [0]], device="cuda"))
        stored = TensorScale(ranges, 0, True) if spec.is_two_level else None
        grid = numbers.qparams(*block_extrema(x, (1, width)))[0], x.new_zeros(()), (1, width)
        cases = (
            (partial(kernels.dynamic, x, y, spec, width, stored), partial(speed_kernels.forget, ranges)),
            (partial(kernels.dynamic, x, y, spec, width, stored and stored._replace(observe=False)), tuple),
            (partial(numbers.quantize_dequantize, x, *grid), tuple),
        )
        yield [preset, *(f"{100 * copy / speed_kernels.milliseconds(*case, rounds):.0f}" for case in cases)]


def _in_torchao(model: nn.Module, x: Tensor, _: str) -> Quantized:
    add_torchao(model, "nvfp4")
    for layer in model.modules():
        if hasattr(layer, "weight_config"):  # it insists that its result has its input's dtype, also under autocast
            layer.register_forward_pre_hook(lambda _, args: (args[0].to(torch.get_autocast_dtype("cuda")),))
    return Quantized(model, 0)


def _in_modelopt(model: nn.Module, x: Tensor, _: str) -> Quantized:
    import modelopt.torch.quantization as mtq

    return Quantized(mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda quantized: quantized(x)), 0)


def step_times(name: str, rounds: int, profile: bool) -> Iterator[str]:
    workload = WORKLOADS[name]
    x, steps = workload.batch(), {}
    tools = {"float": None, "qat": lambda model, x, _: ours(model, x, "nvfp4"), "torchao": _in_torchao}
    tools |= {"ModelOpt": _in_modelopt} if importlib.util.find_spec("modelopt") else {}
    for tool, quantize in tools.items():
        try:
            contender = speed_steps.Contender(workload, quantize, x)
        except Exception as error:  # a rival's failure is a result too
            yield f"{name}, {tool}: {speed_steps.reason(error)['error']}"
            continue
        contender.is_ours, steps[tool] = tool == "qat", partial(contender.step, x)
    yield from speed_steps._lines(name, speed_steps.interleaved(steps, rounds, workload.device))
    yield from speed_steps._device_profile(steps["qat"]) if profile else ()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["kernels", "step"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", choices=WORKLOADS, default="Llama")
    parser.add_argument("--profile", action="store_true", help="list the GPU kernels that take most of our step")
    options = parser.parse_args()
    if "kernels" in options.parts:
        heads = ["% of a copy", "input, training", "input, eval", "with stored scales"]
        print(table(heads, list(kernel_shares(2**29, options.rounds))), flush=True)
    for line in step_times(options.workload, options.rounds, options.profile) if "step" in options.parts else ():
        print(line, flush=True)


if __name__ == "__main__":
    main()
