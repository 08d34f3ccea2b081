"""Image data for the `data` group: the loaders that all share, and the data sets that fit in memory."""

import gzip
import logging
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from qat.errors import ConfigError
from qat.tasks.checks import require_whole

log = logging.getLogger(__name__)

Pair = tuple[Tensor, Tensor]  # images as N x C x H x W uint8, and labels


class ImageData(LightningDataModule):
    """Loaders over the `train`, `val` and `test` entries that a subclass's `load` returns."""

    num_classes: int | None = 10
    in_channels: int
    image_size: int
    collate = staticmethod(default_collate)

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        require_whole("data.batch_size", batch_size, 1)
        require_whole("data.num_workers", num_workers, 0)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.splits: dict[str, Any] = {}

    def load(self) -> dict[str, Any]:
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if self.splits:
            return
        self.splits = self.load()
        counts = ", ".join(
            f"{len(self.splits[name]):,} {name}" for name in ("train", "val", "test") if name in self.splits
        )
        kind = f"in {self.num_classes} classes" if self.num_classes else "without labels"
        log.info("\n  ".join([f"Images {kind}: {counts}", *self._details()]))

    def _details(self) -> list[str]:
        """What else to say about the data at the start of a run."""
        return []

    def train_dataloader(self) -> DataLoader:
        per_rank = math.ceil(len(self.splits["train"]) / (self.trainer.world_size if self.trainer else 1))
        # BatchNorm cannot train on a last batch of one image.
        lone_image = per_rank > 1 and per_rank % self.batch_size == 1
        return self._loader("train", shuffle=True, drop_last=lone_image)

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def _loader(self, split: str, **kwargs: Any) -> DataLoader:
        return DataLoader(
            self.splits[split],
            self.batch_size,
            num_workers=self.num_workers,
            collate_fn=self.collate,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            **kwargs,
        )


def stratified_split(labels: Sequence[int], shares: Sequence[float]) -> list[list[int]]:
    """Hold out `shares` of every class, the same in every run. Returns the indices left, then those of each share."""
    # NumPy promises that RandomState's stream never changes.
    order = np.random.RandomState(0).permutation(len(labels))
    shuffled = np.asarray(labels)[order]
    parts: list[list[int]] = [[] for _ in range(len(shares) + 1)]
    for label in np.unique(shuffled):
        members = order[shuffled == label].tolist()
        size = len(members)
        for part, share in zip(parts[1:], shares, strict=True):
            count = min(max(1, round(share * size)), len(members) - 1)
            part += members[:count]
            members = members[count:]
        parts[0] += members
    # In shuffled order, so that the first few batches of any part hold all classes.
    position = np.argsort(order)
    return [sorted(part, key=position.__getitem__) for part in parts]


class _Batches(Dataset):
    """Images in memory, converted a batch at a time: one image at a time cannot keep a GPU busy."""

    def __init__(
        self, pair: Pair, mean: Sequence[float], std: Sequence[float], size: int, augment: bool, noise: float
    ) -> None:
        self.images, self.labels = pair
        self.mean, self.std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
        self.size, self.augment, self.noise = size, augment, noise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Pair:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: list[int]) -> Pair:
        images = self.images[indices]
        if self.augment:
            images = _shift_and_flip(images)
        images = (images - self.mean) / self.std
        if self.noise:
            images += self.noise * torch.randn_like(images)
        if self.size != images.shape[-1]:
            images = F.interpolate(images, self.size, mode="bilinear")
        return images, self.labels[indices]


def _shift_and_flip(images: Tensor) -> Tensor:
    count, _, size, _ = images.shape
    margin = size // 8
    rows, columns = torch.randint(2 * margin + 1, (2, count, 1)) + torch.arange(size)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, (margin,) * 4)
    crops = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2).contiguous()


