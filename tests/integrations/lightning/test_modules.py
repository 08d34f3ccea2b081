"""Any LightningModule, unmodified."""

import gc
import pickle
import random
import sys

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

from qat.errors import QatError
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import (
    Classifier,
    History,
    callback,
    dataset,
    differing,
    fit,
    is_quantized,
    loader,
    network,
    ranges,
    snapshot,
    trainer,
)


class Bookkeeper(Classifier):
    """Does in its step everything that recording and calibration must not leave behind."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.predictions = torchmetrics.CatMetric()
        self.register_buffer("total", torch.zeros(()))
        self.average = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.calls, self.seen = 0, []

    def training_step(self, batch, batch_idx):
        labels = batch.pop()
        logits = self.net(batch[0])
        self.accuracy(logits, labels)
        self.predictions.update(batch[0].flatten()[:1])
        self.total += labels.sum()
        self.average.data.lerp_(batch[0].mean(), 0.5)
        self.calls += 1
        self.seen.append((batch[0].sum().item(), torch.rand(()).item(), random.random(), np.random.rand()))
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return F.cross_entropy(logits, labels)

    def books(self):
        counted = (self.accuracy.tp + self.accuracy.fn).item()
        kept = self.predictions.compute().tolist()
        return self.calls, self.seen, self.total.item(), self.average.item(), counted, kept


class Counting:
    """Has a length, and goes on where it left off."""

    def __init__(self):
        self.batches = iter(loader(96))

    def __len__(self):
        return 6

    def __iter__(self):
        return (next(self.batches) for _ in range(6))


LOADERS = {
    "shuffled": lambda: loader(shuffle=True),
    "own generator": lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "persistent workers": lambda: loader(num_workers=1, persistent_workers=True, multiprocessing_context="fork"),
    "one shot": lambda: (batch for batch in loader()),
    "keeps its position": Counting,
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("start", [0, 4])
def test_recording_and_calibration_leave_no_trace(kind, start):
    books = []
    for callbacks in ([], [callback("a8w8", "schedule.calibration_batches=4", f"schedule.start={start}")]):
        random.seed(0)
        np.random.seed(0)
        model = Bookkeeper()
        run = fit(model, *callbacks, train=LOADERS[kind](), max_epochs=1 if kind == "one shot" else 2)
        books.append((model.books(), run.callback_metrics["batches"].item()))
    assert books[0] == books[1]
    assert is_quantized(model)


def test_dict_batches_from_several_loaders_and_a_transfer_hook():
    class TwoSources(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if isinstance(batch, dict):
                for part in batch.values():
                    part["image"] = part["image"] / 100
            return batch

        def training_step(self, batch):
            return sum(self.loss((part["image"], part["label"])) for part in batch.values())

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.loss(batch))

    def source(size):
        return DataLoader([{"image": image, "label": label} for image, label in dataset(size, gain=100)], batch_size=8)

    model = TwoSources()
    fit(model, callback(), train={"a": source(48), "b": source(16)}, val=[loader(8), loader(16)])
    assert is_quantized(model)
    assert max(scale.max() for _, scale, _ in simulation_of(model).quantizers.ranges().values()) < 0.1, (
        "the hook ran exactly once"
    )
    assert min(scale.min() for _, scale, _ in simulation_of(model).quantizers.ranges().values()) > 1e-4


def test_a_step_that_fetches_its_own_batches():
    class Fetches(Classifier):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    model = Fetches()
    assert fit(model, callback()).global_step == 6
    assert is_quantized(model)


class Gan(L.LightningModule):
    def __init__(self, lightning_optimizers=True):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.lightning_optimizers = lightning_optimizers
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 32))
        self.critic = network()

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers(self.lightning_optimizers)
        real = batch[0].requires_grad_()
        with self.toggled_optimizer(for_generator):
            fake = self.generator(torch.randn(8, 4, device=self.device)).view(-1, 2, 4, 4)
            for_generator.zero_grad()
            self.manual_backward(-self.critic(fake).mean())
            self.clip_gradients(for_generator, 1.0, "norm")
            for_generator.step()

        def closure():
            score = self.critic(real).mean()
            (slope,) = torch.autograd.grad(score, real, create_graph=True)
            for_critic.zero_grad()
            self.manual_backward(self.critic(fake.detach()).mean() - score + slope.square().sum())

        for_critic.step(closure=closure)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 1e-2) for part in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.9)]


@pytest.mark.parametrize("lightning_optimizers", [True, False])
@pytest.mark.parametrize("include", ["generator", None])
def test_manual_optimization_with_two_optimizers(include, lightning_optimizers):
    seen = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(ranges(module))

    model = Gan(lightning_optimizers)
    run = fit(model, callback(include=include), Watch())
    assert {state["step"].item() for optimizer in run.optimizers for state in optimizer.state.values()} == {6}
    assert run.lr_scheduler_configs[0].scheduler.last_epoch == 6
    assert differing(seen[0], seen[1])
    assert any("critic" in name for name in seen[0]) == (include is None)
    assert any("generator" in name for name in seen[0])


def test_a_training_step_that_needs_optimizers_gives_way_to_the_stages_own_and_says_so(caplog):
    class Predicts(Gan):
        def predict_step(self, batch):
            return self.critic(batch[0])

    model = Predicts()
    with caplog.at_level("INFO", "qat"):
        trainer(callback(calibration_data=loader())).predict(model, loader())
    assert {name.split(".")[0] for name in ranges(model)} == {"critic"}
    assert "so calibration runs predict_step" in caplog.text


@pytest.mark.filterwarnings("error::qat.errors.QatWarning")
def test_a_step_that_takes_turns_has_both_turns_planned():
    class Alternates(Classifier):
        def __init__(self):
            super().__init__()
            self.other = network()

        def training_step(self, batch, batch_idx):
            return F.cross_entropy((self.other if batch_idx % 2 else self.net)(batch[0]), batch[1])

    model = Alternates()
    fit(model, callback())
    assert {name.split(".")[0] for name in ranges(model)} == {"net", "other"}


def test_include_leaves_a_teacher_exactly_as_it_was():
    class Distills(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = network().requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.net(batch[0]), self.teacher(batch[0]))

    model, reference = Distills(), Distills()
    fit(model, callback("a4w4", "schedule.freeze_batchnorm=0", include="net"))
    fit(reference)
    images = dataset().tensors[0]
    assert is_quantized(model)
    assert torch.equal(model.teacher.eval()(images), reference.teacher.eval()(images))


class BuiltLate(Classifier):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = network()


def test_configure_model_also_when_restoring(tmp_path):
    model, again = BuiltLate(), BuiltLate()
    fit(model, callback()).save_checkpoint(tmp_path / "late.ckpt")
    trainer(callback()).test(again, loader(), ckpt_path=tmp_path / "late.ckpt", verbose=False)
    assert is_quantized(again)
    assert not differing(snapshot(model), snapshot(again))


def test_frozen_layers_stay_frozen_and_are_quantized():
    model = Classifier()
    model.net[:2].requires_grad_(False).eval()
    before = snapshot(model.net[:2])
    fit(model, callback(), val=loader(8), max_epochs=3)
    assert not differing(before, snapshot(model.net[:2]))
    assert not model.net[1].training
    assert not model.net[0].weight.requires_grad
    assert any("net.0" in name and "weight" in name for name in ranges(model))


def test_lazy_layers():
    model = Classifier()
    model.net[5] = nn.LazyLinear(2)
    fit(model, callback())
    assert is_quantized(model)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["module", "submodule"])
def test_a_compiled_module_trains_as_the_eager_one_does(whole):
    eager, model = Classifier(), Classifier()
    overrides = ("schedule.start=2", "schedule.freeze_ranges=4", "schedule.freeze_batchnorm=null")
    expected = fit(eager, callback("a8w8", *overrides), val=loader(8)).callback_metrics["loss"]
    torch.compiler.reset()
    if not whole:
        model.net = torch.compile(model.net, backend="aot_eager")
    compiled = torch.compile(model, backend="aot_eager") if whole else model
    run = fit(compiled, callback("a8w8", *overrides), val=loader(8))
    torch.testing.assert_close(ranges(model), ranges(eager), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(run.callback_metrics["loss"], expected, rtol=0, atol=1e-5)


def test_fast_dev_run_is_quantized():
    model = Classifier()
    fit(model, callback(), val=loader(8), fast_dev_run=True)
    assert is_quantized(model)


def test_one_callback_serves_one_model_after_another():
    quantize = callback("a8w8", "schedule.start=2")
    for _ in range(2):
        history = History()
        fit(Classifier(), quantize, history)
        assert history.first_quantized() == 2


def test_a_model_prepared_at_another_precision_is_refused():
    model = Classifier()
    fit(model, callback("a8w8"))
    with pytest.raises(QatError, match=r"a8w8.*a4w4.*requantize=True"):
        fit(model, callback("a4w4"))
    fit(model, callback("a4w4", requantize=True))
    assert simulation_of(model).config.name == "a4w4"


def test_a_failing_step_leaves_the_model_float_and_its_methods_back():
    class Fails(Classifier):
        def training_step(self, batch, batch_idx):
            self.loss(batch)
            raise KeyError("label")

    model = Fails()
    with pytest.raises(KeyError, match="label"):
        fit(model, callback())
    assert simulation_of(model) is None
    assert "log" not in vars(model)


def test_the_trainer_can_be_pickled_during_a_run():
    """Loader workers that are spawned receive the datamodule, and through it the trainer."""
    copies = []

    class Pickles(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            copies.append(pickle.dumps(trainer))

        def __reduce__(self):
            return L.Callback, ()

    fit(Classifier(), callback(), Pickles(), max_steps=1)
    assert is_quantized(pickle.loads(copies[0]).lightning_module)


def test_an_unknown_strategy_is_refused_by_name():
    class Exotic(L.pytorch.strategies.Strategy):
        root_device = torch.device("cpu")
        is_global_zero = True
        model_to_device = SingleDeviceStrategy.model_to_device
        reduce = SingleDeviceStrategy.reduce
        barrier = SingleDeviceStrategy.barrier
        broadcast = SingleDeviceStrategy.broadcast
        all_gather = SingleDeviceStrategy.all_gather
        global_rank = 0

    with pytest.raises(QatError, match=r"Exotic.*DDP"):
        fit(Classifier(), callback(), strategy=Exotic())


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps():
    marks = []

    class Measures(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step in (200, 2000):
                gc.collect()
                sys._clear_type_cache()  # bounded, but slow to fill
                sizes = [item.numel() for item in gc.get_objects() if type(item) is torch.Tensor]
                marks.append((len(sizes), sum(sizes), sys.getallocatedblocks()))

    model = Classifier()
    model.net = nn.Sequential(nn.Flatten(), nn.Linear(32, 2))
    data = DataLoader([next(iter(loader()))] * 100, batch_size=None)
    fit(model, callback("a8w8", "schedule.freeze_ranges=null"), Measures(), train=data, max_steps=2000)
    (count, size, objects), (later_count, later_size, later_objects) = marks
    assert (later_count, later_size) == (count, size)
    assert later_objects - objects < 900, "one leaked Python object a step would be 1,800"
