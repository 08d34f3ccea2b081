import pytest

from qat.config import OpSpecs, QuantConfig, get_config
from qat.errors import ConfigError

FLOAT = OpSpecs(None, None, None, "float")


def with_rules(*rules, **settings):
    return get_config({"base": "a8w8", "rules": list(rules), **settings})


@pytest.mark.parametrize(
    ("pattern", "covered", "spared"),
    [
        ("layer1", ["layer1", "layer1.0.conv"], ["layer10", "net.layer1", ""]),
        ("*.dw", ["blocks.0.dw", "blocks.0.dw.conv"], ["dw", "blocks.0.dwx"]),
        ("blocks.[01]", ["blocks.0", "blocks.1.fc"], ["blocks.2", "blocks.10"]),
        (0, ["0", "0.1"], ["10", "1.0"]),
        ("*", ["", "fc"], []),
    ],
)
def test_a_pattern_covers_a_module_and_all_below_it(pattern, covered, spared):
    skipping, including = with_rules({"match": pattern, "skip": True}), with_rules(include=pattern)
    for path in covered + spared:
        assert (skipping.resolve(path, "conv") == FLOAT) == (path in covered)
        assert (including.resolve(path, "conv") == FLOAT) == (path in spared)


def test_rules_apply_in_order_and_change_only_what_they_name():
    config = with_rules(
        {"op": "linear", "weight": {"bits": 4, "observer": "percentile"}},
        {"match": "head", "op": ["linear", "conv"], "weight": {"bits": 6}, "output_activation": None, "bias": "float"},
    )
    head = config.resolve("head", "linear")
    assert (head.weight.qmin, head.weight.qmax, head.weight.observer) == (-32, 31, "percentile")
    assert (head.input_activation, head.output_activation, head.bias) == (config.input_activation, None, "float")
    assert config.resolve("body", "linear").weight.qmax == 7
    assert config.resolve("head", "add").output_activation == config.output_activation


def test_only_a_grid_brings_a_skipped_part_back():
    config = with_rules(
        {"match": "head", "skip": True},
        {"op": "linear", "activation": {"observer": "mse"}},
        {"match": "head.fc", "weight": {"bits": 4}},
    )
    assert config.resolve("head.out", "linear") == FLOAT
    assert config.resolve("head.fc", "linear").weight.bits == 4


def test_rules_follow_those_of_the_base(tmp_path):
    (tmp_path / "first.yaml").write_text("base: a8w8\nrules: [{match: [a, b], weight: {bits: 4}}]")
    (tmp_path / "second.yaml").write_text("base: first.yaml\nrules: [{match: b, weight: {bits: 2}}]")
    config = get_config(tmp_path / "second.yaml")
    assert [config.resolve(path, "conv").weight.bits for path in "abc"] == [4, 2, 8]


def test_fixed_parameters_replace_a_learned_symmetric_range():
    fixed = {"op": "sigmoid", "output_activation": {"dtype": "int8", "scale": 1 / 256, "zero_point": -128}}
    config = get_config({"base": "a16w8", "activation": {"learned": True}, "rules": [fixed]})
    spec = config.resolve("gate", "sigmoid").output_activation
    assert (spec.scale, spec.zero_point, spec.qmin, spec.qmax) == (1 / 256, -128, -128, 127)
    assert (spec.learned, spec.mapping) == (False, "affine")


def test_weight_only_groups():
    settings = {"activation": None, "weight": {"bits": 2, "group_size": 32, "zero_point_shift": 0.5}}
    specs = get_config({"preset": settings}, per_channel=True, overrides=["activation.observer=mse"]).resolve(
        "", "linear"
    )
    assert (specs.input_activation, specs.output_activation, specs.bias) == (None, None, "float")
    assert (specs.weight.granularity, specs.weight.group_size, specs.weight.mapping) == ("group", 32, "symmetric")


def test_dynamic_tokens_on_linear_inputs_only():
    rule = {"op": "linear", "input_activation": {"bits": 8, "granularity": "token"}, "weight": {"bits": 4}}
    config = get_config({"rules": [rule]})
    linear = config.resolve("mlp", "linear")
    assert (linear.input_activation.dynamic, linear.output_activation, linear.bias) == (True, None, "float")
    assert config.resolve("mlp", "mul") == FLOAT


def test_patterns_that_name_no_module_are_listed():
    config = with_rules({"match": ["haed", "*.conv"], "skip": True}, include=["net", "student"])
    assert config.unmatched(["", "net", "net.conv", "net.head"]) == ["student", "haed"]
    assert with_rules({"match": "aux", "skip": True, "optional": True}).unmatched([""]) == []
    assert QuantConfig.from_dict(get_config("w4g32").to_dict()).unmatched(["", "fc"]) == []


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"skip": True}, r"rules\[0\] selects nothing"),
        ({"match": "a"}, r"rules\[0\] changes nothing"),
        ({"op": "conv2d", "skip": True}, r"rules\[0\].op.*Did you mean 'conv'"),
        ({"mach": "a", "skip": True}, "Did you mean 'match'"),
        ({"match": "a", "skip": True, "weight": {"bits": 4}}, "both skips and sets"),
        ({"match": "a", "activation": {"granularity": "channel"}}, r"rules\[0\].activation.granularity"),
        ("head", r"rules\[0\] must be a mapping"),
    ],
)
def test_refused_rules(rule, message):
    with pytest.raises(ConfigError, match=message):
        with_rules(rule)
