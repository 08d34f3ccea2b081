"""A pretrained detector to ONNX Runtime, by calibration alone. It needs the extras llm, timm and onnx.

python examples/detector.py photos/
"""

import argparse
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageOps

import qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of JPEG or PNG files, of which 32 are read")
parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--size", type=int, default=480, help="of the square that the file takes")
args = parser.parse_args()
files = sorted(file for file in args.photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
if len(files) < 8:
    parser.error(f"{args.photos} holds {len(files)} JPEG or PNG files, and this needs at least 8")


class Detector(torch.nn.Module):
    """Returns only what the application reads."""

    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.AutoModelForObjectDetection.from_pretrained(args.model)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.network(images)
        return found.logits, found.pred_boxes


processor = transformers.AutoImageProcessor.from_pretrained(args.model, size={"height": args.size, "width": args.size})
photos = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files[:32]]
held_out, *batches = processor(photos, return_tensors="pt")["pixel_values"].split(4)

model = Detector().eval()
with torch.no_grad():
    logits, boxes = model(held_out)
qat.calibrate(qat.prepare(model, "a8w8", batches[0]), batches)
print(qat.export(model, "detector.onnx", held_out))

own_logits, own_boxes = qat.export.load_runner("detector.onnx")(held_out)
is_object = logits.argmax(-1) < logits.shape[-1] - 1  # the last class is "no object"
kept = is_object & (own_logits.argmax(-1) == logits.argmax(-1))
print(f"The file keeps {int(kept.sum())} of float's {int(is_object.sum())} detections on held-out photos.")
print(f"Their boxes move by {args.size * (own_boxes - boxes)[kept].abs().mean():.1f} pixels on average.")