class _InMemory(ImageData):
    mean: tuple[float, ...]  # per channel, in the stored pixel values
    std: tuple[float, ...]
    _noise = 0.0  # added to the training images, as a share of `std`
    collate = staticmethod(tuple)  # type: ignore[assignment]

    def __init__(
        self, batch_size: int = 128, num_workers: int = 0, image_size: int | None = None, augment: bool = False
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.image_size = image_size or self.image_size
        self.augment = augment

    def read(self) -> tuple[Pair, Pair, Pair]:
        raise NotImplementedError

    def load(self) -> dict[str, Any]:
        train, val, test = self.read()
        shape = self.mean, self.std, self.image_size
        return {
            "train": _Batches(train, *shape, self.augment, self._noise),
            "val": _Batches(val, *shape, False, 0.0),
            "test": _Batches(test, *shape, False, 0.0),
        }


def _split(images: Tensor, labels: Tensor, *shares: float) -> list[Pair]:
    return [(images[part], labels[part]) for part in stratified_split(labels.tolist(), shares)]


class Digits(_InMemory):
    """The 1,797 handwritten digits of 8 x 8 pixels that come with scikit-learn (E. Alpaydin and C. Kaynak, UCI)."""

    in_channels, image_size = 1, 8
    mean, std = (4.9,), (6.0,)
    _noise = 0.3  # a net would learn so few by heart, and then drift in further training

    def __init__(self, batch_size: int = 32, num_workers: int = 0, image_size: int = 8, augment: bool = False) -> None:
        super().__init__(batch_size, num_workers, image_size, augment)

    def read(self) -> tuple[Pair, Pair, Pair]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.from_numpy(digits.images).to(torch.uint8).unsqueeze(1)
        train, val, test = _split(images, torch.from_numpy(digits.target).long(), 0.15, 0.25)
        return train, val, test


class _Published(_InMemory):
    """A data set with an official test split. A twelfth of its training images is held out for validation."""

    def __init__(self, root: str, download: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = Path(root).expanduser()
        self.download = download

    def present(self) -> bool:
        raise NotImplementedError

    def fetch(self) -> None:
        raise NotImplementedError

    def read_official(self, train: bool) -> Pair:
        raise NotImplementedError

    def prepare_data(self) -> None:
        if self.present():
            return
        missing = f"data.root: {self.root} does not hold {type(self).__name__}"
        if not self.download:
            raise ConfigError(f"{missing}. Name the folder that does, or set data.download=true.")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                self.fetch()
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"{missing}, and the download failed. Name a folder that does.\n{error}") from error

    def read(self) -> tuple[Pair, Pair, Pair]:
        train, val = _split(*self.read_official(train=True), 1 / 12)
        return train, val, self.read_official(train=False)


class FashionMNIST(_Published):
    """Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf, Zalando Research), from idx files that may be gzipped."""

    in_channels, image_size = 1, 28
    mean, std = (0.286 * 255,), (0.353 * 255,)

    def _files(self, train: bool) -> list[Path]:
        """The images and the labels, as far as they are there."""
        prefix = "train" if train else "t10k"
        found = []
        for name in (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"):
            places = (self.root / folder / (name + end) for folder in ("", "FashionMNIST/raw") for end in (".gz", ""))
            found += [path for path in places if path.is_file()][:1]
        return found

    def present(self) -> bool:
        return len(self._files(train=True) + self._files(train=False)) == 4

    def fetch(self) -> None:
        from torchvision import datasets

        datasets.FashionMNIST(self.root, download=True)

    def read_official(self, train: bool) -> Pair:
        images, labels = map(_read_idx, self._files(train))
        return images.unsqueeze(1), labels.long()


def _read_idx(path: Path) -> Tensor:
    try:
        raw = path.read_bytes()
        # By content, because browsers unpack a .gz file and keep its name.
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        zero, element_type, axes = struct.unpack_from(">HBB", raw)
        shape = struct.unpack_from(f">{axes}I", raw, 4)
        values = raw[4 + 4 * axes :]
        if (zero, element_type) != (0, 8) or len(values) != math.prod(shape):
            raise ValueError("its header does not match its content")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ConfigError(f"{path} is not a whole idx file ({error}). Replace it with a fresh copy.") from error
    return torch.frombuffer(bytearray(values), dtype=torch.uint8).view(shape)


class CIFAR10(_Published):
    """CIFAR-10 (A. Krizhevsky), from the `cifar-10-batches-py` folder of its Python edition."""

    in_channels, image_size = 3, 32
    mean, std = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)
    _FOLDER = "cifar-10-batches-py"

    def _parent(self) -> Path:
        return self.root.parent if self.root.name == self._FOLDER else self.root

    def present(self) -> bool:
        names = ["test_batch", "batches.meta", *(f"data_batch_{number}" for number in range(1, 6))]
        return all((self._parent() / self._FOLDER / name).is_file() for name in names)

    def fetch(self) -> None:
        from torchvision import datasets

        datasets.CIFAR10(self._parent(), download=True)

    def read_official(self, train: bool) -> Pair:
        from torchvision import datasets

        try:
            # The files are pickles. torchvision opens them only if their checksums are the published ones.
            official = datasets.CIFAR10(self._parent(), train=train)
        except RuntimeError as error:
            folder = self._parent() / self._FOLDER
            raise ConfigError(f"The files in {folder} differ from CIFAR-10's. Delete it to download again.") from error
        return torch.from_numpy(official.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(official.targets)
