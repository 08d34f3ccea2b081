"""Further families of pretrained models at a8w8, calibrated only, and measured on their files in ONNX Runtime.

    python experiments/families.py --photos PHOTOS --sst2 SST2

The folders are those of `pretrained.py`. Two thirds of the inputs calibrate, and the rest are compared with float.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from pretrained_models import Inputs, photos
from torch import Tensor, nn

import qat
from qat.export import load_runner

COUNT, BATCH, TOKENS = 96, 8, 32
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def logits(net: nn.Module, *inputs: Tensor) -> Tensor:
    return net(inputs[0], **dict(zip(["attention_mask"], inputs[1:], strict=False))).logits


def sentence_embedding(net: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    return (net(ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def continuation(net: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    decoder = {"decoder_input_ids": ids[:, : TOKENS // 2]} if net.config.is_encoder_decoder else {}
    return net(ids, attention_mask=mask, use_cache=False, **decoder).logits


MODELS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "dslim/bert-base-NER": ("AutoModelForTokenClassification", logits),
    "FacebookAI/roberta-base": ("AutoModelForMaskedLM", logits),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", sentence_embedding),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", continuation),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", continuation),
    "microsoft/resnet-50": ("AutoModelForImageClassification", logits),
    "facebook/dinov2-small": ("AutoModel", lambda net, images: net(images).pooler_output),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", logits),
}


class Output(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        kind, self.read = MODELS[name]
        self.net = getattr(transformers, kind).from_pretrained(name)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.read(self.net, *inputs)


def inputs_for(name: str, model: Output, args: argparse.Namespace) -> Inputs:
    if model.net.main_input_name == "pixel_values":
        return (photos(args.photos / "train", *IMAGENET)[0][::10][:COUNT],)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = (args.sst2 / "train.tsv").read_text(encoding="utf-8").splitlines()
    sentences = [line.rpartition("\t")[0] for line in lines if line.count(" ") > TOKENS // 2][:COUNT]
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    return tokens["input_ids"], tokens["attention_mask"]


@torch.no_grad()
def measure(name: str, path: Path, args: argparse.Namespace) -> str:
    model = Output(name).eval()
    batches = list(zip(*(part.split(BATCH) for part in inputs_for(name, model, args)), strict=True))
    seen, unseen = batches[: len(batches) * 2 // 3], batches[len(batches) * 2 // 3 :]
    exact = torch.cat([model(*batch) for batch in unseen])
    qat.calibrate(qat.prepare(model, qat.get_config("a8w8", overrides=args.set), seen[0]), seen)
    checked = qat.export(model, path, tuple(part[:1] for part in seen[0]), verify=True).verification
    runner = load_runner(path)
    found = torch.cat([runner(*batch)[0] for batch in unseen])
    signal, noise = (each.var(-1).sum() for each in (exact, found - exact))
    share = (exact.argmax(-1) == found.argmax(-1)).float().mean()
    same = "" if MODELS[name][0] == "AutoModel" else f"{100 * share:.1f}"
    return f"| `{name}` | {10 * (signal / noise).log10():.1f} dB | {same} | {checked.relative_time:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--sst2", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of qat's config")
    given = parser.parse_args()
    torch.set_num_threads(1)
    print("| model | output SQNR | same prediction | time over float's |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for each in given.models:
            print(measure(each, Path(folder) / "model.onnx", given), flush=True)
