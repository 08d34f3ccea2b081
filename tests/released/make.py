"""Wrote `golden/` with the released commit, bc68ebb: `python -m tests.released.make`. It is never run again.

Each run is stopped half-way. Its checkpoint is kept, with the outputs that the model then gave.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat

GOLDEN = Path(__file__).parent / "golden"
STEPS, STOP = 10, 5
COMMAND = ("precision=a8w8", "+model.width=4", "float.epochs=1", "qat.steps=6", "checkpoint_every_n_steps=3")


class Run(NamedTuple):
    precision: str
    target: str = "onnx"
    overrides: tuple[str, ...] = ()

    def config(self):
        overrides = ["schedule.calibration_batches=2", *self.overrides]
        return qat.get_config(self.precision, target=self.target, overrides=overrides)


GROUPS = ("weight.indivisible=channel",)
RUNS = {
    **{name: Run(name) for name in ("a16w16", "a16w8", "a16w4", "a8w8", "a8w4", "a4w4", "a6w6", "float")},
    **{name: Run(name, overrides=GROUPS) for name in ("w4g32", "a8w4g32", "w3g128", "w2g32")},
    **{f"{name}-xnnpack": Run(name, "xnnpack") for name in ("a8w8", "a8w4")},
    **{f"{name}-arm": Run(name, "arm") for name in ("a8w8", "a16w8")},
    **{f"{name}-mediatek": Run(name, "mediatek") for name in ("a8w8", "a16w4")},
    "rounded-late": Run("w4g32", overrides=(*GROUPS, "schedule.compensate=2")),
    "equalize": Run("a8w4", overrides=("per_channel=false",)),
    "compensate": Run("a8w4", overrides=("methods.compensate=true",)),
    "oscillation-freeze": Run("a4w4", overrides=("methods.oscillation=freeze",)),
    "oscillation-dampen": Run("a8w4", overrides=("methods.oscillation=dampen",)),
    "distill": Run("a8w4", overrides=("methods.distill=1",)),
    "noise": Run("a8w4", overrides=("methods.quantized_share=0.5",)),
    "mixed-precision": Run("a8w8", overrides=("methods.average_bits=5",)),
    "percentile": Run("a8w8", overrides=("activation.observer=percentile", "attention=inside")),
    "rules": Run("a8w8", overrides=("rules=[{op:gelu,skip:true},{match:'*head',weight:{bits:4}}]",)),
    "warm-up": Run("a8w8", overrides=("schedule.start=7",)),
}


class Network(nn.Module):
    """A residual convolution with a BatchNorm, then a transformer's block."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
        self.embed, self.layer_norm = nn.Linear(16, 32), nn.LayerNorm(32)
        self.mix, self.head = nn.Linear(32, 4), nn.Linear(8, 3)

    def forward(self, x):
        x = x + torch.relu(self.norm(self.conv(x)))
        x = self.embed(x.flatten(2))
        y = self.layer_norm(x)
        x = x + F.scaled_dot_product_attention(y, y, y)
        return self.head(F.gelu(self.mix(x)).flatten(1))


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Network()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def images(count, seed):
    return torch.randn(count, 2, 4, 4, generator=torch.Generator().manual_seed(seed))


def fit(task, *callbacks, ckpt_path=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[*callbacks], enable_checkpointing=False, **quiet)
    data = images(32, seed=0)
    trainer.fit(task, DataLoader(TensorDataset(data, data[:, 0, 0, :3].argmax(1)), 8), ckpt_path=ckpt_path)
    return trainer


@torch.no_grad()
def outputs(task):
    return task.eval().net(images(16, seed=1))


class _SaveHalfWay(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STOP:
            trainer.save_checkpoint(self.path)


class KeepFirstQuantized(L.Callback):
    """Copies `last.ckpt` of the command's run while that is in the middle of quantized training."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 3 and "_qat.plan" in module.state_dict():
            shutil.copy(Path(trainer.default_root_dir, "checkpoints", "last.ckpt"), GOLDEN / "command.ckpt")


if __name__ == "__main__":
    expected = {}
    for name, run in RUNS.items():
        path, task = GOLDEN / f"{name}.ckpt", Task()
        fit(task, qat.QuantizationAwareTraining(run.config()), _SaveHalfWay(path))
        expected[f"{name}/end"] = outputs(task)
        expected[name] = outputs(qat.load(Task(), path))
    save_file(expected, GOLDEN / "outputs.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        keep = "+trainer.callbacks=[{_target_:tests.released.make.KeepFirstQuantized}]"
        arguments = [*COMMAND, keep, "cache_dir=null", f"hydra.run.dir={folder}"]
        subprocess.run([sys.executable, "train.py", *arguments], check=True)
    (GOLDEN / "a8w8.yaml").write_text(yaml.safe_dump(qat.get_config("a8w8").to_dict()))
