"""The figures of docs/floating-point.md: what the floating-point grids cost in time, and in perplexity.

    python experiments/float_grids.py kernels
    python experiments/float_grids.py step
    python experiments/float_grids.py accuracy --text valid.txt --test test.txt

Accuracy follows language.py: the same batches for the same steps, and settings chosen on held-out text. Needs torchao,
and a GPU unless the sizes are small.
"""

import argparse
import importlib.util
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import language
import speed_kernels
import speed_steps
import torch
from language import Run, Runner
from speed_models import WORKLOADS, Quantized, ours
from speed_report import table
from torch import Tensor, nn

import qat
from qat.backends import fused
from qat.backends.formats import format_of
from qat.backends.operands import Ranges, TensorScale
from qat.observers.mapping import block_extrema

PRESETS = ("fp8", "mxfp8", "mxfp4", "nvfp4")
ROUNDED = "rounded to min-max ranges"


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


def add_torchao(network: nn.Module, precision: str) -> None:
    """torchao's QAT on the same layers. Its NVFP4 product needs a Blackwell GPU, so here it is a float one."""
    from torchao.prototype.qat import mx, nvfp4
    from torchao.quantization import quantize_
    from torchao.quantization.qat import QATConfig

    def product(x: Any, weight: Any, op: None, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x.dequantize(x.orig_dtype), weight.t().dequantize(weight.orig_dtype), bias)

    mock.patch.object(nvfp4, "_addmm_nvfp4_dispatch", product).start()
    grid = nvfp4.NVFP4FakeQuantizeConfig() if precision == "nvfp4" else mx.MXFakeQuantizeConfig(torch.float4_e2m1fn_x2)
    quantize_(
        network,
        QATConfig(activation_config=grid, weight_config=grid, step="prepare"),
        filter_fn=lambda module, path: isinstance(module, nn.Linear) and not path.endswith("lm_head"),
    )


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
    nearest: Any = qat.get_config("nvfp4", overrides=["methods.rounding=nearest"])  # whose scales follow in each step
    tools = {"float": None, "qat": lambda model, x, _: ours(model, x, nearest), "torchao": _in_torchao}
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


def start_worker() -> None:
    language.add_torchao, language.CALIBRATIONS = add_torchao, {ROUNDED: ("methods.rounding=nearest",)}


def accuracy(runner: Runner, rates: Sequence[float], runs: Sequence[str], seeds: Sequence[int]) -> str:
    """Each of `runs` is a tool, a precision and any overrides. Seed 0 is scored on held-out text."""
    control = language.best_float(runner, rates)
    rows = {text: Run(text.split()[0], control.lr, 0, text.split()[1], tuple(text.split()[2:])) for text in runs}
    control = replace(control, rounded_to=tuple(dict.fromkeys(run.precision for run in rows.values())))
    runner.finish(replace(run, seed=seed) for seed in seeds for run in (control, *rows.values()))

    def mean(run: Run, measured: str = "trained") -> float:
        found = [runner.done.get(runner.key(replace(run, seed=seed)), {}) for seed in seeds]
        return sum(scores.get(measured, torch.nan) for scores in found) / len(found)

    floats, lines = mean(control), []
    for precision in control.rounded_to:
        rounded = mean(control, f"{ROUNDED} {precision}")
        found = {text: mean(run) for text, run in rows.items() if run.precision == precision}
        for text, value in {f"float, rounded to {precision}": rounded, **found}.items():
            shares = f"{100 * (value / floats - 1):.1f}", f"{100 * (rounded - value) / (rounded - floats):.0f}"
            lines.append([text, f"{value:.2f}", *shares])
    return table(["run", "perplexity", "above float, %", "won back, %"], [["float", f"{floats:.2f}", "", ""], *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["kernels", "step", "accuracy"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", choices=WORKLOADS, default="Llama")
    parser.add_argument("--profile", action="store_true", help="list the GPU kernels that take most of our step")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", help="the text file to train and to choose settings on")
    parser.add_argument("--test", help="the text file to measure on")
    default = ["qat fp8", *(f"{tool} {precision}" for precision in ("nvfp4", "mxfp4") for tool in ("qat", "torchao"))]
    parser.add_argument("--runs", nargs="+", default=default, help="as in 'qat nvfp4 methods.rotate=true'")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="0 scores on held-out text")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4], help="all take float's best one")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--sequence-length", type=int, default=256)
    parser.add_argument("--scored", type=int, help="score on so many random sequences, not on all")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--results", type=Path, default=Path("outputs/float_grids.jsonl"))
    options = parser.parse_args()
    if "accuracy" in options.parts and not all(text and Path(text).is_file() for text in (options.text, options.test)):
        parser.error("accuracy needs the files --text and --test")

    if "kernels" in options.parts:
        heads = ["% of a copy", "input, training", "input, eval", "with stored scales"]
        print(table(heads, list(kernel_shares(2**29, options.rounds))), flush=True)
    for line in step_times(options.workload, options.rounds, options.profile) if "step" in options.parts else ():
        print(line, flush=True)
    if "accuracy" in options.parts:
        sizes = options.steps, options.batch_size, options.sequence_length, options.scored
        setup = language.Setup(options.model, options.text, options.test, *sizes, "auto")
        options.results.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), start_worker) as pool:
            print(accuracy(Runner(setup, options.results, pool), options.rates, options.runs, options.seeds))


if __name__ == "__main__":
    main()
