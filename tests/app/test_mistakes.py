"""A mistake on the command line gives a short message and a non-zero exit, before any training."""

from pathlib import Path

import pytest

from qat.cli import main
from tests.app.running import SHORT, TINY, refused


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("precision=a8w88", "2 to 16"),
        ("precision=int8", "a8w8"),
        ("precision=bf16-mixed", "trainer.precision=bf16-mixed"),
        ("precision=missing.yaml", "missing.yaml"),
        ("precision.wieght.bits=4", "weight"),
        ("precision.include=[netwrok]", "network"),
        ("precision=w4g128", "128"),
        ("export=onnx export_options.accelerator=ethos-u55-128", "target=arm"),
        ("precision=a8w8,a8w4", "--multirun"),
        ("-m precision=a8w8,a8x4", "a8x4"),
        ("target=arm precision.weight.mapping=affine", "arm"),
        ("target=tpu", "xnnpack"),
        ("model=resnet", "resnet18"),
        ("model=torchvision", "model.name"),
        ("model=torchvision model.name=resnet81", "resnet18"),
        ("model=timm model.name=resnet81", "resnet18"),
        ("model=torchvision model.name=alexnet", "Trying the model on a batch"),
        ("model._target_=nowhere.Net", "nowhere"),
        ("model.depth=3", "depth"),
        ("model._target_=collections.Counter", "nn.Module"),
        ("data=folder", "data.root"),
        ("data=folder data.root=nowhere", "nowhere"),
        ("data=cifar10 data.download=false", "data.download=true"),
        ("data.batch_size=0", "data.batch_size"),
        ("data._target_=tests.app.own.Lines", "num_classes"),
        ("trainer.max_epoch=1", "max_epoch"),
        ("trainer.precision=a8w8", "bf16-mixed"),
        ("trainer.logger=false", "logger="),
        ("trainer.accelerator=cpu capture=true", "GPU"),
        ("logger=null", "none"),
        ("logger.nmae=x", "nmae"),
        ("qat.epochs=many", "qat.epochs"),
        ("seed=true", "seed must be a whole number from 0 to 2^32 - 1, not True"),
        ("capture=no", "capture must be true or false, or auto, not 'no'"),
        ("qat.lr=-1", "qat.lr"),
        ("qat.epoch=1", "qat.epoch"),
        ("seed=${nothing}", "nothing"),
        ("metric.name=f1", "accuracy"),
        ("metric.mode=up", "max or min"),
        ("export=model.mlmodel", ".onnx"),
        ("ckpt_path=epoch=3-step=9.ckpt", "epoch=3-step=9.ckpt"),
        ("float.checkpoint=nowhere.pt", "nowhere.pt"),
        ("from_run=nowhere", "nowhere"),
        ("epochs=3", "float.epochs or qat.epochs"),
        ("+batch_size=8", "data.batch_size"),
        ("++qat.epoch=1", "qat.epochs"),
        ("--precision a8w4", "Write precision=a8w4"),
        ("--batch-size=8", "Write data.batch_size=8"),
        ("-m precision=a8w8, a8w4", "without spaces"),
        ("model=mine.Task", "model._target_="),
        ("data=./", "data=folder data.root=./"),
        ("data.root=photos", "data.root: Digits has no such argument"),
        ("model._target_=mine.py", "MODULE.CLASS"),
        ("model._target_=mine:Task", "MODULE.CLASS"),
        ("model._target_=torch.nn.Linear", "model.in_features=... and model.out_features=..."),
        ("model._target_=tests.app.own.Regressor", "data= is not set"),
        ("model._target_=tests.app.own.Regressor data=none", "Regressor has no train_dataloader"),
        ("precision.include=[stem]", "Did you mean 'network.stem'"),
    ],
)
def test_mistake(capsys, arguments, expected):
    assert expected in refused(capsys, *arguments.split())


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named(capsys, finished):
    Path("cut.ckpt").write_bytes((finished / "checkpoints/qat.ckpt").read_bytes()[:5000])
    assert "cut.ckpt" in refused(capsys, "ckpt_path=cut.ckpt")

    checkpoint = f"ckpt_path={finished}/checkpoints/qat.ckpt"
    message = refused(capsys, *SHORT, checkpoint, "precision=a8w8")
    assert all(word in message for word in ("a8w4", "a8w8", "float.checkpoint="))
    assert "DepthwiseNet" in refused(capsys, *TINY, checkpoint)


def test_a_missing_sweep_plugin_gives_the_install_command(capsys, monkeypatch):
    monkeypatch.setattr("qat.app.arguments.find_spec", lambda name: None)
    assert "lightning-qat[sweep]" in refused(capsys, "-m", "hydra/launcher=joblib")


def test_help_lists_the_groups_and_four_commands(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert exit_info.value.code == 0
    assert sum(line.startswith("qat-train ") for line in lines) == 4
    for group in ("precision", "target", "model", "data", "trainer", "logger", "experiment"):
        assert any(line.startswith(f"{group}: ") for line in lines)
