"""What each of two ranks runs for test_distributed.py. Every case saves what it found; the tests judge it."""

import logging
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import qat
from qat.errors import QatError
from qat.simulation.core import simulation_of
from qat.training import operations
from tests.integrations.lightning.cpu_sync import sync_batchnorm_on_cpu
from tests.integrations.lightning.support import Classifier, callback, fit, loader, outputs, ranges, snapshot, trainer
from tests.integrations.lightning.test_modules import Gan

RANK = int(os.environ.get("LOCAL_RANK", 0))
TIMEOUT = timedelta(seconds=90)
LEARNED = ("activation.learned=true", "weight.learned=true")
DISTILLED = ("methods.distill=1", "methods.distill_blocks=10")
KINDS = {
    "minmax": ("activation.observer=minmax", "activation.learned=false"),
    "histogram": ("activation.observer=histogram", "activation.learned=false"),
    "learned": (*LEARNED, "weight.granularity=tensor"),
}
_UNCORRECTED = "methods.correct_bias=false"  # its median of means depends on how a batch is split between ranks
SYNCHRONIZED = {
    "observed": (*KINDS["minmax"], _UNCORRECTED),
    "learned and re-estimated": (*KINDS["learned"], _UNCORRECTED, "methods.reestimate_batchnorm=true"),
}


def ddp(**options):
    return {"strategy": DDPStrategy(timeout=TIMEOUT, **options), "devices": 2}


def fsdp(one_file=True):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=not one_file, timeout=TIMEOUT)
    return {"strategy": strategy, "devices": 2}


class Deep(Classifier):
    def __init__(self, depth=1, shard=False, seed=0, dropout=0.0):
        super().__init__(seed=seed, dropout=dropout)
        # Three channels do not divide between two ranks.
        blocks = [nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), nn.ReLU()) for _ in range(depth)]
        self.net = nn.Sequential(nn.Conv2d(2, 3, 1), *blocks, nn.Flatten(), nn.Dropout(dropout), nn.Linear(48, 2))
        self.shard = shard

    def configure_model(self):
        if self.shard and not hasattr(self.net, "reshard"):
            for part in (self.net[1], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Plain(Classifier):
    """With no BatchNorm, two ranks compute what one does on both batches."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 2))


class Normalized(Classifier):
    """Adam would blow up the rounding noise that is the whole gradient of a bias before a BatchNorm."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def whole_state(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {key: value.clone() for key, value in state.items()}


def uneven_data(folder):
    found = {}
    for kind, overrides in KINDS.items():
        model, data = Classifier(), loader(gain=100.0 if RANK else 1.0)
        fit(model, callback("a8w8", *overrides), train=data, use_distributed_sampler=False, **ddp())
        found[kind] = {"state": snapshot(model), "ranges": ranges(model)}
    return found


def against_one_process(folder):
    found = {}
    for kind, overrides in KINDS.items():
        model = Plain()
        quantize = callback("a8w8", *overrides, "schedule.freeze_ranges=null")
        fit(model, quantize, train=loader(seed=RANK), use_distributed_sampler=False, max_steps=3, **ddp())
        found[kind] = ranges(model)
    return found


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.late = (nn.Linear(32, 2) for _ in range(3))

    def forward(self, images, step):
        if RANK and step >= 3:
            return self.late(images.flatten(1))
        return self.right(images.flatten(1)) if RANK else self.left(images.flatten(1)).tanh()


def branches(folder):
    class Branching(Classifier):
        def loss(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0], self.global_step), batch[1])

    found = {}
    for kind, overrides in KINDS.items():
        model = Branching()
        model.net = Forked()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(model, callback("a8w8", *overrides), max_epochs=2, **ddp(find_unused_parameters=True))
        found[kind] = {"state": snapshot(model), "ranges": ranges(model), "warnings": [str(w.message) for w in caught]}
    return found


def manual_optimization(folder):
    class Generates(Gan):
        def training_step(self, batch):
            optimizer, _ = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward((self.generator(batch[0].flatten(1)[:, :4]) - batch[0].flatten(1)).square().mean())
            optimizer.step()

    model = Generates()
    fit(model, callback(include="generator"), **ddp(find_unused_parameters=True))
    return snapshot(model)


