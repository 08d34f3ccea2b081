"""A user's own task: dict batches, no forward, a loss as the only metric, and an object among the hyperparameters."""

import os
import signal
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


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
    def __init__(self, source=None):
        super().__init__()
        x = torch.randn(192, 4, generator=torch.Generator().manual_seed(1))
        self.rows = [{"x": row, "y": row.sum(0, keepdim=True)} for row in x]

    def train_dataloader(self):
        return DataLoader(self.rows[:128], 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows[128:160], 32)

    def test_dataloader(self):
        return DataLoader(self.rows[160:], 32)


class Interruption(Exception):
    pass


class Stop(lightning.Callback):
    """Ends the run at a step of the phase that the environment names, as in STOP_AT="qat 6 kill"."""

    def on_train_batch_start(self, trainer, *_):
        phase, step, how = os.environ.get("STOP_AT", "never 0 raise").split()
        if (trainer.logger.version.partition("-")[0], trainer.global_step) == (phase, int(step)):
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise Interruption


STOPPABLE = "trainer.callbacks=[{_target_:tests.app.own.Stop}]"


def fits():
    """The learning rate and the number of processes of every `fit` so far."""
    return [tuple(map(float, line.split())) for line in Path("fits.txt").read_text().splitlines()]
