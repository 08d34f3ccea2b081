import shutil

import pytest
from hydra import compose, initialize_config_dir

from qat.config import get_config
from qat.config.command_line import rewrite
from qat.config.files import CONF
from qat.errors import ConfigError


@pytest.fixture
def composed(tmp_path):
    for group in ("precision", "target"):
        shutil.copytree(CONF / group, tmp_path / "conf" / group)
    (tmp_path / "conf" / "app.yaml").write_text("defaults: [_self_, precision: a8w8, target: onnx]\nseed: 0")

    def run(*arguments):
        with initialize_config_dir(str(tmp_path / "conf"), version_base="1.3"):
            settings = compose("app", rewrite(arguments))
        return get_config(settings.precision, target=settings.target)

    return run


@pytest.mark.parametrize("name", ["a16w8", "A16W8", "a5w3", "float"])
def test_the_command_line_means_what_overrides_mean(composed, name):
    overrides = ["weight.observer=mse", "schedule.start=0.1", "rules=[{match:head,skip:true}]", "per_channel=false"]
    config = composed(f"precision={name}", "seed=1", *(f"precision.{override}" for override in overrides))
    assert (config, config.name) == (get_config(name, overrides=overrides), name.lower())


def test_users_files(composed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my größe (1).yaml").write_text("base: a8w4")
    (tmp_path / "chip.yaml").write_text("base: arm")
    config = composed("precision=my größe (1).yaml", "target=chip.yaml", "target.fuse_symmetric=true")
    assert (config.weight.qmin, config.target.name, config.target.fuse_symmetric) == (-7, "chip", True)


def test_a_setting_that_repeats_the_preset_is_still_explicit(composed):
    assert composed("target=Arm").weight.mapping == "symmetric"
    with pytest.raises(ConfigError, match=r"cannot run weight\.mapping=affine"):
        composed("target=arm", "precision.weight.mapping=affine")


def test_sweeps():
    assert rewrite(["-m", "precision=A8W8,a8w4"]) == ["-m", "precision=a8w8,a8w4"]
    assert rewrite(["precision=a8w8,a3w3"]) == ["~precision", "++precision.base=a8w8,a3w3"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("precision=bf16-mixed", "trainer.precision"),
        ("precision=a8w8,no.yaml", "no.yaml"),
        ("target=xnpack", "xnnpack"),
    ],
)
def test_mistakes_stop_before_hydra(argument, message):
    with pytest.raises(ConfigError, match=message):
        rewrite([argument])
