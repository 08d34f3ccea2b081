"""A denoiser that takes audio 10 ms at a time, to ONNX with its state. It trains on synthetic tones, in a plain loop.

python examples/streaming_audio.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

RATE, CHUNK = 8000, 80


class CausalConv(nn.Conv1d):
    """Trains on whole clips. In eval mode it keeps the end of each chunk for the next."""

    def __init__(self, inputs: int, outputs: int, dilation: int) -> None:
        super().__init__(inputs, outputs, 5, dilation=dilation)
        self.reach = 4 * dilation
        self.register_buffer("past", torch.zeros(1, inputs, self.reach))

    def forward(self, x: Tensor) -> Tensor:
        past = self.past.new_zeros(len(x), *self.past.shape[1:]) if self.training else self.past
        x = torch.cat([past, x], -1)
        if not self.training:
            self.past.copy_(x[..., -self.reach :])
        return super().forward(x)


def clips(count: int, length: int) -> tuple[Tensor, Tensor]:
    """Noisy and clean."""
    pitch, phase = 100 + 300 * torch.rand(count, 1, 1), torch.rand(count, 1, 1)
    clean = torch.sin(2 * torch.pi * (pitch * torch.arange(length) / RATE + phase))
    return clean + 0.5 * torch.randn_like(clean), clean


def decibels(output: Tensor, clean: Tensor) -> str:
    return f"{10 * torch.log10(clean.square().sum() / (output - clean).square().sum()):.1f} dB"


torch.manual_seed(0)
model = nn.Sequential(CausalConv(1, 32, 1), nn.ReLU(), CausalConv(32, 32, 4), nn.ReLU(), CausalConv(32, 1, 8))
noisy, clean = clips(1, RATE)

# Half of the run trains in float. Then the schedule calibrates, on chunks that follow each other.
config = qat.get_config("a8w8", overrides=["schedule.start=0.5"])
qat.prepare(model, config, noisy[..., :CHUNK], total_steps=args.steps)
chunks = clips(1, 16 * CHUNK)[0].split(CHUNK, -1)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(args.steps):
    given, wanted = clips(8, 4 * CHUNK)
    optimizer.zero_grad()
    F.mse_loss(model(given), wanted).backward()
    optimizer.step()
    qat.step(model, batches=chunks)

print(qat.export(model.eval(), "denoiser.onnx", noisy[..., :CHUNK], dynamic_axes={}))
run = qat.export.load_runner("denoiser.onnx")  # it passes each call's state on to the next
streamed = torch.cat([run(chunk)[0] for chunk in noisy.split(CHUNK, -1)], -1)
print(f"Signal over noise: {decibels(noisy, clean)} going in, and {decibels(streamed, clean)} from the file.")
