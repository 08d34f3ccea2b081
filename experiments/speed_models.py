"""The workloads of speed.py, and each tool's way of quantizing them."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qat
from qat.simulation.core import simulation_of


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of a batch: images if it has four axes, tokens if two
    device: str = "cuda"
    bf16: bool = True
    channels_last: bool = True

    def batch(self) -> Tensor:
        if len(self.shape) == 2:
            return torch.randint(32000, self.shape, device=self.device)
        x = torch.randn(self.shape, device=self.device)
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = self.build()
        if self.channels_last:
            model.to(memory_format=torch.channels_last)
        # Calibration runs in eval mode. Without statistics it finds ranges on which MobileNetV2 diverges at once.
        torch.optim.swa_utils.update_bn([self.batch()[:16]], model)
        return model


def loss_of(output: Tensor, x: Tensor) -> Tensor:
    labels = x.flatten() if x.ndim == 2 else torch.arange(len(x), device=x.device) % 10
    return F.cross_entropy(output.flatten(0, -2), labels)


def _vision(name: str, **options: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name, **options)

    return build


def _vit() -> nn.Module:
    import timm

    return timm.create_model("vit_small_patch16_224")


class Llama(nn.Module):
    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "num_attention_heads": 16}
        self.model = LlamaModel(LlamaConfig(vocab_size=32000, use_cache=False, **sizes))
        self.lm_head = nn.Linear(2048, 32000, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.lm_head(self.model(x).last_hidden_state)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """A depthwise and a pointwise convolution, with a residual add where the shapes allow one."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(*_conv(inputs, inputs, 3, stride, inputs), nn.ReLU(), *_conv(inputs, outputs, 1))
        self.relu, self.adds = nn.ReLU(), stride == 1

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(x + self.body(x) if self.adds else self.body(x))


def _depthwise_net(channels: int, blocks: list[tuple[int, int, int]]) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(blocks[-1][1], 10)
    return nn.Sequential(*_conv(channels, blocks[0][0], 3, 2), nn.ReLU(), *(Block(*block) for block in blocks), *head)


def _stack(depth: int, batch: int) -> Workload:
    if not torch.cuda.is_available():
        return Workload(lambda: _depthwise_net(3, [(16, 16, 1)] * depth), (batch, 3, 16, 16), **_CPU)
    return Workload(lambda: _depthwise_net(3, [(128, 128, 1)] * depth), (batch, 3, 112, 112))


_CPU = {"device": "cpu", "bf16": False, "channels_last": False}
WORKLOADS = {
    "ResNet-50": Workload(_vision("resnet50"), (128, 3, 224, 224)),
    "MobileNetV2": Workload(_vision("mobilenet_v2"), (128, 3, 224, 224)),
    "ViT-S": Workload(_vit, (128, 3, 224, 224), channels_last=False),
    "Llama": Workload(Llama, (4, 1024), channels_last=False),
    "ResNet-50 fp32": Workload(_vision("resnet50"), (128, 3, 224, 224), bf16=False),
    "CPU depthwise net": Workload(
        lambda: _depthwise_net(1, [(16, 32, 2), (32, 32, 1), (32, 64, 2)]), (32, 1, 28, 28), **_CPU
    ),
    "CPU ResNet-18": Workload(_vision("resnet18", num_classes=10), (32, 3, 32, 32), **_CPU),
}
SCALING = {
    "4 blocks, batch 64": _stack(4, 64),
    "40 blocks, batch 64": _stack(40, 64),
    "4 blocks, batch 640": _stack(4, 640),
}


class Quantized(NamedTuple):
    model: nn.Module
    sites: int  # quantizers, of weights and activations together


def _count(model: nn.Module, kind: type | tuple[type, ...]) -> int:
    return sum(isinstance(module, kind) and getattr(module, "is_enabled", True) is True for module in model.modules())


def ours(model: nn.Module, x: Tensor, learned: bool = False) -> Quantized:
    overrides = [f"weight.learned={learned}", "weight.observer=minmax"]
    if x.ndim == 2:
        config = qat.get_config("a8w4g32", overrides=overrides)
    else:
        config = qat.get_config("a8w8", overrides=[*overrides, f"activation.learned={learned}"])
    qat.calibrate(qat.prepare(model, config, (x,)), [x])
    return Quantized(model, len(simulation_of(model).quantizers))


def ours_at_layers(model: nn.Module, x: Tensor) -> Quantized:
    """ModelOpt's placement: only the inputs and weights of layers. They are still observed."""
    inputs = {"op": ["conv", "linear"], "input_activation": {"bits": 8}}
    qat.calibrate(qat.prepare(model, qat.get_config({"weight": {"bits": 8}, "rules": [inputs]}), (x,)), [x])
    return Quantized(model, len(simulation_of(model).quantizers))


def torchao(model: nn.Module, x: Tensor) -> Quantized:
    if x.ndim == 2:
        from torchao.quantization import qat as ao
        from torchao.quantization import quantize_

        tokens = ao.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        groups = ao.IntxFakeQuantizeConfig(torch.int4, group_size=32)
        quantize_(model.model, ao.QATConfig(activation_config=tokens, weight_config=groups, step="prepare"))
        return Quantized(model, _count(model, ao.FakeQuantizerBase))

    from torchao.quantization.pt2e import FakeQuantizeBase
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
    graph = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module(check_guards=False)
    graph = prepare_qat_pt2e(graph, quantizer).to(x.device)
    return Quantized(graph, _count(graph, FakeQuantizeBase))


def aimet(model: nn.Module, x: Tensor) -> Quantized:
    import aimet_torch
    from aimet_torch.model_preparer import prepare_model
    from aimet_torch.quantization.base import QuantizerBase

    aimet_torch.quantization.set_backend("triton" if x.is_cuda else "torch_builtins")
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        model = prepare_model(model)  # makes modules of the residual adds; it cannot trace the transformers
    simulation = aimet_torch.QuantizationSimModel(model, x, default_output_bw=8, default_param_bw=8, in_place=True)
    simulation.compute_encodings(lambda quantized: quantized(x))
    return Quantized(simulation.model, _count(simulation.model, QuantizerBase))


def modelopt(model: nn.Module, x: Tensor) -> Quantized:
    import modelopt.torch.quantization as mtq

    model = mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda quantized: quantized(x))
    return Quantized(model, _count(model, mtq.nn.TensorQuantizer))


_PEERS = {"torchao": ("torchao", torchao), "AIMET": ("aimet_torch", aimet), "ModelOpt": ("modelopt", modelopt)}
PEERS = {name: tool for name, (package, tool) in _PEERS.items() if importlib.util.find_spec(package)}
