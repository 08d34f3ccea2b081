"""Do exported ONNX files of real models predict what the simulation does, and how large are they?

    python experiments/export_agreement.py --text valid.txt

Each model is calibrated, exported, and run in ONNX Runtime with its default options on inputs that calibration did not
see. The pretrained vision models get crops of the photos in --images (by default the two that scikit-learn ships), and
the text model gets sentences of --text.
"""

import argparse
import copy
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torchvision.transforms import v2

import qat

CALIBRATION, BATCH = 32, 8
Batches = list[Any]


def crops(options: argparse.Namespace, count: int, mean: list[float], std: list[float]) -> Batches:
    files = sorted(options.images.rglob("*.[jJ][pP]*[gG]")) if options.images else load_sample_images().filenames
    crop = v2.Compose(
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    images = [crop(Image.open(files[i % len(files)]).convert("RGB")) for i in range(CALIBRATION + count)]
    return list(v2.Normalize(mean, std)(torch.stack(images)).as_subclass(Tensor).split(BATCH))


def resnet(options: argparse.Namespace) -> tuple[nn.Module, Batches]:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model, crops(options, options.samples, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def vit(options: argparse.Namespace) -> tuple[nn.Module, Batches]:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, crops(options, options.samples, [0.5] * 3, [0.5] * 3)


def bert(options: argparse.Namespace) -> tuple[nn.Module, Batches]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    sentences = [part for part in re.split(r"(?<=\.)\s+|\n", options.text.read_text()) if len(part.split()) >= 8]
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    shape = {"padding": "max_length", "max_length": 32, "truncation": True, "return_token_type_ids": False}
    starts = range(0, min(len(sentences), CALIBRATION + options.samples), BATCH)
    batches = [dict(tokenize(sentences[start : start + BATCH], return_tensors="pt", **shape)) for start in starts]
    return transformers.AutoModelForSequenceClassification.from_pretrained(name), batches


def mobilenet(options: argparse.Namespace) -> tuple[nn.Module, Batches]:
    model = torchvision.models.mobilenet_v2(weights="IMAGENET1K_V1")
    return model, crops(options, options.samples, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


MODELS: dict[str, Callable[[argparse.Namespace], tuple[nn.Module, Batches]]] = {
    "resnet18": resnet,
    "mobilenet_v2": mobilenet,
    "vit": vit,
    "distilbert": bert,
}


def measure(name: str, options: argparse.Namespace, folder: Path) -> list[str]:
    torch.manual_seed(0)
    original, batches = MODELS[name](options)
    calibration, unseen = batches[: CALIBRATION // BATCH], batches[CALIBRATION // BATCH :]
    plain = qat.prepare(copy.deepcopy(original.eval()), "float", batches[0])
    float_size = qat.export(plain, folder / "float.onnx", batches[0]).size
    rows = []
    for precision in options.precisions:
        config = qat.get_config(precision, overrides=options.overrides)
        model = qat.calibrate(qat.prepare(copy.deepcopy(original), config, batches[0]), calibration)
        result = qat.export(model, folder / "model.onnx", batches[0], verify=unseen)
        check = result.verification
        assert check is not None and check.layers is not None
        print(f"{name} at {precision}:\n{check}\n", flush=True)
        worst = max((layer.max_steps for layer in check.layers), default=0)
        share = max((layer.share for layer in check.layers), default=0)
        rows.append(
            f"| {name} | {precision} | {check.equal_predictions:.1%} of {check.predictions} | {check.max_steps} "
            f"| {worst} ({100 * share:.2g}%) | {result.size / 1e6:.2f} MB | {result.size / float_size:.1%} |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["a8w8", "a16w8"])
    parser.add_argument("--overrides", nargs="+", default=[], help="such as activation.observer=histogram")
    parser.add_argument("--samples", type=int, default=256, help="inputs to compare on")
    parser.add_argument("--images", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--text", type=Path, help="a file of English prose")
    options = parser.parse_args()
    if "distilbert" in options.models and options.text is None:
        parser.error("distilbert needs --text")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in options.models for row in measure(name, options, Path(folder))]
    print("| model | precision | equal predictions | output steps | steps in one layer | size | of float |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
