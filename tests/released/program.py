"""A program written against the released commit, bc68ebb, that uses each public name. It is never edited to pass."""

import dataclasses
import types
from importlib import import_module

import lightning as L
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import qat
import qat.capture
import qat.metrics
from qat import methods, observers
from qat.backends import dequantize, quantize, quantize_dequantize
from qat.config import Spec
from qat.export import Exported, Verification, check_format, load_runner
from qat.tasks.lora import add_lora

torch.manual_seed(0)
batches = list(torch.randn(4, 8, 3, 8, 8))


def raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind:
        return True
    return False


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    return nn.Sequential(*layers)


# Configs
assert [str(precision) for precision in qat.Precision] == ["a16w16", "a16w8", "a16w4", "a8w8", "a8w4"]
config = qat.get_config(qat.Precision.A8W4, target="arm", per_channel=True, overrides=["activation.observer=histogram"])
assert isinstance(config, qat.QuantConfig) and (config.weight.qmin, config.weight.qmax) == (-7, 7)
assert qat.get_config(yaml.safe_load(yaml.safe_dump(config.to_dict()))) == config
assert qat.QuantConfig.from_dict(config.to_dict()) == config
assert dataclasses.replace(config, strict=True).strict
assert qat.get_config("a8w8").name == "a8w8" and qat.get_config("a8w8").weight.bits == 8
assert qat.get_config("a8w8", overrides=["weight.mapping=affine"]).weight.mapping == "affine"
assert qat.get_config("a8w8", target="mediatek").weight.mapping == "affine"
assert qat.get_config({"weight": {"bits": 3}}, target={"base": "onnx"}).output_activation is None
assert raises(qat.ConfigError, qat.get_config, "a16w16", target="xnnpack")
assert issubclass(qat.ConfigError, qat.QatError) and issubclass(qat.QatWarning, Warning)

# A plain loop
model = network()
keys = list(model.state_dict())
assert qat.prepare(model, "a8w8", example_inputs=(batches[0],)) is model
assert qat.calibrate(model, [(x, 0) for x in batches], forward=lambda batch: model(batch[0])) is model
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in batches:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    qat.step(model, grad_scale=1.0)
methods.reestimate_batchnorm(model, batches, forward=None, norms=None)
assert methods.statistics(model) == {}
model.eval()

report = qat.report(model, batches, sensitivity_passes=4)
assert report.sqnr > 10 and report.sites and report.layers and report.summary()
assert isinstance(report.floats, list) and isinstance(report.findings, list)
assert report.save("report.html").stat().st_size and report.save("report.csv").stat().st_size

check_format(qat.get_config("a8w8"), "onnx")
exported = qat.export(model, "model.onnx", example_inputs=(batches[0],), verify=batches, dynamic_axes={"input": [0]})
assert isinstance(exported, Exported) and isinstance(exported.verification, Verification)
assert (exported.format, exported.companions, exported.undelegated) == ("onnx", (), ())
assert exported.size == exported.path.stat().st_size
assert exported.verification.max_steps <= 1 and exported.verification.equal_predictions > 0.9
assert exported.verification.first_divergence in (None, *exported.verification.layers)
assert torch.allclose(load_runner("model.onnx")(batches[1])[0], model(batches[1]), atol=0.05)
assert qat.export(model, "other", batches[0], format="pt2").format == "pt2"
assert qat.export(model, "model.encodings", batches[0]).companions

twin = qat.load(network(), model.state_dict(), quantized=True, strict=True).eval()
assert torch.equal(twin(batches[0]), model(batches[0]))
assert raises(qat.QatError, qat.capture.enable, model)  # it needs a GPU
qat.capture.disable(model)
assert list(qat.remove(model).state_dict()) == keys

widths = methods.search_bits(model, "a8w8", batches, average_bits=6)
assert isinstance(widths, methods.BitWidths) and widths.average_bits <= 6 and widths.bits
assert isinstance(widths.config, qat.QuantConfig)

sqnr = qat.metrics.SQNR()
sqnr.update(torch.tensor([1.1]), torch.tensor([1.0]))
assert abs(sqnr.compute() - 20) < 1e-3


# Lightning
class Task(qat.QuantizedCheckpointMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


callback = qat.QuantizationAwareTraining(
    "a8w8", include="net", calibration_data=batches, requantize=True, capture=False
)
task = Task()
trainer = L.Trainer(accelerator="cpu", max_steps=2, callbacks=[callback], logger=False, enable_checkpointing=False)
trainer.fit(task, DataLoader(batches, batch_size=None))
trainer.save_checkpoint("task.ckpt")
assert callback.config.include == ("net",)
assert torch.equal(Task.load_from_checkpoint("task.ckpt").eval().net(batches[0]), task.eval().net(batches[0]))


# Ops of one's own, and adapters
@qat.register_op
def running_sum(x):
    return torch.cumsum(x, 1)


class Summing(nn.Linear):
    def forward(self, x):
        return running_sum(super().forward(x))


x = torch.randn(512, 32)
summing = qat.calibrate(qat.prepare(Summing(32, 32), "a8w8", x), [x]).eval()
assert summing(x).unique().numel() <= 256
adapted = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2))
add_lora(adapted, 2, alpha=4, layers="0")
assert sum(p.numel() for p in adapted.parameters() if p.requires_grad) == 128

# Building blocks
for kind in ("MinMax", "MovingAverageMinMax", "Histogram", "Percentile", "MSE", "PerChannelMinMax"):
    quantizer = qat.FakeQuantize(getattr(observers, f"{kind}Observer"), dtype=torch.int4)
    assert quantizer.calibrate(x).eval()(x)[0].unique().numel() <= 16
    assert (quantizer.calculate_qparams()[0] > 0).all()
assert observers.FixedObserver(scale=0.5, zero_point=1).calculate_qparams() == (0.5, 1)
assert isinstance(observers.from_spec(Spec(qmin=0, qmax=15, observer="mse")), observers.MSEObserver)


class Latest(observers.Observer):
    def fold(self):
        self.min_val.copy_(self.pending_min)
        self.max_val.copy_(self.pending_max)


observers.register("latest", Latest)
assert qat.get_config("a8w8", overrides=["activation.observer=latest"]).input_activation.observer == "latest"
assert qat.emulate_int(x, bits=4, method="tensor")[0].unique().numel() <= 16

half, zero = torch.tensor(0.5), torch.tensor(0)
assert quantize(torch.tensor([1.3]), half, zero, -8, 7).item() == 3
assert dequantize(torch.tensor([3.0]), half, zero).item() == 1.5
with qat.set_backend("torch_builtins"):
    reference = qat.get_backend()
    assert reference.name == "torch_builtins"
    assert quantize_dequantize(torch.tensor([1.3]), half, zero, -8, 7).item() == 1.5
functions = {name: getattr(reference, name) for name in ("quantize", "dequantize", "quantize_dequantize")}
qat.add_backend("mine", types.SimpleNamespace(**functions))

# What the files in conf/ name
for module, names in {
    "models": ("DepthwiseNet", "timm_model", "torchvision_model"),
    "data": ("CIFAR10", "Digits", "FashionMNIST"),
    "image_folder": ("ImageFolder",),
    "language": ("CausalLM",),
    "text": ("TextData",),
    "sweep": ("SweepListener",),
}.items():
    assert all(callable(getattr(import_module(f"qat.tasks.{module}"), name)) for name in names)
