"""Lightning's precision plugins. These run on CUDA where there is one."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import Classifier, History, callback, differing, fit, loader, ranges, trainer
from tests.integrations.lightning.test_modules import Gan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def options(precision, loss_scale=2.0**10):
    if precision != "16-mixed":
        return {"accelerator": DEVICE, "precision": precision}
    # Asked for by name on a CPU, Lightning would swap fp16 for bf16.
    scaler = torch.amp.GradScaler(DEVICE, init_scale=loss_scale)
    return {"accelerator": DEVICE, "plugins": [MixedPrecision("16-mixed", DEVICE, scaler)]}


@pytest.mark.slow
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
def test_training_and_testing_from_the_checkpoint(precision, learned, tmp_path):
    class Checked(Classifier):
        def validation_step(self, batch, batch_idx):
            if not self.trainer.sanity_checking:
                assert self.net(batch[0]).float().unique().numel() <= 16
            super().validation_step(batch, batch_idx)

    def quantize():
        return callback("a4w8", "placement=every_op", f"activation.learned={learned}")

    model, data = Checked(), torch.utils.data.DataLoader(loader().dataset, batch_size=48)
    run = fit(model, quantize(), val=data, max_epochs=5, **options(precision))
    loss = run.callback_metrics["loss"].item()
    assert loss < 0.5  # chance is 0.69
    assert {scale.dtype for _, scale, _ in simulation_of(model).quantizers.ranges().values()} == {torch.float32}
    run.save_checkpoint(tmp_path / "last.ckpt")
    (result,) = trainer(quantize(), **options(precision)).test(Classifier(), data, tmp_path / "last.ckpt", False)
    assert result["loss"] == loss


def test_steps_that_overflow_fp16_leave_learned_ranges_finite():
    model, history = Classifier(), History()
    quantize = callback("a8w8", "activation.learned=true", "weight.learned=true", "schedule.freeze_ranges=null")
    run = fit(model, quantize, history, max_epochs=3, **options("16-mixed", loss_scale=2.0**24))
    assert run.scaler.get_scale() < 2.0**24, "some steps overflowed"
    assert all(values.isfinite().all() for values in ranges(model).values())
    assert differing(history.ranges[-2], history.ranges[-1])


def test_the_loss_scale_does_not_reach_learned_ranges():
    found = []
    for loss_scale in (2.0**4, 2.0**10):
        model = Classifier()
        fit(model, callback("a8w8", "activation.learned=true"), max_steps=2, **options("16-mixed", loss_scale))
        found.append({key: value for key, value in model.state_dict().items() if key.startswith("_qat")})
    torch.testing.assert_close(*found, rtol=0.05, atol=1e-3)


def test_manual_optimization_under_autocast():
    model = Gan()
    fit(model, callback(include="generator"), **options("bf16-mixed"))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert ranges(model)
