"""Networks for the `model` group."""

import difflib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qat.errors import ConfigError


class _Block(nn.Module):
    """A depthwise and a pointwise convolution, with a shortcut where the shape allows one."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.shortcut = stride == 1 and inputs == outputs
        self.dw = nn.Conv2d(inputs, inputs, 3, stride=stride, padding=1, groups=inputs, bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.pw = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()

    def forward(self, features: Tensor) -> Tensor:
        filtered = self.relu(self.bn1(self.dw(features)))
        mixed = self.bn2(self.pw(filtered))
        return self.relu(mixed + features if self.shortcut else mixed)


class DepthwiseNet(nn.Module):
    """A small MobileNet-style classifier. Depthwise layers make it a fair test of low bit widths."""

    def __init__(self, num_classes: int = 10, in_channels: int = 1, image_size: int = 28, width: int = 16) -> None:
        super().__init__()
        # Tiny images have no resolution to spare in the first layer.
        first = nn.Conv2d(in_channels, width, 3, stride=2 if image_size > 16 else 1, padding=1, bias=False)
        self.stem = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU())
        self.blocks = nn.Sequential(
            _Block(width, 2 * width, stride=2),
            _Block(2 * width, 2 * width, stride=1),
            _Block(2 * width, 4 * width, stride=2),
        )
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(4 * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.stem(images))
        return self.fc(self.pool(features).flatten(1))


class WideDepthwiseNet(DepthwiseNet):
    """Large enough that its weights, and not its graph, decide a file's size and speed."""

    def __init__(self, num_classes: int = 10, in_channels: int = 1, image_size: int = 28, width: int = 64) -> None:
        super().__init__(num_classes, in_channels, image_size, width)


def torchvision_model(
    name: str, pretrained: bool = False, num_classes: int = 1000, in_channels: int = 3, **kwargs: Any
) -> nn.Module:
    """A torchvision classifier whose first and last layers fit the data."""
    from torchvision import models

    known = models.list_models(models)
    if name.lower() not in known:
        raise _unknown_model("torchvision", name, known)
    network = models.get_model(name, num_classes=num_classes, **kwargs)
    if pretrained:
        trained = models.get_model(name, weights="DEFAULT", **kwargs).state_dict()
        # A head for another number of classes keeps its fresh weights.
        fresh = network.state_dict()
        fitting = {key: value for key, value in trained.items() if key in fresh and fresh[key].shape == value.shape}
        network.load_state_dict(fitting, strict=False)
    if in_channels != 3:
        _change_input_channels(network, in_channels)
    return network


def _change_input_channels(network: nn.Module, channels: int) -> None:
    """Make the first convolution answer a grey image as it did the same image in RGB."""
    first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    summed = first.weight.detach().sum(1, keepdim=True)
    first.weight = nn.Parameter(summed.repeat(1, channels, 1, 1) / channels)
    first.in_channels = channels


def timm_model(
    name: str, pretrained: bool = False, num_classes: int | None = None, in_channels: int = 3, **kwargs: Any
) -> nn.Module:
    """A timm classifier whose first and last layers fit the data. Without `num_classes` it keeps its head."""
    try:
        import timm
    except ImportError as error:
        raise ConfigError("model=timm needs timm: pip install 'lightning-qat[timm]'") from error

    # A colon marks a source, as in hf-hub:owner/name.
    if ":" not in name and not timm.is_model(name):
        raise _unknown_model("timm", name, timm.list_models())
    return timm.create_model(name, pretrained=pretrained, num_classes=num_classes, in_chans=in_channels, **kwargs)


def _unknown_model(library: str, name: str, known: Sequence[str]) -> ConfigError:
    nearest = ", ".join(difflib.get_close_matches(name, known, n=4, cutoff=0))
    return ConfigError(f"model.name: {library} has no classifier {name!r}. The nearest names are {nearest}.")
