"""A pretrained image classifier to a phone's CPU, from photos without labels. It needs the extras timm and executorch.

python examples/image_classifier.py photos/
"""

import argparse
from pathlib import Path

import lightning
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of JPEG or PNG files")
parser.add_argument("--model", default="resnet18.a1_in1k", help="a name in timm")
parser.add_argument("--precision", default="a8w8", choices=["a8w8", "a8w4"])
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()
files = sorted(file for file in args.photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
if len(files) < 8:
    parser.error(f"{args.photos} holds {len(files)} JPEG or PNG files, and this needs at least 8")

network = timm.create_model(args.model, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
images = torch.stack([transform(ImageOps.exif_transpose(Image.open(file)).convert("RGB")) for file in files])
held_out, training = images[::10], images[torch.arange(len(images)) % 10 > 0]
with torch.no_grad():
    in_float = network(held_out).argmax(1)


class Distils(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return qat.methods.distillation_loss(self.network, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-5)


config = qat.get_config(args.precision, target="xnnpack", overrides=["methods.distill=1", "methods.distill_blocks=10"])
callback = qat.QuantizationAwareTraining(config)
trainer = lightning.Trainer(max_steps=args.steps, devices=1, callbacks=[callback], enable_checkpointing=False)
trainer.fit(Distils(), DataLoader(training, batch_size=16, shuffle=True))

print(qat.export(network, "classifier.pte", held_out[:1]))
run = qat.export.load_runner("classifier.pte")
from_file = torch.cat([run(image)[0] for image in held_out.split(1)]).argmax(1)
print(f"The file keeps {int((from_file == in_float).sum())} of float's {len(held_out)} predictions on held-out photos.")
