"""What calibration's runs of a training step keep."""

import weakref

import pytest
import torch

import qat
from tests.integrations.lightning.support import Classifier, fit


def test_calibration_keeps_no_activations_for_a_backward_pass():
    alive = []

    class Task(Classifier):
        def loss(self, batch):
            hidden = self.net[:3](batch[0]).exp()  # which saves its result
            memory, loss = weakref.ref(hidden.untyped_storage()), self.net[3:](hidden).sum()
            del hidden
            alive.append(memory() is not None)
            return loss

    fit(
        Task(),
        qat.QuantizationAwareTraining(qat.get_config("w4g32", overrides=["weight.indivisible=channel"])),
        max_steps=1,
    )
    assert len(alive) > 2 and not any(alive[:-1]) and alive[-1]


@pytest.mark.parametrize("way", ["autograd", "func"])
def test_a_step_may_differentiate_by_itself(way):
    class Penalized(Classifier):
        def __init__(self):
            super().__init__()
            self.count = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

        def training_step(self, batch, batch_idx):
            loss, x = self.loss(batch), batch[0].clone().requires_grad_()
            if way == "autograd":
                (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            else:
                slope = torch.func.grad(lambda x: x.sin().sum())(x)
            self.count += 1
            return loss + slope.square().mean()

    fit(task := Penalized(), qat.QuantizationAwareTraining("a8w8"), max_steps=2)
    assert task.count == 2 and task.net[0].weight.isfinite().all() and len(qat.quantizers(task)) > 2
