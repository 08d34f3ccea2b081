"""`search_precision` on a pretrained model, beside widening in the order of each tensor's own SQNR, and `search_bits`.

The bound is on the agreement with float over held-out training inputs. Each result is then scored on the test inputs.
"""

from __future__ import annotations

import argparse
import copy
import logging
import time
import warnings
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from pretrained_models import PRETRAINED, Inputs, load
from torch import Tensor, nn

import qat
from qat.config import Methods
from qat.methods.widening import Ladder
from qat.simulation.inputs import require_simulation

BATCH = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batches(inputs: Inputs, start: int, count: int) -> list[Inputs]:
    return list(zip(*(part[start : start + count].to(DEVICE).split(BATCH) for part in inputs), strict=True))


@torch.no_grad()
def logits(model: nn.Module, data: list[Inputs]) -> Tensor:
    return torch.cat([model.eval()(*batch) for batch in data]).log_softmax(1)


def agreement(own: Tensor, expected: Tensor) -> float:
    return float((own.argmax(1) == expected.argmax(1)).float().mean())


def main(args: argparse.Namespace) -> None:
    task, start = load(args.model, args), qat.get_config(args.precision, overrides=args.set)
    model, data = task.model.to(DEVICE), batches(task.train, 0, args.calibration)
    held_out, test = batches(task.train, args.calibration, args.validation), batches(task.test, 0, args.test)
    expected, truth = logits(model, held_out), logits(model, test)

    def calibrated(config: qat.QuantConfig) -> nn.Module:
        return qat.calibrate(qat.prepare(copy.deepcopy(model), config, data[0]), data)

    def show(name: str, quantized: nn.Module) -> None:
        planned, own = require_simulation(quantized).plan.quantizers, logits(quantized, test)
        sizes = [(q.spec.bits, torch.Size(q.weight.layout.shape).numel()) for q in planned if q.weight]
        widened = [q for q in planned if q.spec.bits > narrow.get(q.name, q.spec.bits)]
        cells = [
            f"{sum(bool(q.weight) for q in widened)} + {sum(not q.weight for q in widened)}",
            f"{sum(bits * size for bits, size in sizes) / sum(size for _, size in sizes):.2f}",
            f"{100 * agreement(logits(quantized, held_out), expected):.1f}",
            f"{100 * agreement(own, truth):.1f}",
            f"{F.kl_div(own, truth, reduction='batchmean', log_target=True):.3f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    plain = calibrated(start)
    simulation = require_simulation(plain)
    narrow = {planned.name: planned.spec.bits for planned in simulation.plan.quantizers}
    print("| | weights + activations widened | bits per weight | agreement, held out | agreement, test | KL, test |")
    print("|---|---|---|---|---|---|")
    show(start.name, plain)

    began = time.perf_counter()
    found = qat.methods.search_precision(model, start, data, max_loss=args.max_loss, validation=held_out)
    show(f"search_precision ({time.perf_counter() - began:.0f} s)", calibrated(found.config))

    rows = qat.report(calibrated(replace(start, methods=Methods())), data[:1], sensitivity_passes=0).sites
    noise = {row["quantizer"]: 10 ** (-row["sqnr"] / 10) for row in rows if row["sqnr"] is not None}
    ladder = Ladder(start, simulation.flow, simulation.plan, noise, (8, 16))
    show("SQNR order, as many tensors", calibrated(ladder.config(len(found.bits))))
    if args.rival_bound:

        def suffices(count: int) -> bool:
            return 1 - agreement(logits(calibrated(ladder.config(count)), held_out), expected) <= args.max_loss

        show("SQNR order, to the bound", calibrated(ladder.config(bisect_left(range(len(ladder)), True, key=suffices))))
    widths = sorted({start.weight.bits, 8})
    spent = qat.methods.search_bits(model, start, data[:1], average_bits=found.average_bits + 1e-6, bits=widths)
    show("search_bits, as many bits", calibrated(spent.config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRETRAINED, default="resnet18")
    parser.add_argument("--precision", default="a8w4")
    parser.add_argument("--set", nargs="*", default=[], help="overrides of the precision")
    parser.add_argument("--max-loss", type=float, default=0.05)
    parser.add_argument("--rival-bound", action="store_true", help="also bisect the SQNR order to the bound")
    for name, count in (("calibration", 512), ("validation", 488), ("test", 500)):
        parser.add_argument(f"--{name}", type=int, default=count, help="how many inputs")
    for name in ("--photos", "--sst2", "--lite0-weights"):
        parser.add_argument(name, type=Path)
    warnings.simplefilter("ignore", qat.QatWarning)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("qat").setLevel(logging.INFO)
    main(parser.parse_args(namespace=argparse.Namespace(held_out=False)))
