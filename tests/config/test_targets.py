import logging

import pytest

from qat.config import get_config
from qat.errors import ConfigError, QatWarning


def test_arm_adapts_a_preset_and_logs_it(caplog):
    with caplog.at_level(logging.INFO, "qat.config"):
        config = get_config("a8w4", target="arm")
    assert (config.weight.mapping, config.weight.qmin, config.weight.qmax) == ("symmetric", -7, 7)
    assert (config.output_activation.scale_floor, config.bias, config.attention) == (2**-16, "int32", "inside")
    assert "weight.mapping affine -> symmetric" in caplog.text
    wide = get_config("a16w8", target="ARM").output_activation
    assert (wide.qmin, wide.qmax, wide.scale_floor) == (-32767, 32767, 2**-12)
    assert {"cat", "avg_pool", "relu"} <= set(config.target.share)
    assert ("conv", "relu") in config.target.fuse and ("add", "relu") not in config.target.fuse


def test_onnx_is_the_default_and_changes_nothing(caplog):
    with caplog.at_level(logging.INFO, "qat.config"):
        config = get_config("a8w4")
    assert (config.target.name, config.bias, caplog.text) == ("onnx", "int32", "")


def test_an_override_changes_one_key_of_the_target():
    usual, changed = get_config("a8w8"), get_config("a8w8", overrides=["target.weight_limit=127"])
    assert (usual.target.weight_limit, changed.target.weight_limit) == (64, 127)
    assert (changed.target.name, changed.target.kernels) == ("onnx", usual.target.kernels)


def test_mediatek_placement():
    config = get_config("a16w4", target="mediatek")
    assert config.resolve("fc", "linear").bias == "float"
    assert config.resolve("tokens", "embedding").weight.qmax == 32767
    assert config.resolve("", "gelu").output_activation is not None
    for kind in ("cat", "avg_pool", "sigmoid", "softmax", "relu"):
        assert config.resolve("", kind).output_activation is None


def test_what_a_rule_leaves_open_is_fitted_too():
    config = get_config("a8w8", target="arm", overrides=["rules=[{match:head,activation:{bits:16}}]"])
    spec = config.resolve("head", "linear").output_activation
    assert (spec.mapping, spec.qmin, spec.scale_floor) == ("symmetric", -32767, 2**-12)


@pytest.mark.parametrize(
    ("target", "precision", "override", "message"),
    [
        # The preset has the same value, but here the user asks for it.
        ("arm", "a8w8", "weight.mapping=affine", "'arm' cannot run weight.mapping=affine. It takes: symmetric"),
        ("xnnpack", "a8w8", "weight.mapping=affine", "weight.mapping=affine"),
        ("arm", "a8w8", "activation.granularity=channel", "granularity cannot be 'channel'"),
        ("arm", "a8w8", "activation.granularity=token", "granularity=token. It takes: tensor"),
        ("arm", "a8w8", "activation.dynamic=true", "dynamic=True"),
        ("arm", "a8w4", "weight.group_size=32", "weight.granularity=group"),
        ("arm", "a8w8", "weight.qmin=-128", r"weight.qmin=-128. It takes: \[-127, 127\]"),
        ("arm", "a8w8", "activation.scale_floor=1e-9", "scale_floor"),
        ("arm", "a8w8", "bias=float", "bias=float. It takes: int32"),
        ("arm", "a8w8", "attention=around", "attention=around"),
        ("arm", "a8w8", "activation=null", "float activations"),
        ("arm", "a16w16", "strict=false", "a16w16. It takes: a8w8, a8w4, a16w8"),
        ("arm", "a16w8", "rules=[{match:a,weight:{bits:4}}]", r"a16w4 \(rules\[0\]\)"),
        ("arm", "a8w8", "rules=[{match:a,weight:{mapping:affine}}]", r"rules\[0\].weight.mapping=affine"),
        ("xnnpack", "a16w8", "strict=false", "cannot run a16w8"),
        ("mediatek", "a4w4", "strict=false", "cannot run a4w4"),
        ("mediatek", "a8w8", "bias=int32", "bias=int32"),
        ("mediatek", "a8w8", "rules=[{op:sigmoid,activation:{scale:0.1}}]", "quantizes sigmoid"),
        ("amr", "a8w8", "strict=false", "Did you mean 'arm'"),
    ],
)
def test_explicit_settings_are_refused(target, precision, override, message):
    with pytest.raises(ConfigError, match=message):
        get_config(precision, target=target, overrides=[override])


def test_rules_that_only_together_leave_the_target_are_refused_at_the_op():
    rules = "rules=[{match:a,activation:{bits:16}},{op:conv,weight:{bits:4}}]"
    config = get_config("a8w8", target="arm", overrides=[rules])
    with pytest.raises(ConfigError, match=r"a16w4 \(a.b \(conv\)\)"):
        config.resolve("a.b", "conv")


def test_a_config_moves_between_targets():
    arm = get_config(get_config("a8w8"), target="arm")
    assert arm == get_config("a8w8", target="arm")
    assert get_config(arm, target="onnx") == get_config("a8w8")
    assert get_config(arm, overrides=["weight.bits=4"]).weight.qmin == -7
    with pytest.raises(ConfigError, match="mapping=affine"):
        get_config(get_config("a8w8", overrides=["weight.mapping=affine"]), target="arm")


def test_the_argument_wins_over_a_files_target_with_a_warning():
    assert get_config({"base": "a8w8", "target": "arm"}).target.name == "arm"
    with pytest.warns(QatWarning, match="names the target 'arm'"):
        assert get_config({"base": "a8w8", "target": "arm"}, target="xnnpack").target.name == "xnnpack"


def test_a_users_chip(tmp_path):
    (tmp_path / "chip.yaml").write_text(
        """
base: xnnpack
name: chip
activation: [{qmin: 0, qmax: 255}]
rules:
  - {op: sigmoid, output_activation: {scale: 0.00390625, zero_point: 0}}
"""
    )
    config = get_config("a8w8", target=tmp_path / "chip.yaml", overrides=["rules=[{match:head,skip:true}]"])
    assert (config.target.name, config.input_activation.qmax, config.weight.qmin) == ("chip", 255, -127)
    assert config.resolve("gate", "sigmoid").output_activation.scale == 1 / 256
    assert config.resolve("head", "sigmoid").output_activation is None
    with pytest.raises(ConfigError, match=r"target.weight\[0\].qmax is missing"):
        get_config("a8w8", target={"weight": [{"qmin": -7}]})
