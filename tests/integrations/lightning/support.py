"""Small models, data and trainers that the callback's tests share."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat
from qat.simulation.core import simulation_of


def dataset(size=48, seed=0, gain=1.0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(size, 2, 4, 4, generator=generator)
    return TensorDataset(images * gain, images.mean((2, 3)).argmax(1))


def loader(size=48, seed=0, gain=1.0, **options):
    return DataLoader(dataset(size, seed, gain), batch_size=8, **options)


def network(width=4, dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(2, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(16 * width, 2),
    )


class Classifier(L.LightningModule):
    """Has no `forward`, like many real ones."""

    def __init__(self, width=4, dropout=0.0, lr=1e-2, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = network(width, dropout)

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def callback(precision="a8w8", *overrides, **options):
    config = qat.get_config(precision, overrides=["schedule.calibration_batches=2", *overrides])
    return qat.QuantizationAwareTraining(config, **options)


def trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in callbacks),
    }
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, *callbacks, train=None, val=None, ckpt_path=None, **options):
    if not options.keys() & {"max_steps", "max_epochs", "fast_dev_run"}:
        options["max_epochs"] = 1
    run = trainer(*callbacks, **options)
    run.fit(model, loader() if train is None else train, val, ckpt_path=ckpt_path)
    return run


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def ranges(model):
    return {
        name: torch.cat([scale.flatten(), zero.flatten()])
        for name, (_, scale, zero) in simulation_of(model).quantizers.ranges().items()
    }


def differing(first, second):
    """The keys under which two dicts of tensors are not bit-identical."""
    both = first.keys() & second.keys()
    return sorted(first.keys() ^ second.keys()) + sorted(
        key for key in both if not torch.equal(first[key], second[key])
    )


@torch.no_grad()
def outputs(model):
    net = model.net.eval()
    return net(dataset(16, seed=9).tensors[0].to(next(net.parameters())))


def is_quantized(model):
    """Judged by behaviour: the outputs differ from those of a float network with the same weights."""
    twin = Classifier(width=model.hparams.width)
    twin.load_state_dict({key: value for key, value in model.state_dict().items() if key.startswith("net.")})
    return not torch.allclose(outputs(model).cpu(), outputs(twin.to(outputs(model).dtype)), rtol=0, atol=1e-5)


class History(L.Callback):
    """What each training batch ran with, and what it left behind."""

    def __init__(self):
        self.quantized, self.ranges, self.statistics = [], [], []

    def on_train_batch_end(self, trainer, module, *_):
        quantized = simulation_of(module) is not None
        self.quantized.append(quantized)
        self.ranges.append(ranges(module) if quantized else {})
        self.statistics.append(module.net[1].running_mean.clone())

    def first_quantized(self):
        return self.quantized.index(True)

    def last_range_change(self):
        return max(i for i in range(1, len(self.ranges)) if differing(self.ranges[i], self.ranges[i - 1]))

    def last_statistics_change(self):
        steps = range(1, len(self.statistics))
        return max(i for i in steps if not torch.equal(self.statistics[i], self.statistics[i - 1]))
