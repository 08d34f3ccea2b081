"""A transformer at a8w8 on the all-integer targets, simulated with and without their 16-bit residual stream.

    python experiments/export_residual.py --photos PHOTOS

The folder is that of `pretrained.py`. The model is calibrated, and not trained.
"""

from __future__ import annotations

import argparse
import copy
import warnings
from pathlib import Path

import torch
from pretrained import BATCH, DEVICE, TRANSFORMERS, batches, scores
from pretrained_models import load
from torch import Tensor, nn

import qat

TARGETS = ("qualcomm", "arm", "mediatek")


def main(args: argparse.Namespace) -> None:
    task = load(args.model, args)
    data, test = batches(task.train, BATCH, args.calibration, DEVICE), batches(task.test, 50, args.inputs, DEVICE)

    @torch.no_grad()
    def logits(model: nn.Module) -> Tensor:
        return torch.cat([model.eval()(*batch) for batch in test]).cpu()

    exact, labels = logits(task.model.to(DEVICE)), task.labels[: args.inputs]
    print("| target | residual stream | top-1 | same prediction | KL |")
    print(f"| float | | {' | '.join(scores([exact], exact, labels))} |", flush=True)
    for stream, overrides in (("16 bits", []), ("8 bits", ["target.residual_bits=null"])):
        for target in args.targets:
            config = qat.get_config("a8w8", target=target, overrides=[*overrides, *args.set])
            with warnings.catch_warnings(action="ignore", category=qat.QatWarning):  # that 8 bits wreck it
                ours = logits(qat.calibrate(qat.prepare(copy.deepcopy(task.model), config, data[0]), data))
            print(f"| {target} | {stream} | {' | '.join(scores([ours], exact, labels))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--sst2", type=Path)
    parser.add_argument("--model", default="vit", choices=TRANSFORMERS)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--calibration", type=int, default=128, help="training inputs to calibrate on")
    parser.add_argument("--inputs", type=int, help="score on the first so many; by default all")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of qat's config")
    torch.backends.cudnn.allow_tf32 = False
    main(parser.parse_args(namespace=argparse.Namespace(held_out=False)))
