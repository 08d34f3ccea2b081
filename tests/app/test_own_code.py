"""Tasks as people write them, in a file in the working folder."""

import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.app.running import TINY, refused, train

SOURCE = """
import lightning as L
import torch
from torch.utils.data import DataLoader, random_split

trained, validated = set(), set()
ROWS = [{"id": index, "x": torch.full((4,), index / 40)} for index in range(40)]


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        trained.update(batch["id"].tolist())
        return self.net(batch["x"]).square().mean()

    def validation_step(self, batch):
        validated.update(batch["id"].tolist())
        self.log("val_loss", self.net(batch["x"]).square().mean(), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Loaders:
    def setup(self, stage):
        if stage == "fit":
            self.parts = random_split(ROWS, [30, 10])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 10)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 10)


class Data(Loaders, L.LightningDataModule):
    pass


class Whole(Loaders, Task):
    pass
"""
OWN = ("trainer.accelerator=cpu", "float.epochs=1", "qat.epochs=1", "report_batches=1", "export=null")
BOTH = ("model._target_=mine.Task", "data._target_=mine.Data")


@pytest.fixture(autouse=True)
def mine(own_folder):
    Path("mine.py").write_text(SOURCE)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("task", [BOTH, ("model._target_=mine.Whole", "data=none")])
def test_a_random_split_made_only_for_fit_is_the_same_in_every_phase(capsys, task):
    train(*OWN, *task, "trainer.log_every_n_steps=1", "qat.epochs=2")
    seen = sys.modules["mine"]
    assert (len(seen.trained), len(seen.validated), seen.trained & seen.validated) == (30, 10, set())
    assert "qat/" not in "".join(line for line in capsys.readouterr().out.splitlines() if "  epoch " in line)


def test_own_loaders_are_not_replaced_by_the_digits(capsys):
    assert "data=none" in refused(capsys, "model._target_=mine.Whole")


def test_a_misspelt_class_is_told_from_a_missing_import(capsys):
    assert "Did you mean 'Task'" in refused(capsys, "model._target_=mine.task")
    Path("other.py").write_text("import not_installed\n")
    message = refused(capsys, "model._target_=other.Task")
    assert "other.py:1: import not_installed" in message


def test_a_file_that_another_module_hides(capsys):
    Path("code.py").write_text(SOURCE)
    assert "hides your code.py" in refused(capsys, "model._target_=code.Task")


def test_a_fault_in_a_step_names_its_line(capsys):
    Path("mine.py").write_text(SOURCE.replace('validated.update(batch["id"]', 'validated.update(batch["name"]'))
    assert 'mine.py:20: validated.update(batch["name"]' in refused(capsys, *BOTH)


def test_a_pytorch_lightning_module_is_not_trained_as_a_plain_network(capsys):
    Path("mine.py").write_text(SOURCE.replace("import lightning", "import pytorch_lightning"))
    assert "lightning.pytorch" in refused(capsys, "model._target_=mine.Task")


def test_a_key_of_ones_own_may_feed_others():
    results = train(*TINY, "precision=float", "+width=2", "model.hidden=${width}")
    assert results["stages"]["float"]["size_bytes"] == 4 * (4 * 2 + 2 + 2 + 1)


def test_the_results_name_the_classes_of_a_folder():
    for name in ("Vögel", "cats"):
        Path("photos", name).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (20, 20), (index, 0, 0)).save(f"photos/{name}/{index}.png")
    Path("mine.py").write_text("from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(48, 2))")
    folder = ("data=folder", "data.root=photos", "data.image_size=4", "data.num_workers=0")
    assert train(*OWN, *folder, "model._target_=mine.net", "precision=float")["classes"] == ["Vögel", "cats"]
