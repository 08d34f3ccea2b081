"""How close pretrained models stay to float at a16w8, and what `prepare` costs.

python experiments/any_model.py IMAGE_FOLDER TEXT_FILE
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import qat


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def prepare_cost(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """The median time of `prepare`, in seconds and in float forward passes."""
    times = []
    for _ in range(5):
        forward = seconds(partial(model, x))
        times.append((seconds(partial(qat.prepare, model, "a16w8", x)), forward))
        qat.remove(model)
    return statistics.median(t for t, _ in times), statistics.median(t / forward for t, forward in times)


def compare(name: str, model: nn.Module, calibration: list[Tensor], test: list[Tensor], text: bool = False) -> None:
    def run() -> Tensor:
        return torch.cat([model(x).logits if text else model(x) for x in test])

    def agreement(found: Tensor) -> str:
        sqnr = 10 * torch.log10(expected.square().sum() / (expected - found).square().sum())
        summary = (
            f"SQNR {sqnr:.1f} dB, {(expected.argmax(-1) == found.argmax(-1)).float().mean():.1%} equal predictions"
        )
        targets = torch.cat(test)[:, 1:].flatten()
        loss = nn.functional.cross_entropy(found[:, :-1].flatten(0, 1), targets) if text else None
        return summary if loss is None else f"{summary}, perplexity {loss.exp():.2f}"

    expected = run()
    cost = prepare_cost(model, calibration[0])[1]
    qat.calibrate(qat.prepare(model, "a16w8", calibration[0]), calibration)
    print(
        f"{name}: prepare takes {cost:.1f} forward passes\n  float: {agreement(expected)}\n  a16w8: {agreement(run())}"
    )

    # The control: the same weights rounded by plain PyTorch, and nothing else quantized.
    for module in qat.remove(model).modules():
        if isinstance(module, (nn.Conv2d, nn.Linear, Conv1D)):
            rows = module.weight.T if isinstance(module, Conv1D) else module.weight.view(len(module.weight), -1)
            scale = (rows.abs().amax(1, keepdim=True) / 127.5).clamp(min=1e-12)
            rows.copy_((rows / scale).round().clamp(-128, 127) * scale)
    print(f"  8-bit weights alone, rounded without qat: {agreement(run())}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of photographs")
    parser.add_argument("text", type=Path, help="a file of English text")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    crop = timm.data.create_transform(224, is_training=True)
    photographs = [Image.open(path).convert("RGB") for path in sorted(arguments.images.glob("*.jpg"))]
    crops = torch.stack([crop(photographs[index % len(photographs)]) for index in range(192)]).split(16)
    compare("resnet18.a1_in1k", model, list(crops[:4]), list(crops[4:]))

    ids = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(arguments.text.read_text()[:40_000]).input_ids
    blocks = torch.tensor(ids[:4096]).view(-1, 128).split(4)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    compare("distilgpt2", model, list(blocks[:4]), list(blocks[4:]), text=True)

    for depth in (4, 40, 400):
        layers = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(depth)]
        total, cost = prepare_cost(nn.Sequential(*layers).eval(), torch.randn(16, 32, 32, 32))
        print(f"{depth} blocks: prepare takes {1000 * total / depth:.1f} ms a block, {cost:.1f} forward passes")


if __name__ == "__main__":
    main()
