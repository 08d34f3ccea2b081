"""Which classes, splits and pixels a folder gives, and what a run says about them."""

import logging
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from qat.errors import ConfigError, QatWarning
from qat.tasks.data import Digits
from qat.tasks.image_folder import ImageFolder
from tests.app.test_data import RAW, pixels, ready, save

pytestmark = pytest.mark.filterwarnings("error::qat.errors.QatWarning")
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def fill(*folders, count=3):
    for folder in folders:
        for number in range(count):
            save(f"set/{folder}/{number}.png")


def fill_splits(*splits):
    fill(*(f"{split}/{name}" for split in splits for name in ("cat", "dog")))


def origins(data):
    return {split: {path.parts[1] for path, _ in samples} for split, samples in data.samples.items()}


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("training_set", "test_set", "test"),
        ("train", "eval", "val"),
        ("TrainSet", "Dev Images", "val"),
        ("train2017", "val2017", "val"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
    ],
)
def test_split_folders_under_other_names(train, other, split):
    fill_splits(train, other)
    data = ImageFolder("set")
    assert data.classes == ["cat", "dog"]
    assert sorted(data.samples[split]) == [
        (Path("set", other, name, f"{number}.png"), label)
        for label, name in enumerate(data.classes)
        for number in range(3)
    ]
    assert origins(data)["train"] == {Path(train).parts[0]}


def test_a_split_word_in_a_class_name():
    names = ["bullet_train", "cat", "dog", "fox", "test_tube"]
    fill(*names)
    assert ImageFolder("set").classes == names


def test_what_lies_beside_the_splits_is_counted():
    fill_splits("train", "val", "eval")
    fill("test/test", "test_images/unknown")
    with pytest.warns(QatWarning, match=r"in no class of a split.*: 12 \(eval.cat.0.png, .* and 9 more\)"):
        data = ImageFolder("set")
    assert origins(data) == {"train": {"train"}, "val": {"val"}, "test": {"train"}}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("training_set", "test_set"), "training_set needs a subfolder .* but has none"),
        (("val/cat", "val/dog", "test/cat", "test/dog"), "none named train"),
        (("pets/cat", "pets/dog"), "only 'pets'. If that holds the classes, name it instead"),
    ],
)
def test_a_layout_without_classes_is_refused(folders, message):
    fill(*folders)
    with pytest.raises(ConfigError, match=message):
        ImageFolder("set")


def test_classes_that_may_be_splits_get_a_warning():
    fill_splits("Lernen", "Kontrolle")
    with pytest.warns(QatWarning, match="Kontrolle is taken for one class, with its subfolders cat, dog"):
        assert ImageFolder("set").classes == ["Kontrolle", "Lernen"]


def test_files_that_are_not_read_are_counted():
    fill("cat", "dog")
    Path("set/fox").mkdir()
    for name in ("fox/1.HEIC", "fox/2.heic", "cat/3.heic", "cat/scan", "cat/Thumbs.db", "cat/.DS_Store"):
        Path("set", name).write_bytes(b"\0\0\0\x18ftypheic")
    Path("set/owl").symlink_to("unmounted")
    with pytest.warns(QatWarning) as said:
        assert ImageFolder("set").classes == ["cat", "dog"]
    assert str(said[0].message).splitlines()[:-1] == [
        "Skipped in set:",
        "  folders without an image, which are no class: 1 (fox)",
        "  broken links: 1 (owl)",
        "  .heic files: 3 (cat/3.heic, fox/1.HEIC, fox/2.heic)",
        "  files without an extension: 1 (cat/scan)",
    ]


def test_linked_folders_are_read_once():
    fill("cat", "dog", "../disk/2020")
    for link, target in {"cat/2020": "disk/2020", "cat/best": "disk/2020", "dog/up": "set"}.items():
        Path("set", link).symlink_to(Path(target).absolute())
    with pytest.warns(QatWarning, match=r"(?s)twice: 3 \(cat.best.*links to a folder above them: 1 \(dog.up\)"):
        data = ImageFolder("set")
    parents = sorted(path.parent.name for samples in data.samples.values() for path, _ in samples)
    assert parents == ["2020"] * 3 + ["cat"] * 3 + ["dog"] * 3


