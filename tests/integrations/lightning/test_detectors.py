"""Detectors train under the callback with their usual `training_step`."""

import lightning
import pytest
import torch
import transformers
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

import qat
from qat.export import load_runner
from qat.simulation.core import simulation_of

# Random weights find random boxes.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*far from its float ones")]

SIZE = 96
SMALL = {"num_classes": 3, "min_size": SIZE, "max_size": SIZE}


def backbone(**options):
    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=FrozenBatchNorm2d, **options)


def retinanet():
    extra = detection.retinanet.LastLevelP6P7(256, 256)
    return detection.RetinaNet(backbone(returned_layers=[2, 3, 4], extra_blocks=extra), score_thresh=0.0, **SMALL)


def faster_rcnn():
    few = {"rpn_post_nms_top_n_train": 16, "rpn_post_nms_top_n_test": 16, "box_batch_size_per_image": 8}
    return detection.FasterRCNN(backbone(), **few, **SMALL)


def ssdlite():
    return detection.ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None, detections_per_img=10)


def detr():
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=resnet, num_queries=5, num_labels=3, **sizes)
    return transformers.DetrForObjectDetection(config)


class Detecting(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.losses = net, []

    def training_step(self, images):
        if isinstance(self.net, transformers.PreTrainedModel):
            target = {"boxes": torch.tensor([[0.4, 0.4, 0.3, 0.3]]), "class_labels": torch.tensor([1])}
            loss = self.net(images, labels=[target] * len(images)).loss
        else:
            target = {"boxes": torch.tensor([[10.0, 12, 60, 70]]), "labels": torch.tensor([1])}
            loss = sum(self.net(list(images), [target] * len(images)).values())
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


def fitted(make, precision="a8w8"):
    module, images = Detecting(make()), torch.rand(2, 3, SIZE, SIZE)
    callback = qat.QuantizationAwareTraining(qat.get_config(precision, overrides=["schedule.calibration_batches=1"]))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([images] * 2, batch_size=None))
    return module.eval(), images


def found(module, images):
    with torch.no_grad():
        if isinstance(module.net, transformers.PreTrainedModel):
            return list(module.net(images).pred_boxes)
        return [each["scores"] for each in module.net(list(images))]


@pytest.mark.parametrize("make", [ssdlite, retinanet, faster_rcnn, detr])
def test_a_detector_trains_and_an_image_s_result_does_not_depend_on_its_place(make):
    module, images = fitted(make)
    assert len(module.losses) == 2 and torch.tensor(module.losses).isfinite().all()
    simulation = simulation_of(module)
    layers = {f"{name}.weight" for name, each in module.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)}
    assert layers <= simulation.quantizers.ranges().keys()
    assert len(simulation.quantizers.folded) == sum("BatchNorm" in type(each).__name__ for each in module.modules())

    first = found(module, images)[0]
    assert len(first)
    torch.testing.assert_close(found(module, images[[1, 1, 0]])[2], first)


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_ssdlite_exports_with_its_post_processing(tmp_path, precision):
    """A net of random weights amplifies one flipped code, so at 8 bits each layer is compared on its own input."""
    module, images = fitted(ssdlite, precision)
    result = qat.export(module.net, tmp_path / "model.onnx", ([images[0]],), dynamic_axes={}, verify=True)
    boxes, scores, labels = load_runner(tmp_path / "model.onnx")(images[1])
    assert boxes.shape == (10, 4) and labels.shape == (10,)
    if precision == "a8w8":
        assert all(layer.max_steps <= 1 and layer.share < 1e-3 for layer in result.verification.layers)
    else:
        torch.testing.assert_close(scores, found(module, images[1:])[0], atol=0.002, rtol=0)