def plain_loop(folder):
    model, batches = Plain().net, list(loader(gain=100.0 if RANK else 1.0))
    qat.prepare(model, "a8w8", batches[0][0])
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), 1e-4)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(images), labels).backward()
        optimizer.step()
        qat.step(wrapped)
    return snapshot(model)


def collectives(folder):
    """How many `qat.step` issues, for a shallow and a deep model."""
    names = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "broadcast", "barrier")
    real_step, counts = operations.step, []

    def counted(*args, **kwargs):
        with ExitStack() as stack:
            spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
            gather = torch.distributed.tensor.DTensor
            spies.append(
                stack.enter_context(
                    mock.patch.object(gather, "full_tensor", autospec=True, side_effect=gather.full_tensor)
                )
            )
            real_step(*args, **kwargs)
        counts.append(sum(spy.call_count for spy in spies))

    found = {}
    with mock.patch.object(operations, "step", counted):
        for engine in (ddp, fsdp):
            for kind in ("histogram", "learned"):
                for depth in (1, 4):
                    quantize = callback("a8w8", *KINDS[kind], "schedule.freeze_ranges=null")
                    fit(Deep(depth, shard=engine is fsdp), quantize, max_steps=2, **engine())
                    found[engine.__name__, kind, depth] = counts[-1]
    return found


def checkpoints(folder):
    found = {}
    engines = {"ddp": ddp, "fsdp": fsdp, "fsdp folder": lambda: fsdp(one_file=False)}
    for name, engine in engines.items():

        def run(*callbacks, seed, name=name, engine=engine, **options):
            model = Deep(shard=name != "ddp", seed=seed, dropout=0.2)
            quantize = callback("a8w8", "schedule.start=2", "methods.reestimate_batchnorm=true")
            data = {"train": loader(shuffle=True), "val": loader(16)}
            return model, fit(model, quantize, *callbacks, max_epochs=3, **data, **engine(), **options)

        saver = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        model, _ = run(saver, seed=0)
        found[name] = {"state": whole_state(model), "ranges": ranges(model), "outputs": outputs(model)}
        for step in (1, 4):
            resumed, _ = run(seed=1, ckpt_path=folder / name / f"step={step}.ckpt")
            found[name][step] = whole_state(resumed)
        fresh, last = Deep(shard=name != "ddp", seed=1), folder / name / "step=9.ckpt"
        trainer(callback(), **engine()).test(fresh, loader(16), ckpt_path=last, verbose=False)
        for _ in range(2):  # the second time over the first
            fresh.trainer.save_checkpoint(folder / name / "again.ckpt")
        found[name]["tested"] = outputs(fresh)
    return found


def sharded_against_replicated(folder):
    found = {}
    for engine in (ddp, fsdp):
        model = Deep(shard=engine is fsdp)
        quantize = callback("a8w8", "weight.granularity=tensor", "methods.average_bits=6", "mode=calibrate")
        fit(model, quantize, **engine())
        found[engine.__name__] = {"ranges": ranges(model), "outputs": outputs(model)}
    return found


def sharding_after_calibration(folder):
    """How one step changes each learned scale, while the weights stand still."""

    def stepped(model):
        before = simulation_of(model).quantizers.ranges()
        model.train()(images).square().mean().backward()
        qat.step(model)
        after = simulation_of(model).quantizers.ranges()
        return torch.cat([(after[name].scale / before[name].scale).flatten() for name in before])

    torch.manual_seed(0)
    images, config = torch.randn(16, 32), qat.get_config("a8w4", overrides=list(LEARNED))
    model = fully_shard(qat.calibrate(qat.prepare(Plain().net, config, images), [images]))
    return {"sharded": stepped(model), "whole again": stepped(qat.load(Plain().net, whole_state(model)))}


class Taught(Deep):
    """With BatchNorm's statistics fixed, sharding changes nothing."""

    def __init__(self, alone, shard):
        super().__init__(3, shard)
        self.alone = alone
        self.net.eval()

    def loss(self, batch):
        return qat.methods.distillation_loss(self.net, batch[0]) if self.alone else super().loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4 if self.alone else 0.05, momentum=0.5)


