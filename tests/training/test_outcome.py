import warnings

import lightning
import pytest
import torch
import torch.nn.functional as F

import qat
from tests.methods.nets import mlp


class Regression(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.net, self.lr = mlp(8, 16, 2), lr

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1] + torch.randn(()) / 100)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


@pytest.mark.parametrize(("lr", "is_worse"), [(1e-3, False), (0.3, True)])
def test_a_run_says_so_if_it_ends_worse_than_it_began(lr, is_worse):
    model, inputs = Regression(lr), torch.randn(6, 32, 8)
    batches = torch.utils.data.DataLoader([(x, model.net(x).detach() + 0.02) for x in inputs], batch_size=None)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        max_steps=6, callbacks=[qat.QuantizationAwareTraining("a8w4")], accelerator="cpu", **quiet
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, batches)
    assert sum("worse than calibration" in str(each.message) for each in caught) == is_worse
