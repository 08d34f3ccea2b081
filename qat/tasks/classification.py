"""The LightningModule that trains a plain network as a classifier."""

import copy
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from qat.methods import distillation_loss


class _Task(LightningModule):
    """Cross-entropy on batches of (input, label), with AdamW and a cosine decay to zero."""

    def __init__(self, network: nn.Module, lr: float = 1e-2, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.network = network
        self.lr = lr
        self.weight_decay = weight_decay
        self._distils = False

    def distil_only(self) -> None:
        """Train on the distillation loss, with dropout and BatchNorm as the teacher has them."""
        self._distils = True
        self.network.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        inputs, labels = batch
        if self._distils:
            loss = distillation_loss(self.network, inputs)
        else:
            outputs = self(inputs)
            # GoogLeNet and Inception return the logits of their auxiliary heads too while they train.
            heads = outputs if isinstance(outputs, tuple) else (outputs,)
            loss = torch.stack([F.cross_entropy(logits, labels) for logits in heads if logits is not None]).sum()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.lr, weight_decay=self.weight_decay)
        steps = max(1, self.trainer.estimated_stepping_batches)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


class Classifier(_Task):
    """Scored by its accuracy."""

    def __init__(self, network: nn.Module, num_classes: int, lr: float = 1e-2, weight_decay: float = 0.0) -> None:
        super().__init__(network, lr, weight_decay)
        self.val_accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.test_accuracy = self.val_accuracy.clone()

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._evaluate(batch, "val", self.val_accuracy)

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self._evaluate(batch, "test", self.test_accuracy)

    def _evaluate(self, batch: Sequence[Tensor], split: str, accuracy: Metric) -> None:
        inputs, labels = batch
        logits = self(inputs)
        accuracy.update(logits, labels)
        self.log(f"{split}/accuracy", accuracy, prog_bar=True)
        self.log(f"{split}/loss", F.cross_entropy(logits, labels), sync_dist=True, batch_size=len(labels))


class UnlabelledClassifier(_Task):
    """Scored against a copy of the network as it is given: the share of its predictions, and the KL divergence."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        # In a tuple, so that it is neither trained, nor quantized, nor saved.
        self._original = (copy.deepcopy(network).eval().requires_grad_(False),)

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._evaluate(batch[0], "val")

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self._evaluate(batch[0], "test")

    def _evaluate(self, inputs: Tensor, split: str) -> None:
        with torch.inference_mode(False):
            original = self._original[0].to(self.device)
        own, expected = self(inputs).float().log_softmax(1), original(inputs).float().log_softmax(1)
        figures = {
            f"{split}/agreement": (own.argmax(1) == expected.argmax(1)).double().mean(),
            f"{split}/divergence": F.kl_div(own, expected, reduction="batchmean", log_target=True),
        }
        self.log_dict(figures, prog_bar=True, sync_dist=True, batch_size=len(inputs))
