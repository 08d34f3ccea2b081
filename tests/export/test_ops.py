"""A quick part of `python -m experiments.export_ops`, which tries every op of the table in every runtime."""

import re

import pytest
import torch
from torch import nn

import qat
from qat.config import op_kinds
from qat.intercept import ops
from tests.export import op_cases, op_check

CASES = list(op_cases.cases())
# Each has given a file that was wrong, or did not load, in some runtime.
HARD = [
    r"^conv1d: .*'same'",
    r"^conv2d: .*'reflect'",
    r"^avg_pool2d: f\(x, 3, 2, 1, ceil_mode",
    r"^avg_pool2d: .*divisor",
    r"^adaptive_max_pool2d: f\(x, 2",
    r"^add: f\(x, dead\), 2",
    r"^prelu: f\(x, p\(4\)\), 2",
    r"^batch_norm: .*4\)\(F.relu\(x\)\), 1",
]


def chosen(*patterns):
    return [next(case for case in CASES if re.search(pattern, case.name)) for pattern in patterns]


def failures(cases, target, mix, folder):
    verdicts = op_check.judge(cases, target, mix, folder)
    assert len(verdicts) == len(cases)
    return [(case.name, detail) for case, verdict, detail in verdicts if verdict != op_check.MATCHES]


def test_every_kind_of_the_op_table_has_cases_and_every_entry_is_used():
    assert {case.kind for case in CASES} == {op.kind for op in ops.OPS} & op_kinds.BUILT_IN
    assert {case.call for case in CASES} >= {call for calls in op_cases.CALLS.values() for call in calls}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "qualcomm", "xnnpack", "litert"])
def test_the_hard_cases_match(tmp_path, target):
    assert failures(chosen(*HARD), target, "plain", tmp_path) == []


@pytest.mark.slow
def test_arm_with_an_even_kernel_and_with_a_rule_on_one_input_of_a_cat(tmp_path):
    assert failures(chosen(HARD[0], r"^cat: f\(\[x, y\], 1\), 2"), "arm", "own_range", tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "patterns"),
    [
        ("openvino", [r"^avg_pool2d: f\(x, 3, 1, 1", r"^avg_pool1d: f\(x, 2, ceil", "^conv2d: .*circular", "^hstack"]),
        ("qualcomm", ["nearest-exact.*2-D", "^selu.*2-D", "^celu.*2-D", "^embedding_bag.*mean"]),
    ],
)
def test_ops_that_a_runtime_needs_spelled_otherwise(tmp_path, target, patterns):
    assert failures(chosen(*patterns), target, "plain", tmp_path) == []


def test_what_a_target_cannot_lower_is_said_at_prepare():
    model, x = nn.Sequential(nn.Conv3d(2, 2, 1), nn.Flatten(2, 3), nn.Conv2d(2, 2, 1)), torch.randn(1, 2, 3, 3, 3)
    with pytest.warns(qat.QatWarning, match=r"'qualcomm' cannot lower .*:\n  0:conv: conv3d$"):
        qat.prepare(model, qat.get_config("a8w8", target="qualcomm"), x)
    with pytest.raises(qat.ConfigError, match=r"target\.unsupported"):
        qat.get_config("a8w8", target={"unsupported": ["cnv3d"]})
    with pytest.raises(qat.QatError, match="'mediatek' has no quantizers for rnn"):
        qat.prepare(nn.GRU(3, 4), qat.get_config("a8w8", target="mediatek"), torch.randn(2, 1, 3))
