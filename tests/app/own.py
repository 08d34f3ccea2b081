"""A user's own task: dict batches, no forward, a loss as the only metric, and an object among the hyperparameters."""

import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from qat.app.exits import sigterm


class Regressor(lightning.LightningModule):
    def __init__(self, hidden=16, learning_rate=0.02, activation=nn.ReLU, fail=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, hidden), activation(), nn.Dropout(0.1), nn.Linear(hidden, 1))

    def error(self, batch):
        return nn.functional.mse_loss(self.net(batch["x"]), batch["y"])

    def training_step(self, batch):
        if self.hparams.fail:
            raise ZeroDivisionError("the job's own fault")
        return self.error(batch)

    def on_train_start(self):
        if self.trainer.is_global_zero:
            with Path("fits.txt").open("a") as file:
                print(self.optimizers().param_groups[0]["lr"], self.trainer.world_size, file=file)

    def validation_step(self, batch):
        self.log("val_mse", self.error(batch), batch_size=len(batch["x"]), sync_dist=True)

    def test_step(self, batch):
        self.log("test_mse", self.error(batch), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)


class Lines(lightning.LightningDataModule):
    def __init__(self, source=None, workers=0):
        super().__init__()
        self.workers = workers
        x = torch.randn(192, 4, generator=torch.Generator().manual_seed(1))
        self.rows = [{"x": row, "y": row.sum(0, keepdim=True)} for row in x]

    def train_dataloader(self):
        return DataLoader(self.rows[:128], 32, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.rows[128:160], 32)

    def test_dataloader(self):
        return DataLoader(self.rows[160:], 32)


class Interruption(Exception):
    pass


class Stop(lightning.Callback):
    """Does harm at a step of the phase that the environment names, as in STOP_AT="qat 6 kill". On the last rank."""

    def on_train_batch_start(self, trainer, module, *_):
        phase, step, how = os.environ.get("STOP_AT", "never 0 raise").split()
        (running,) = (callback.phase for callback in trainer.checkpoint_callbacks)
        if (running, trainer.global_step, trainer.global_rank + 1) == (phase, int(step), trainer.world_size):
            HARM[how](module)


def interrupt(module):
    raise Interruption


def terminate_parent(module):
    os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
    deadline = time.monotonic() + 30
    while not sigterm.received and time.monotonic() < deadline:
        time.sleep(0.01)


def fill_disk(module):
    """No file of this process can grow past 2 kB from here on."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


HARM = {
    "raise": interrupt,
    "kill": lambda module: signal.raise_signal(signal.SIGKILL),
    "term": lambda module: signal.raise_signal(signal.SIGTERM),
    "term-parent": terminate_parent,
    "nan": lambda module: next(module.parameters()).data.fill_(torch.nan),
    "fill": fill_disk,
}


STOPPABLE = "trainer.callbacks=[{_target_:tests.app.own.Stop}]"


def fits():
    """The learning rate and the number of processes of every `fit` so far."""
    return [tuple(map(float, line.split())) for line in Path("fits.txt").read_text().splitlines()]
