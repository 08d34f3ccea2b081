import dataclasses
import json
import pickle

import pytest
import yaml
from omegaconf import OmegaConf

from qat.config import OBSERVERS, OP_KINDS, Point, Precision, QuantConfig, Spec, get_config
from qat.errors import ConfigError


def grid(spec):
    return spec.mapping, spec.qmin, spec.qmax


@pytest.mark.parametrize(
    ("name", "activation", "weight"),
    [
        ("a16w16", ("symmetric", -32768, 32767), ("symmetric", -32768, 32767)),
        ("a16w8", ("symmetric", -32768, 32767), ("symmetric", -128, 127)),
        ("a16w4", ("symmetric", -32768, 32767), ("affine", -8, 7)),
        ("a8w8", ("affine", -128, 127), ("affine", -128, 127)),
        ("a8w4", ("affine", -128, 127), ("affine", -8, 7)),
    ],
)
def test_the_five_precisions_are_mediateks(name, activation, weight):
    config = get_config(Precision[name.upper()], target="mediatek")
    assert config == get_config(name.upper(), target="mediatek")
    assert get_config(name).weight.mapping.startswith("symmetric")
    assert (config.name, config.mode, config.enabled) == (name, "qat", True)
    assert grid(config.input_activation) == grid(config.output_activation) == activation
    assert grid(config.weight) == weight
    assert (config.input_activation.granularity, config.weight.granularity) == ("tensor", "channel")
    assert config.weight.scale_floor == config.output_activation.scale_floor == 1e-6
    assert get_config(name, per_channel=False).weight.granularity == "tensor"
    assert get_config(name, overrides=["mode=calibrate"]).mode == "calibrate"


@pytest.mark.parametrize(("a", "w"), [(2, 2), (3, 3), (4, 4), (4, 8), (6, 5), (12, 3), (9, 16), (16, 2)])
def test_any_widths(a, w):
    config = get_config(f"A{a}W{w}")
    assert config.name == f"a{a}w{w}"
    assert (config.output_activation.qmin, config.output_activation.qmax) == (-(2 ** (a - 1)), 2 ** (a - 1) - 1)
    assert (config.weight.qmin, config.weight.qmax) == (-(2 ** (w - 1)), 2 ** (w - 1) - 1)


def test_float_stays_float_under_overrides_meant_for_a_whole_sweep():
    config = get_config("float", target="arm", overrides=["activation.observer=histogram", "weight.bits=4"])
    assert (config.enabled, config.name, config.resolve("fc", "linear").weight) == (False, "float", None)


def test_name_follows_overridden_bits():
    assert get_config("a8w8", overrides=["weight.bits=4"]).name == "a8w4"
    assert get_config("a8w8", overrides=["activation=null"]).name == "w8"
    assert get_config("a8w8", overrides=["weight.bits=4", "name=mine"]).name == "mine"
    assert get_config("a8w4g32", overrides=["weight.bits=3", "weight.group_size=64"]).name == "a8w3g64"


def test_activation_sets_both_sides_and_each_side_refines_it():
    overrides = ["activation.observer=percentile", "output_activation.bits=16", "precision.weight.observer=MSE"]
    config = get_config("a8w8", overrides=overrides)
    assert config.input_activation.observer == config.output_activation.observer == "percentile"
    assert (config.input_activation.bits, config.output_activation.bits, config.weight.observer) == (8, 16, "mse")
    assert get_config("a8w8", overrides=["input_activation=null"]).input_activation is None


def test_every_kind_of_source_gives_the_same_config(tmp_path):
    settings = {"base": "a8w4", "activation": {"observer": "histogram"}, "per_channel": False}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(settings))
    expected = get_config("a8w4", per_channel=False, overrides=["activation.observer=histogram"])
    interpolated = OmegaConf.create({"which": "a8w4", "precision": {**settings, "base": "${which}"}}).precision
    for source in (settings, interpolated, tmp_path / "mine.yaml", str(tmp_path / "mine.yaml"), expected):
        assert get_config(source) == expected
    assert get_config(tmp_path / "mine.yaml").name == "mine"


def test_a_config_can_be_overridden_again_also_after_replace():
    config = dataclasses.replace(get_config("a8w8"), mode="calibrate")
    changed = get_config(config, overrides=["weight.bits=4", "activation.observer=mse"])
    assert (changed.mode, changed.weight.qmax, changed.input_activation.observer) == ("calibrate", 7, "mse")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.mode = "qat"


