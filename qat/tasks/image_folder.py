"""A folder of images with one subfolder per class, as people really keep them."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from qat.errors import ConfigError
from qat.tasks.data import ImageData, stratified_split

log = logging.getLogger(__name__)

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT = 0.1

Sample = tuple[Path, int]


class ImageFolder(ImageData):
    """`root/CLASS/...`, or `root/train/CLASS/...` with optional `val` and `test` beside it.

    A missing split is held out of the training images. `verify` decodes every image once before training starts.
    """

    in_channels = 3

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
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.root = Path(root).expanduser()
        self.image_size, self.augment, self.mean, self.std = image_size, augment, mean, std
        self.unverified = verify
        if not self.root.is_dir():
            raise ConfigError(f"data.root: {self.root} is not a folder.")
        folders = {_SPLIT_NAMES.get(folder.name.lower(), ""): folder for folder in _subfolders(self.root)}
        folders.pop("", None)
        # Without a second split, a folder called "train" beside other images is a class of vehicles.
        if "train" not in folders or (len(folders) == 1 and len(_images_by_class(self.root)) > 1):
            folders = {"train": self.root}
        found = {split: _images_by_class(folder) for split, folder in folders.items()}
        self.classes = sorted(found["train"])
        self.num_classes = len(self.classes)
        if self.num_classes < 2:
            raise ConfigError(
                f"data.root: {folders['train']} needs a subfolder of images for each of at least two classes, "
                f"but has {self.num_classes}. Images end in {', '.join(sorted(_SUFFIXES))}."
            )
        self.samples = {split: self._label(folders[split], images) for split, images in found.items() if images}
        self._hold_out([split for split in ("val", "test") if split not in self.samples])

    def _label(self, folder: Path, images: dict[str, list[Path]]) -> list[Sample]:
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
                raise ConfigError(f"data.root: {self.root} has too few images for a {split} split. Give three a class.")
            self.samples[split] = [samples[index] for index in part]
        if splits:
            log.info(f"{self.root} has no labelled {' or '.join(splits)} folder: holding out a tenth of each class.")

    def prepare_data(self) -> None:
        if not self.unverified:
            return
        paths = [path for samples in self.samples.values() for path, _ in samples]
        with ThreadPoolExecutor() as pool:
            faults = sorted(filter(None, pool.map(_fault, paths)))
        if faults:
            shown = "\n".join(faults[:10])
            raise ConfigError(f"{len(faults)} of {len(paths)} images cannot be read. Remove or replace them.\n{shown}")
        self.unverified = False

    def load(self) -> dict[str, Any]:
        from torchvision.transforms import v2

        size = self.image_size
        plain = [v2.Resize(size), v2.CenterCrop(size)]
        varied = [v2.RandomResizedCrop(size, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()]
        finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        return {
            split: _Files(samples, v2.Compose((varied if self.augment and split == "train" else plain) + finish))
            for split, samples in self.samples.items()
        }


class _Files(Dataset):
    def __init__(self, samples: list[Sample], transform: Any) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(_read_rgb(path)), label


def _is_clutter(name: str) -> bool:
    """Hidden files, and what macOS archives and Synology disks leave behind. Some of it is named like an image."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    classes = {}
    for subfolder in _subfolders(folder):
        images = []
        for parent, children, names in os.walk(subfolder):
            children[:] = [name for name in children if not _is_clutter(name)]
            files = (Path(parent, name) for name in names if not _is_clutter(name))
            images += [path for path in files if path.suffix.lower() in _SUFFIXES]
        if images:
            classes[subfolder.name] = sorted(images)
    return classes


def _read_rgb(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey at 255 instead of scaling it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                # Transparent pixels hold arbitrary colours, which nobody who labelled the image saw.
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} is not a readable image ({error}).") from error


def _fault(path: Path) -> str | None:
    try:
        _read_rgb(path)
    except ConfigError as error:
        return str(error)
    return None
