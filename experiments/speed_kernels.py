"""The kernel rows of speed_steps.py: each kernel's speed as a share of a device copy's."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from speed_models import PEERS, WORKLOADS
from speed_report import table

import qat
from qat.backends import fused, quantize_dequantize
from qat.backends.operands import RELU, Ranges
from qat.config import Spec
from qat.simulation.core import simulation_of

WIDTH = 4096
_DTYPES = ("float32", "bfloat16", "float16")
_IN_COPIES = {
    "histogram": ("histogram", ("normal", "after ReLU")),
    "masking": ("observing and saving a mask", ("plain", "ReLU")),
    "zeroing": ("zeroing clamped gradients", ("none", "1%", "half")),
}
Case = tuple[str, float, Callable[[], Any], Callable[[], Any]]  # name, copies that it is due, what to time, set-up


def milliseconds(run: Callable[[], Any], reset: Callable[[], Any], repeats: int) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats + 1)]
    ballast = torch.empty(2**28, device="cuda")
    for start, end in events:
        reset()
        for _ in range(16):  # keeps the device busy while the host launches what is to be timed
            ballast.neg_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[1:])


def forget(ranges: Ranges) -> None:
    ranges.pending_min.fill_(math.inf)
    ranges.pending_max.fill_(-math.inf)


def _cases(x: torch.Tensor, block: tuple[int, int] | None, peers: bool) -> Iterator[Case]:
    shape = () if block is None else (len(x), WIDTH // block[1])
    scale, offset = torch.rand(shape, device="cuda") * 0.01 + 0.02, torch.full(shape, 3.0, device="cuda")
    ranges = Ranges(Spec(), scale, offset, *torch.zeros(3, *shape, device="cuda"))
    leaves = x.detach().requires_grad_(), scale.detach().requires_grad_()
    kernels, grad = fused.kernels_for(x), x.flip(0)

    def observing() -> Any:
        return kernels.observing(x, ranges, block) if block else fused.activation(kernels, x, ranges, 0, observe=True)

    functions = {"": quantize_dequantize}
    if peers and "AIMET" in PEERS:
        from aimet_torch.quantization import affine, set_backend

        set_backend("triton")
        functions[", AIMET"] = lambda *operands: affine.quantize_dequantize(*operands[:5], block_size=operands[5])
    yield "observing", 1, observing, partial(forget, ranges)
    for tool, f in functions.items():
        yield f"forward{tool}", 1, lambda f=f: f(x, scale, offset, -128, 127, block), tuple
        yield (
            f"both{tool}",
            2.5,
            lambda f=f: torch.autograd.grad(f(*leaves, offset, -128, 127, block), leaves, grad),
            tuple,
        )


def _activation_cases(x: torch.Tensor) -> Iterator[tuple[str, str, Callable[[], Any], Callable[[], Any]]]:
    """What a step does to an observed activation: the job, its case, what to time, set-up. `x` is standard normal."""
    kernels, y = fused.kernels_for(x), torch.empty_like(x)
    ranges = Ranges(Spec(), *torch.zeros(5, device="cuda"))

    def forward(clip: Any) -> torch.Tensor:
        return kernels.activation(x, y, ranges, 0, clip, True, "mask")

    ranges.scale.fill_(0.05)
    for name, clip in (("plain", None), ("ReLU", RELU)):
        yield "masking", name, partial(forward, clip), partial(forget, ranges)
    for name, limit in (("none", 6.4), ("1%", 2.58), ("half", 0.674)):
        ranges.scale.fill_(limit / 128)
        yield "zeroing", name, partial(kernels.zero_masked, y, forward(None)), tuple
    observer = qat.observers.from_spec(Spec(observer="histogram"))
    observer.allocate(1, "cuda")
    for name, values in (("normal", x), ("after ReLU", x.relu())):
        yield "histogram", name, partial(observer.accumulate, values), tuple


def kernel_shares(elements: int, repeats: int, peers: bool) -> dict[str, Any]:
    shares: dict[str, Any] = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = torch.randn(elements // WIDTH, WIDTH, device="cuda", dtype=dtype)
        y, label = torch.empty_like(x), str(dtype).removeprefix("torch.")
        copy = milliseconds(lambda x=x, y=y: y.copy_(x), tuple, repeats)
        shares[f"copy TB/s|{label}"] = 2 * x.nbytes / copy / 1e9
        for granularity, block in (("tensor", None), ("channel", (1, WIDTH)), ("group", (1, 32))):
            for name, copies, run, reset in _cases(x, block, peers):
                shares[f"{name}|{label}|{granularity}"] = copies * copy / milliseconds(run, reset, repeats)
        for job, case, run, reset in _activation_cases(x):
            shares[f"{job} copies|{label}|{case}"] = milliseconds(run, reset, repeats) / copy
    return shares


def histogram_commit() -> Callable[[], float]:
    """A function that times the search for all activation ranges of ResNet-50, in milliseconds."""
    workload = WORKLOADS["ResNet-50"]
    x, config = workload.batch()[:8].clone(), qat.get_config("a8w8", overrides=["activation.observer=histogram"])
    model = qat.calibrate(qat.prepare(workload.model(), config, (x,)), [x])
    (ranges,) = (own for own in simulation_of(model).quantizers.tables if not own.holds_weights)

    def observe() -> None:
        with torch.no_grad():
            model(x)
        torch.cuda.synchronize()

    observe()
    return lambda: milliseconds(ranges.commit, observe, 5)


def report(shares: dict[str, float]) -> str:
    rows = []
    for job in sorted({key.split("|")[0] for key in shares if key.endswith("|group")}):
        cells = ([shares[f"{job}|{dtype}|{size}"] for size in ("tensor", "channel", "group")] for dtype in _DTYPES)
        rows.append([job, *(" / ".join(f"{100 * share:.0f}" for share in cell) for cell in cells)])
    for job, (title, cases) in _IN_COPIES.items():
        copies = (" / ".join(f"{shares[f'{job} copies|{dtype}|{case}']:.2f}" for case in cases) for dtype in _DTYPES)
        rows.append([f"{title}, in copies: {' / '.join(cases)}", *copies])
    rows.append(["a copy, TB/s", *(f"{shares[f'copy TB/s|{dtype}']:.2f}" for dtype in _DTYPES)])
    ranges = f"Histogram ranges of ResNet-50: {shares['histogram ranges ms']:.0f} ms."
    return table(["% of a copy: tensor / channel / group", *_DTYPES], rows) + "\n\n" + ranges