def fill_with(values, name="{}.tif"):
    for folder in ("set/a", "set/b"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in range(3):
            Image.fromarray(values).save(Path(folder, name.format(number)))


def assert_ramps(images, top=255):
    expected = torch.tensor(RAMP * top, dtype=torch.float32).expand_as(images)
    torch.testing.assert_close(images, expected, atol=1.5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, white) for white in (255, 1023, 4095, 65535)),
        (">u2", 0, 4095),
        *(("int32", *ends) for ends in ((0, 255), (0, 10**6), (-1024, 3071))),
        *(("float32", *ends) for ends in ((0, 1), (0, 1.02), (0, 255), (0, 1e-4), (-1, 1))),
    ],
)
def test_deep_images_fill_the_range(dtype, black, white):
    fill_with((black + RAMP * (white - black)).astype(dtype))
    assert_ramps(pixels(ImageFolder("set", augment=False, verify=False, **RAW)))


def test_unsigned_32_bits_do_not_wrap():
    fill_with((RAMP * (2**32 - 1)).astype("uint32").view("int32"))
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    for path in Path("set").rglob("*.tif"):
        path.write_bytes(path.read_bytes().replace(signed, unsigned))
    assert_ramps(pixels(ImageFolder("set", augment=False, **RAW)))


def test_images_of_one_type_share_a_range_and_nan_is_black():
    fill_with((RAMP * 3000).astype("uint16"), "bright{}.png")
    fill_with((RAMP * 1000).astype("uint16"), "dim{}.tif")
    fill_with(np.where(RAMP > 0, RAMP, np.nan).astype("float32"), "float{}.tif")
    images = pixels(pickle.loads(pickle.dumps(ImageFolder("set", augment=False, **RAW))))
    images = images[images.amax((1, 2, 3)).argsort()]
    for group, top in zip(images.chunk(3), (1000 / 16, 3000 / 16, 255), strict=True):
        assert_ramps(group, top)


def test_full_16_bits_keep_their_upper_byte():
    values = np.random.default_rng(0).integers(2**16, size=(8, 8), dtype="uint16")
    values[0, :4] = 255, 256, 65279, 65535
    fill_with(values, "{}.png")
    assert pixels(ImageFolder("set", augment=False, **RAW))[0, 0].round().tolist() == (values >> 8).tolist()


def test_one_hot_pixel_gets_a_warning_whose_way_out_works():
    fill_with((RAMP * 4095).astype("uint16") // 2)
    save("set/a/hot.tif", "I;16", 65535)
    with pytest.warns(QatWarning, match="6 of 7 images load nearly black.*data.pixel_range"):
        ready(ImageFolder("set"))
    images = pixels(ImageFolder("set", augment=False, pixel_range=(0, 2047), **RAW))
    assert_ramps(images[images.amin((1, 2, 3)) == 0])
    for wrong in (4095, "0,4095", [1, 1], [0, 1, 2]):
        with pytest.raises(ConfigError, match=r"pixel_range must be .* such as \[0,4095\]"):
            ImageFolder("set", pixel_range=wrong)


def test_the_data_says_once_what_it_found(caplog):
    fill_splits("train", "test")
    save("set/train/cat/deep.tif", "I;16", 4000)
    with caplog.at_level(logging.INFO, "qat"):
        ready(ready(ImageFolder("set")))
        ready(Digits())
    assert caplog.messages == [
        "Images in 2 classes: 5 train, 2 val, 6 test\n"
        "  classes: cat (7), dog (6)\n"
        "  train from set/train, test from set/test, val from a tenth of each class\n"
        "  uint16 images have black and white at data.pixel_range=[0,4095]",
        "Images in 10 classes: 1,078 train, 269 val, 450 test",
    ]