@pytest.mark.parametrize(
    ("written", "point"),
    [
        ("500", Point(500, "step")),
        ("1", Point(1, "step")),
        ("1e3", Point(1000, "step")),
        ("1.0", Point(1, "fraction")),
        ("0.25", Point(0.25, "fraction")),
        ("25%", Point(0.25, "fraction")),
        ("'3 Epochs'", Point(3, "epoch")),
        ("1.5epochs", Point(1.5, "epoch")),
        ("{value:2,unit:step}", Point(2, "step")),
        ("null", None),
        ("never", None),
    ],
)
def test_moments(written, point):
    assert get_config("a8w8", overrides=[f"schedule.freeze_ranges={written}"]).schedule.freeze_ranges == point


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["wieght.bits=4"], "'wieght'. Did you mean 'weight'"),
        (["weight.obsrver=mse"], "'weight.obsrver'. Did you mean 'observer'"),
        (["activation.observer=histgram"], "activation.observer.*Did you mean 'histogram'.*minmax"),
        (["weight.bits=0"], "weight.bits must be from 2 to 16"),
        (["weight.bits=4.5"], "weight.bits must be a whole number"),
        (["weight.bits=true"], "weight.bits must be a whole number"),
        ([f"weight.group_size={10**400}"], "weight.group_size must be a whole number"),
        (["methods.bit_choices=[4,few]"], r"methods.bit_choices\[1\] must be a whole number, not 'few'"),
        (["schedule.start={value:2,unit:epoc}"], "schedule.start.unit: 'epoc' is not known. Did you mean 'epoch'"),
        (["include=1.10"], r"include\[0\] must be text, not 1.1. Put it in quotes"),
        (["weight=4"], "weight must be a mapping of keys .*bits"),
        (["weight.qmin=7", "weight.qmax=7"], r"weight.qmin \(7\) must be less than qmax"),
        (["weight.qmin=0", "weight.qmax=70000"], "weight.qmin and qmax must span"),
        (["weight.bits=4", "weight.qmax=127"], "does not fit 4 bits"),
        (["activation.granularity=channel"], "activation.granularity cannot be 'channel'.*tensor, token"),
        (["activation.granularity=token", "activation.dynamic=false"], "needs dynamic=true"),
        (["weight.granularity=group"], "weight.group_size must be 1 or more"),
        (["weight.scale_floor=0"], "weight.scale_floor must be positive"),
        (["weight.scale_floor=nan"], "weight.scale_floor must be a finite number"),
        (["activation.percentile=0.999"], "activation.percentile must be above 50"),
        (["activation.zero_point=3"], "needs a scale too"),
        (["activation.scale=0.1", "activation.zero_point=300"], r"zero_point must lie within \[-128, 127\]"),
        (["mode=ptq"], "mode: 'ptq' is not known.*calibrate, qat"),
        (["strict=maybe"], "strict must be true or false"),
        (["schedule.start=soon"], "schedule.start.*Write steps"),
        (["schedule.start=2.5"], "schedule.start.*2.5 epochs"),
        (["schedule.start=-1"], "schedule.start.*before the start"),
        (["schedule.calibration_batches=-1"], "calibration_batches must be"),
        (["methods.range_lr=-1"], "methods.range_lr"),
        (["methods.equalise=true"], "Did you mean 'equalize'"),
        (["activation=null", "weight=null"], "quantizes nothing"),
        (["weight.bits=4,8"], "is a sweep"),
        (["weight.bits"], "not KEY=VALUE"),
    ],
)
def test_refusals_name_the_key(overrides, message):
    with pytest.raises(ConfigError, match=message):
        get_config("a8w8", overrides=overrides)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("bf16-mixed", "trainer.precision=bf16-mixed"),
        ("32", "trainer.precision=32"),
        ("a8w", "Did you mean 'a8w[48]'"),
        ("a8w0", "from 2 to 16"),
        ("a17w8", "from 2 to 16"),
        ("absent.yaml", "Cannot read absent.yaml"),
        ({"weight": {"observer": "mse"}}, "weight.bits is missing"),
        (None, "not NoneType"),
    ],
)
def test_refused_sources(source, message):
    with pytest.raises(ConfigError, match=message):
        get_config(source)


def test_a_config_built_by_hand_is_checked_too():
    assert QuantConfig(weight=Spec(-8, 7)).resolve("fc", "linear").weight == Spec(-8, 7)
    with pytest.raises(ConfigError, match="granularity cannot be 'channel'"):
        QuantConfig(output_activation=Spec(granularity="channel"))


def test_registered_names_become_valid():
    OBSERVERS.add("mine")
    OP_KINDS.add("swiglu")
    try:
        config = get_config("a8w8", overrides=["rules=[{op:swiglu,activation:{observer:mine}}]"])
        assert config.resolve("mlp", "swiglu").output_activation.observer == "mine"
    finally:
        OBSERVERS.remove("mine")
        OP_KINDS.remove("swiglu")


@pytest.mark.parametrize("target", ["onnx", "arm", "xnnpack", "mediatek"])
def test_stored_forms_give_the_config_back(target, tmp_path):
    rules = "rules=[{match:head,weight:{bits:8}},{op:[add,mul],skip:true},{match:'0',per_channel:false}]"
    config = get_config("a8w4", target=target, overrides=[rules, "schedule.start=2epochs", "include=[net]"])
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(config.to_dict()))
    stored = QuantConfig.from_dict(json.loads(json.dumps(config.to_dict())))
    for copy in (stored, get_config(tmp_path / "saved.yaml"), pickle.loads(pickle.dumps(config))):
        assert (copy, copy.name, hash(copy)) == (config, "a8w4", hash(config))


def test_a_stored_config_is_only_data():
    data = get_config("a8w8").to_dict()
    assert QuantConfig.from_dict({**data, "name": "${oc.env:HOME}"}).name == "${oc.env:HOME}"
    for key, value, message in [
        ("base", "other.yaml", "Unknown key 'base'"),
        ("_target_", "builtins.print", "Unknown key '_target_'"),
        ("target", "chip.yaml", "target must be a mapping"),
        ("target", {"base": "chip.yaml"}, "Unknown key 'target.base'"),
        ("weight", {**data["weight"], "observer": "my.module.Observer"}, "weight.observer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            QuantConfig.from_dict({**data, key: value})
