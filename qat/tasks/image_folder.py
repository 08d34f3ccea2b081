"""A folder of images with one subfolder per class, as people really keep them."""

import functools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from torch import Tensor, nn
from torch.utils.data import Dataset

from qat.errors import ConfigError, QatWarning
from qat.tasks.checks import require
from qat.tasks.data import ImageData, stratified_split
from qat.tasks.image_files import Decoder
from qat.tasks.image_layout import Classes, Layout
from qat.tasks.messages import listed

log = logging.getLogger(__name__)

_NEARLY_BLACK = 16  # of 255: where 12 bits end in a 16-bit file
_HELD_OUT = 0.1

Sample = tuple[Path, int]


class ImageFolder(ImageData):
    """`root/CLASS/...`, or `root/train/CLASS/...` with optional `val` and `test` beside it.

    A missing split is held out of the training images. `verify` decodes every image once before training starts.
    `pixel_range` is the stored values of black and white in grey images of more than 8 bits; by default, as measured.
    """

    in_channels = 3
    _labelled = True

    def __init__(
        self,
        root: str,
        image_size: int = 224,
        batch_size: int = 64,
        num_workers: int = 0,
        augment: bool = True,
        verify: bool = True,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.root = Path(root).expanduser()
        self.image_size, self.augment, self.mean, self.std = image_size, augment, mean, std
        self.unverified = verify
        if not self.root.is_dir():
            raise ConfigError(f"data.root: {self.root} is not a folder.")
        self.pixel_range = None if pixel_range is None else _checked_range(pixel_range)
        layout = Layout(self.root, self._labelled)
        for remark in layout.remarks:
            warnings.warn(remark, QatWarning, stacklevel=2)
        self.folders = layout.folders
        self.classes = sorted(layout.images["train"])
        self.num_classes = len(self.classes) if self._labelled else None
        self.samples = {split: self._label(self.folders[split], images) for split, images in layout.images.items()}
        self._hold_out([split for split in ("val", "test") if split not in self.samples])

    def _label(self, folder: Path, images: Classes) -> list[Sample]:
        if strangers := sorted(set(images) - set(self.classes)):
            raise ConfigError(f"{folder} has classes without training images: {', '.join(strangers)}.")
        samples = [(path, label) for label, name in enumerate(self.classes) for path in images.get(name, [])]
        (mixed,) = stratified_split([label for _, label in samples], [])
        return [samples[index] for index in mixed]

    def _hold_out(self, splits: list[str]) -> None:
        samples = self.samples["train"]
        parts = stratified_split([label for _, label in samples], [_HELD_OUT] * len(splits))
        for split, part in zip(["train", *splits], parts, strict=True):
            if not part:
                enough = "three a class" if self._labelled else "three or more"
                raise ConfigError(f"data.root: {self.root} has too few images for a {split} split. Give {enough}.")
            self.samples[split] = [samples[index] for index in part]

    def _paths(self) -> list[Path]:
        return [path for samples in self.samples.values() for path, _ in samples]

    @functools.cached_property
    def _decode(self) -> Decoder:
        return Decoder(self._paths(), self.pixel_range)

    def prepare_data(self) -> None:
        if not self.unverified:
            return
        paths = sorted(self._paths())
        with ThreadPoolExecutor() as pool:
            peaks = list(pool.map(functools.partial(_brightest, self._decode), paths))
        if faults := [peak for peak in peaks if isinstance(peak, str)]:
            shown = "\n".join(faults[:10])
            raise ConfigError(f"{len(faults)} of {len(paths)} images cannot be read. Remove or replace them.\n{shown}")
        if dark := [str(path) for path, peak in zip(paths, peaks, strict=True) if int(peak) < _NEARLY_BLACK]:
            warnings.warn(
                f"{len(dark)} of {len(paths)} images load nearly black: {listed(dark, 3)}. If they have more than 8 "
                "bits, set data.pixel_range=[BLACK,WHITE] for grey ones, and save colour ones in 8 bits.",
                QatWarning,
                stacklevel=2,
            )
        self.unverified = False

    def _details(self) -> list[str]:
        counts = Counter(label for samples in self.samples.values() for _, label in samples)
        origins = (f"{split} from {self.folders.get(split, 'a tenth of each class')}" for split in self.samples)
        classes = "classes: " + listed([f"{name} ({counts[label]:,})" for label, name in enumerate(self.classes)], 20)
        inputs = f"{self.image_size} pixels, mean {list(self.mean)}, std {list(self.std)}"
        return [
            *([classes, ", ".join(origins)] if self._labelled else [inputs]),
            *(
                f"{dtype} images have black and white at data.pixel_range=[{black},{white}]"
                for dtype, (black, white) in self._decode.measured.items()
            ),
        ]

    def load(self) -> dict[str, Any]:
        from torchvision.transforms import v2

        size = self.image_size
        plain = [self._decode, v2.Resize(size), v2.CenterCrop(size)]
        varied = [self._decode, v2.RandomResizedCrop(size, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()]
        finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        return {
            split: _Files(samples, v2.Compose((varied if self.augment and split == "train" else plain) + finish))
            for split, samples in self.samples.items()
        }


class UnlabelledImages(ImageFolder):
    """Every image in or below `root`. A tenth is held out for validation, and another for the test."""

    _labelled = False

    def __init__(self, root: str, **options: Any) -> None:
        super().__init__(root, **options)
        self._given = set(options)

    def suit(self, network: nn.Module) -> None:
        """Prepare the images as a timm model was trained on them, unless the arguments say otherwise."""
        if own := getattr(network, "pretrained_cfg", None):
            found = {"image_size": own["input_size"][-1], "mean": own["mean"], "std": own["std"]}
            vars(self).update({key: value for key, value in found.items() if key not in self._given})


class _Files(Dataset):
    def __init__(self, samples: list[Sample], transform: Any) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(path), label


def _checked_range(given: Any) -> list[float]:
    ends = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else given
    wanted = "the stored values of black and white, such as [0,4095]"
    require("data.pixel_range", ends, Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)], wanted)
    if ends[0] >= ends[1]:
        raise ConfigError(f"data.pixel_range must be {wanted}, not {ends}.")
    return ends


def _brightest(decode: Decoder, path: Path) -> int | str:
    """The highest value in an image, or why it cannot be read."""
    try:
        return int(np.asarray(decode(path)).max())
    except ConfigError as error:
        return str(error)
