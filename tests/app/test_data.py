import gzip
import hashlib
import pickle
import shutil
import struct
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision import datasets, models

from qat.errors import ConfigError
from qat.tasks.data import CIFAR10, Digits, FashionMNIST, _shift_and_flip
from qat.tasks.image_folder import ImageFolder
from qat.tasks.models import timm_model, torchvision_model
from tests.app.running import SHORT, refused, train


def ready(data):
    data.prepare_data()
    data.setup("fit")
    return data


def test_digit_splits_are_fixed_disjoint_and_complete():
    first = ready(Digits()).splits
    torch.manual_seed(5)
    np.random.seed(5)
    second = ready(Digits()).splits
    assert all(torch.equal(first[split].images, second[split].images) for split in first)
    assert [len(first[split]) for split in ("train", "val", "test")] == [1078, 269, 450]
    assert len(torch.cat([split.images for split in first.values()]).unique(dim=0)) == 1797


def test_only_the_training_digits_get_noise_and_it_is_new_each_time():
    for name, split in ready(Digits()).splits.items():
        first, second = (split.__getitems__(list(range(200)))[0] * 6.0 + 4.9 - split.images[:200] for _ in range(2))
        assert first.std().item() == pytest.approx(1.8 if name == "train" else 0, abs=0.05)
        assert torch.equal(first, second) == (name != "train")


def test_a_last_batch_of_one_image_is_left_out_of_training():
    assert [len(labels) for _, labels in ready(Digits(batch_size=1077)).train_dataloader()] == [1077]


def test_augmentation_shifts_and_mirrors_whole_images():
    images = torch.randint(1, 255, (64, 3, 8, 8), dtype=torch.uint8)
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1))
    crops = [padded[..., row : row + 8, column : column + 8] for row in range(3) for column in range(3)]
    candidates = torch.stack([*crops, *(crop.flip(-1) for crop in crops)])
    matches = (candidates == _shift_and_flip(images)).flatten(2).all(2)
    assert matches.any(0).all()
    assert matches.any(1).sum() > 12


def write_idx(folder, pack=gzip.compress, suffix=".gz"):
    folder.mkdir(parents=True)
    for prefix, count in (("train", 120), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.broadcast_to(labels[:, None, None] * 20, (count, 28, 28))
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(pack(header + values.tobytes()))


@pytest.mark.parametrize(
    ("folder", "pack", "suffix"), [("", gzip.compress, ".gz"), ("FashionMNIST/raw", bytes, ""), ("", bytes, ".gz")]
)
def test_fashion_mnist_from_idx_files(folder, pack, suffix):
    write_idx(Path("idx", folder), pack, suffix)
    data = ready(FashionMNIST("idx", download=False))
    images, labels = next(iter(data.test_dataloader()))
    assert [len(split) for split in data.splits.values()] == [110, 10, 20]
    assert images.shape == (20, 1, 28, 28)
    torch.testing.assert_close(images[:, 0, 3, 3], (labels * 20 / 255 - 0.286) / 0.353)


def test_a_cut_off_idx_file_is_named():
    write_idx(Path("idx"))
    file = Path("idx/t10k-images-idx3-ubyte.gz")
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ConfigError, match=file.name):
        ready(FashionMNIST("idx", download=False))


def test_a_download_goes_through_torchvision(monkeypatch):
    write_idx(Path("mirror"))
    resources = [(file.name, None) for file in Path("mirror").iterdir()]
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever).start()
        try:
            monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/mirror/"])
            assert len(ready(FashionMNIST("fetched")).splits["test"]) == 20
            shutil.rmtree("mirror")
            with pytest.raises(ConfigError, match="download failed"):
                ready(FashionMNIST("not-fetched"))
        finally:
            server.shutdown()


def test_cifar_files_are_read_only_with_the_right_checksums(monkeypatch):
    folder = Path("cifar-10-batches-py")
    folder.mkdir()
    red = np.zeros((30, 3, 1024), np.uint8)
    red[:, 0] = 255
    batch = pickle.dumps({"data": red.reshape(30, -1), "labels": list(range(10)) * 3})
    meta = pickle.dumps({"label_names": list("abcdefghij")})
    names = [f"data_batch_{number}" for number in range(1, 6)]
    for name in [*names, "test_batch"]:
        (folder / name).write_bytes(batch)
    (folder / "batches.meta").write_bytes(meta)
    with pytest.raises(ConfigError, match="differ from CIFAR-10"):
        ready(CIFAR10(".", download=False))

    checksum = hashlib.md5(batch).hexdigest()
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [[name, checksum] for name in names])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test_batch", checksum]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", hashlib.md5(meta).hexdigest())
    images, _ = next(iter(ready(CIFAR10(str(folder), download=False, image_size=16)).test_dataloader()))
    assert images.shape == (30, 3, 16, 16)
    assert images[:, 0].min() > 2 and images[:, 1:].max() < -1.7


def save(path, mode="RGB", colour=(200, 200, 200), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (20, 14), colour).save(path, **options)


