"""All methods at once, through what happens to a run: resume, copies, DDP, the compiler, the callback and export."""

import copy
import io
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import qat
from qat.methods import reestimate_batchnorm, statistics
from tests.methods.nets import LEARNED, Residual, calibrated, config, images, mlp, scales, train

AT_CALIBRATION = ("methods.compensate=true", "methods.average_bits=4.5")


def everything(*more, oscillation="freeze", per_channel=False):
    switches = "equalize=true reestimate_batchnorm=true distill=1 quantized_share=0.7 oscillation_threshold=0.005"
    overrides = [f"methods.{switch}" for switch in [*switches.split(), f"oscillation={oscillation}"]]
    return config(*LEARNED, *overrides, *more, per_channel=per_channel)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def assert_same_state(a, b):
    a, b = dict(a), dict(b)
    assert json.loads(bytes(a.pop("_qat.plan"))) == json.loads(bytes(b.pop("_qat.plan")))
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("oscillation", "per_channel"), [("freeze", False), ("dampen", True)])
def test_a_resumed_or_copied_run_equals_one_that_never_stopped(oscillation, per_channel):
    batches, settings = images(12), everything(oscillation=oscillation, per_channel=per_channel)
    model = train(calibrated(Residual(), settings, batches[:2]), batches[:6])
    assert sum(statistics(model).values()) > 0
    twins = [qat.load(Residual(), through_a_file(model.state_dict())), copy.deepcopy(model), through_a_file(model)]
    train(model, batches[6:], first_step=6)
    for twin in twins:
        assert_same_state(train(twin, batches[6:], first_step=6).state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_groups(dtype):
    batches = list(torch.randn(4, 8, 16, dtype=dtype))
    settings = everything("weight.granularity=group", "weight.group_size=8", per_channel=None)
    model = train(calibrated(mlp(16, 8, 4).to(dtype), settings, batches), batches)
    assert model.eval()(batches[0]).isfinite().all()
    assert {scale.dtype for scale in scales(model).values()} == {torch.float32}


def test_a_step_reads_no_value_on_the_host(monkeypatch):
    model = train(calibrated(Residual(), everything(), images()), images(1))
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"Tensor.{name} in a step"))
    train(model, images(1))


def _rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    batches = [x * (1 + rank) for x in images(6, seed=rank)]
    model = calibrated(Residual(), everything(), batches[:2])
    train(nn.parallel.DistributedDataParallel(model), batches)
    reestimate_batchnorm(model, batches)
    torch.manual_seed(0)
    rounded = calibrated(Residual(), config(*AT_CALIBRATION), batches[:2]).state_dict()
    torch.save((model.state_dict(), model.eval()(images()[0]), rounded), folder / str(rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_end_with_the_same_model(tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path,), nprocs=2, start_method="spawn")
    (first, output, rounded), (second, other, twin) = (torch.load(tmp_path / rank) for rank in "01")
    assert_same_state(first, second)
    assert torch.equal(output, other)

    torch.manual_seed(0)
    both = [x * (1 + rank) for rank in (0, 1) for x in images(2, seed=rank)]
    assert_same_state(rounded, twin)
    assert_same_state(rounded, calibrated(Residual(), config(*AT_CALIBRATION), both).state_dict())


@pytest.mark.slow
def test_the_compiled_model_gets_the_same_gradients():
    x = torch.randn(8, 4)
    model = calibrated(mlp(4, 8, 3), everything(), [x])
    results = []
    for run in (model, torch.compile(model, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(run(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), AT_CALIBRATION])
def test_the_exported_file_computes_what_eval_does(tmp_path, more):
    import onnxruntime

    model = train(calibrated(Residual(), everything("placement=every_op", *more), images()), images(8))
    reestimate_batchnorm(model, images())
    x = images(1, seed=3)[0]
    qat.export(model.eval(), tmp_path / "model.onnx", example_inputs=(x,))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert (torch.from_numpy(output) - model(x)).abs().max() <= 1.01 * scales(model)["head:linear"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_callback_applies_them_and_resumes(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = Residual()

        def training_step(self, x):
            return F.cross_entropy(self.net(x), torch.arange(len(x)) % 4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def fit(settings, **options):
        module, saver = Module(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=2, callbacks=[qat.QuantizationAwareTraining(settings), saver], **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(images(4), batch_size=None), **options)
        return module

    never_freeze = "schedule.freeze_batchnorm=null"
    whole = fit(everything(never_freeze))
    assert statistics(whole)["frozen_share"] > 0
    resumed = fit(everything(never_freeze), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same_state(resumed.state_dict(), whole.state_dict())

    mean = whole.net.stem[1].running_mean.clone()
    reestimate_batchnorm(whole, images(4), forward=whole.net)
    torch.testing.assert_close(whole.net.stem[1].running_mean, mean)
