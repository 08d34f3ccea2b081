"""Runs that learn from a teacher, with labels and without."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qat
from qat.checkpoint import stored_config
from qat.tasks.data import Digits
from qat.tasks.image_folder import UnlabelledImages
from qat.tasks.models import timm_model
from tests.app.running import SHORT, TINY, refused, train, weights_in

TIMM = ("experiment=pretrained", "model.name=test_resnet", "model.pretrained=false", "data.root=photos")
FEW = (
    "trainer.accelerator=cpu",
    "data.num_workers=0",
    "data.image_size=32",
    "data.batch_size=8",
    "report_batches=1",
    "export=null",
)


@pytest.fixture
def photos(own_folder, tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((32, 32)).save(tmp_path / "photos" / ("more" * (number % 2)) / f"{number}.png")


@pytest.mark.slow
def test_photos_without_labels_train_a_model_that_is_scored_against_the_original(photos, capsys):
    torch.manual_seed(1)
    original = timm_model("test_resnet").eval()
    torch.save(original.state_dict(), "original.pt")
    results = train(*TIMM, *FEW, "float.checkpoint=original.pt", "precision.schedule.calibration_batches=2")
    assert "Images without labels: 32 train, 4 val, 4 test" in capsys.readouterr().out
    assert results["complete"] and results["metric"] == {"name": "agreement", "mode": "max"}
    assert results["stages"]["float"]["test"] == {"agreement": 1, "divergence": 0}

    trained = weights_in("run")
    assert stored_config(trained).methods.distill_blocks == 10
    assert not torch.equal(trained["network.fc.weight"], original.fc.weight)
    assert torch.equal(trained["network.bn1.running_mean"], original.bn1.running_mean)

    own = original.pretrained_cfg
    data = UnlabelledImages("photos", image_size=32, mean=own["mean"], std=own["std"])
    data.setup("test")
    network = qat.load(nn.ModuleDict({"network": timm_model("test_resnet")}), trained)["network"].eval()
    with torch.no_grad():
        val, test = (torch.stack([image for image, _ in data.splits[split]]) for split in ("val", "test"))
        divergence = torch.kl_div(network(test).log_softmax(1), original(test).softmax(1)).sum() / 4
        sqnr = 20 * (original(val).norm() / (network(val) - original(val)).norm()).log10()
    assert results["stages"]["qat"]["test"]["divergence"] == pytest.approx(float(divergence), rel=0.05, abs=1e-6)
    assert results["stages"]["qat"]["sqnr_db"] == pytest.approx(float(sqnr), abs=0.1)


class Mislabelled(Digits):
    def read(self):
        (images, labels), *others = super().read()
        return (images, labels.roll(1)), *others


@pytest.mark.slow
def test_a_teacher_alone_teaches_without_a_label():
    teacher = train(*SHORT, "precision=float", "float.steps=100", "model.width=24", folder="teacher")
    taught = ("teacher.checkpoint=teacher/checkpoints/float.ckpt", "teacher.width=24", "distill_only=true")
    stages = train(*SHORT, *taught, f"data._target_={__name__}.Mislabelled", "qat.steps=60", "qat.lr=1e-2")["stages"]
    assert stages["teacher"]["test"] == teacher["stages"]["float"]["test"]
    assert stages["float"]["test"]["accuracy"] < 0.3 < 0.5 < stages["qat"]["test"]["accuracy"]
    assert not any("teacher_" in key for key in weights_in("run"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*TIMM, *FEW), "needs a trained model"),
        ((*TIMM, *FEW, "float.epochs=1"), "Keep float.epochs=0"),
        (("data=folder", "data.root=photos"), "data=unlabelled"),
        ((*SHORT, "teacher.width=8"), "teacher has no trained weights"),
        ((*TINY, "distill_only=true"), "qat.methods.distillation_loss"),
    ],
)
def test_mistakes(photos, capsys, arguments, message):
    assert message in refused(capsys, *arguments)