def untidy_folder(root):
    """Every image shows the same light grey, or is transparent."""
    for name in ("cats", "Hunde (groß)"):
        save(f"{root}/{name}/a.JPG")
        save(f"{root}/{name}/b.PNG", "L", 200)
        save(f"{root}/{name}/c.png", "RGBA", (200, 200, 200, 255))
        save(f"{root}/{name}/2019/d.Jpeg", "CMYK", (55, 55, 55, 0))
        save(f"{root}/{name}/e.tif", "I;16", 200 * 257)
        save(f"{root}/{name}/png-inside.jpg", format="PNG")
        save(f"{root}/{name}/.thumbnails/a.jpg")
        for stray in (".DS_Store", "._a.JPG", "Thumbs.db", "notes.txt"):
            Path(root, name, stray).write_bytes(b"\0\1")
    save(f"{root}/__MACOSX/cats/a.jpg")
    Path(root, "empty").mkdir()
    Path(root, ".DS_Store").write_bytes(b"\0")


def pixels(data):
    data = ready(data)
    return torch.stack([image for split in data.splits.values() for image, _ in split]) * 255


RAW = {"image_size": 8, "mean": (0, 0, 0), "std": (1, 1, 1)}


def test_an_untidy_image_folder():
    untidy_folder("photos")
    data = ImageFolder("photos", **RAW)
    assert data.classes == ["Hunde (groß)", "cats"]
    assert {split: len(samples) for split, samples in data.samples.items()} == {"train": 8, "val": 2, "test": 2}
    torch.testing.assert_close(pixels(data), torch.full((12, 3, 8, 8), 200.0), atol=2, rtol=0)


def test_transparency_is_white_and_rotation_tags_apply():
    sideways = Image.new("L", (8, 8), 0)
    sideways.paste(255, (0, 0, 4, 8))
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise, so the white left half is on top
    for number in range(3):
        save(f"photos/clear/{number}.png", "RGBA", (255, 0, 0, 0))
        Path("photos/turned").mkdir(exist_ok=True)
        sideways.save(f"photos/turned/{number}.png", exif=exif)
    images = {label: image for image, label in ready(ImageFolder("photos", **RAW)).splits["test"]}
    assert images[0].min() == 1
    assert images[1][:, :4].min() == 1 and images[1][:, 4:].max() == 0


def test_split_folders_share_their_labels():
    for number in range(5):
        save(f"set/Train/a/{number}.png")
        save(f"set/Train/b/{number}.png")
    save("set/valid/b/0.png")
    save("set/test/unlabelled.png")
    data = ImageFolder("set")
    assert data.samples["val"] == [(Path("set/valid/b/0.png"), 1)]
    assert (len(data.samples["train"]), len(data.samples["test"])) == (8, 2)

    save("set/valid/c/0.png")
    with pytest.raises(ConfigError, match="without training images: c"):
        ImageFolder("set")


def test_a_class_may_be_called_train():
    for name in ("bus", "train"):
        for number in range(3):
            save(f"vehicles/{name}/{number}.png")
    assert ImageFolder("vehicles").classes == ["bus", "train"]


def test_corrupt_images_are_named_before_training(capsys):
    untidy_folder("photos")
    Image.effect_noise((64, 64), 50).save("photos/cats/cut.jpg")
    Path("photos/cats/cut.jpg").write_bytes(Path("photos/cats/cut.jpg").read_bytes()[:1500])
    Path("photos/cats/page.png").write_text("<html>404</html>")
    message = refused(capsys, "data=folder", "data.root=photos")
    assert "cats/cut.jpg" in message and "cats/page.png" in message


@pytest.mark.slow
def test_training_on_an_image_folder():
    untidy_folder("Fotos (März)")
    folder = ("data=folder", "data.root=Fotos (März)", "data.image_size=16", "data.num_workers=0")
    assert 0 <= train(*SHORT, *folder)["stages"]["qat"]["test"]["accuracy"] <= 1


@pytest.mark.slow
def test_a_timm_model_goes_from_class_folders_to_a_file():
    for name, colour in {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}.items():
        for number in range(6):
            save(f"photos/{name}/{number}.png", colour=tuple(value + 10 * number for value in colour))
    folder = ("data=folder", "data.root=photos", "data.image_size=32", "data.num_workers=0")
    results = train(*SHORT, *folder, "model=timm", "model.name=test_resnet", "model.pretrained=false", "export=onnx")
    assert results["complete"] and results["classes"] == ["blue", "green", "red"]

    images, labels = next(iter(ready(ImageFolder("photos", image_size=32)).test_dataloader()))
    session = onnxruntime.InferenceSession("run/model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    assert logits.shape == (3, 3)
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), labels)
    assert loss == pytest.approx(results["stages"]["exported"]["test"]["loss"], rel=1e-4)
    assert loss == pytest.approx(results["stages"]["qat"]["test"]["loss"], rel=0.05)


@pytest.mark.parametrize(("build", "name"), [(torchvision_model, "squeezenet1_1"), (timm_model, "test_resnet")])
def test_library_models_fit_the_data(build, name):
    assert build(name, num_classes=7, in_channels=1).eval()(torch.randn(2, 1, 32, 32)).shape == (2, 7)


def test_pretrained_weights_survive_a_new_head_and_grey_input(monkeypatch):
    trained = models.shufflenet_v2_x0_5().eval()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: trained.state_dict())
    network = torchvision_model("shufflenet_v2_x0_5", pretrained=True, num_classes=3, in_channels=1).eval()
    grey = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(network.conv1(grey), trained.conv1(grey.expand(-1, 3, -1, -1)), atol=1e-5, rtol=0)
    assert torch.equal(network.conv5[0].weight, trained.conv5[0].weight)
    assert network.fc.out_features == 3