def distillation(folder):
    found = {}
    engines = {"ddp": ddp, "fsdp": fsdp, "fsdp folder": lambda: fsdp(one_file=False)}
    for name, engine in engines.items():
        for alone in (False, True):

            def run(*callbacks, name=name, engine=engine, alone=alone, **options):
                model = Taught(alone, shard=name != "ddp")
                quantize = callback("a8w8", *KINDS["minmax"], _UNCORRECTED, *DISTILLED)
                fit(model, quantize, *callbacks, max_steps=3, **engine(), **options)
                shares = [hasattr(tensor, "to_local") for key, tensor in model.state_dict().items() if "teacher" in key]
                return {"state": whole_state(model), "sharded": sum(shares)}

            place = folder / "distilled" / f"{name} {alone}"
            found[name, alone] = run(ModelCheckpoint(place, "{step}", every_n_train_steps=1, save_top_k=-1))
            found[name, alone]["resumed"] = run(ckpt_path=place / "step=2.ckpt")["state"]
    return found


def distillation_of_a_model_sharded_later(folder):
    images, net = next(iter(loader()))[0], Deep(3).net.eval()
    answer = net(images).softmax(1).detach()
    qat.calibrate(qat.prepare(net, qat.get_config("a8w4", overrides=["methods.distill=1"]), images), [images]).train()
    for part in (net[1], net):
        fully_shard(part)
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.no_grad():
            expected = nn.functional.kl_div(net(images).log_softmax(1), answer, reduction="batchmean")
        loss = qat.methods.distillation_loss(net, images)
        losses.append((loss.detach(), expected))
        loss.backward()
        optimizer.step()
        qat.step(net)
    teacher = [tensor for key, tensor in net.state_dict().items() if "teacher" in key]
    return losses, sum(hasattr(tensor, "to_local") for tensor in teacher)


def refusals(folder):
    attempts = {
        "tensor parallel": lambda: fit(Deep(), callback(), strategy=ModelParallelStrategy(1, 2), devices=2),
        "compensation": lambda: fit(Deep(shard=True), callback("a8w4", "methods.compensate=true"), **fsdp()),
        "precision": lambda: fit(Deep(shard=True), callback("a8w4"), ckpt_path=folder / "fsdp/step=9.ckpt", **fsdp()),
        "model": lambda: fit(Deep(2, shard=True), callback(), ckpt_path=folder / "fsdp folder/step=9.ckpt", **fsdp()),
    }
    found = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except QatError as error:
            found[name] = str(error)
    return found


def synchronized_batchnorm(folder, device="cpu"):
    kinds, found = set(), {}

    class Notes(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            kinds.add(type(module.net[1]).__name__)

    def run(overrides, *callbacks, **options):
        devices = [torch.device(device)] * 2
        strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo", timeout=TIMEOUT)
        model, data = Normalized(), {"train": loader(16, seed=RANK, gain=1 + RANK), "val": loader(16)}
        count = 2 if device == "cpu" else 1  # Lightning checks that the machine has so many
        options |= {"strategy": strategy, "accelerator": devices[0].type, "devices": count, "sync_batchnorm": True}
        with sync_batchnorm_on_cpu() if device == "cpu" else nullcontext():
            quantize = callback("a8w8", *overrides)
            fit(model, quantize, Notes(), *callbacks, use_distributed_sampler=False, max_epochs=2, **data, **options)
        return model

    for kind, overrides in SYNCHRONIZED.items():
        saver = ModelCheckpoint(folder / "synchronized" / kind, "{epoch}", save_top_k=-1)
        model = run(overrides, saver)
        found[kind] = {
            "state": snapshot(model),
            "ranges": ranges(model),
            "resumed": snapshot(run(overrides, ckpt_path=Path(saver.dirpath) / "epoch=0.ckpt")),
            "outputs": outputs(model),
            "device": device,
            "modules": sorted(kinds),
            "folded": [weight.name for weight in simulation_of(model).quantizers.folded],
        }
    return found


def synchronized_batchnorm_on_a_gpu(folder):
    """Both ranks share one."""
    return synchronized_batchnorm(folder, "cuda:0")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    for case in sys.argv[2:]:
        try:
            result = globals()[case](folder)
        except Exception:
            result = traceback.format_exc()
        torch.save(result, folder / f"{case}.{RANK}.pt")
