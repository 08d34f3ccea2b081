"""The workloads of speed.py and speed_steps.py, and each tool's way of quantizing them."""

import importlib.util
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qat
from qat.simulation.core import simulation_of

CONTRASTS = (1.0, 0.8, 1.25, 0.9, 1.1, 0.7, 1.4, 1.0)  # of the changing batches, so that the ranges clamp some values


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
    if output.ndim == 4:
        return output.float().square().mean()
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


class Logits(nn.Module):
    """A language model of transformers, with random weights."""

    def __init__(self, family: str, **sizes: Any) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, use_cache=False).logits


def _llama(hidden: int, inner: int, layers: int, heads: int, **others: Any) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return partial(Logits, "llama", num_attention_heads=heads, **sizes, **others)


def _decoder() -> nn.Module:
    """Transposed convolutions from 8 px to 128, as in a GAN's generator or the way up of a U-Net."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((1024, 512, 256, 128, 64)):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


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
_SMOL = _llama(576, 1536, 30, 9, num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True)
WORKLOADS = {
    "ResNet-50": Workload(_vision("resnet50"), (128, 3, 224, 224)),
    "MobileNetV2": Workload(_vision("mobilenet_v2"), (128, 3, 224, 224)),
    "ViT-S": Workload(_vit, (128, 3, 224, 224), channels_last=False),
    "Decoder": Workload(_decoder, (256, 1024, 8, 8)),
    "Llama": Workload(_llama(2048, 5632, 4, 16, vocab_size=32000), (4, 1024), channels_last=False),
    "GPT-2": Workload(partial(Logits, "gpt2"), (8, 512), channels_last=False),
    "SmolLM2": Workload(_SMOL, (8, 512), channels_last=False),
    "CPU SmolLM2": Workload(_SMOL, (1, 64), **_CPU),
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


def ours(model: nn.Module, x: Tensor, precision: str) -> Quantized:
    qat.calibrate(qat.prepare(model, precision, (x,)), [x])
    return Quantized(model, len(simulation_of(model).quantizers))


class _Exported(nn.Module):
    """torchao's graph, which follows `training` only when it is told to, and observes until it is told not to."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graphs, self.mode = [graph], True
        self.tensors = nn.ParameterList(graph.parameters())

    def forward(self, x: Tensor) -> Tensor:
        from torchao.quantization import pt2e

        (graph,) = self.graphs
        if self.mode != self.training:
            self.mode = self.training
            (pt2e.move_exported_model_to_train if self.mode else pt2e.move_exported_model_to_eval)(graph)
            graph.apply(pt2e.enable_observer if self.mode else pt2e.disable_observer)
        return graph(x)


def torchao(model: nn.Module, x: Tensor, precision: str) -> Quantized:
    if x.ndim == 2:
        from torchao.quantization import qat as ao
        from torchao.quantization import quantize_

        tokens = ao.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False) if "a8" in precision else None
        groups = ao.IntxFakeQuantizeConfig(torch.int4, group_size=32)
        quantize_(model.model.base_model, ao.QATConfig(activation_config=tokens, weight_config=groups, step="prepare"))
        return Quantized(model, _count(model, ao.FakeQuantizerBase))

    from torchao.quantization.pt2e import FakeQuantizeBase
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
    graph = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module(check_guards=False)
    graph = prepare_qat_pt2e(graph, quantizer).to(x.device)
    return Quantized(_Exported(graph), _count(graph, FakeQuantizeBase))


def aimet(model: nn.Module, x: Tensor, precision: str) -> Quantized:
    import aimet_torch
    from aimet_torch.model_preparer import prepare_model
    from aimet_torch.quantization.base import QuantizerBase

    if precision != "a8w8":
        raise NotImplementedError("this benchmark sets it up for a8w8 only")
    aimet_torch.quantization.set_backend("triton" if x.is_cuda else "torch_builtins")
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        model = prepare_model(model)  # makes modules of the residual adds; it cannot trace the transformers
    simulation = aimet_torch.QuantizationSimModel(model, x, default_output_bw=8, default_param_bw=8, in_place=True)
    simulation.compute_encodings(lambda quantized: quantized(x))
    return Quantized(simulation.model, _count(simulation.model, QuantizerBase))


def modelopt(model: nn.Module, x: Tensor, precision: str) -> Quantized:
    import modelopt.torch.quantization as mtq

    config = mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG if precision == "w4g32" else mtq.INT8_DEFAULT_CFG
    model = mtq.quantize(model, config, lambda quantized: quantized(x))
    return Quantized(model, _count(model, mtq.nn.TensorQuantizer))


_PEERS = {"torchao": ("torchao", torchao), "AIMET": ("aimet_torch", aimet), "ModelOpt": ("modelopt", modelopt)}
PEERS = {name: tool for name, (package, tool) in _PEERS.items() if importlib.util.find_spec(package)}
