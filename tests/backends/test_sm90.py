"""What the interpreter hides: the instructions that a GPU would run."""

import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

QUANTIZING = [
    "blockwise._forward",
    "blockwise._backward",
    "activations._forward",
    "activations._forward slopes",
    "activations._forward fine slopes",
    "activations._learned",
    "dynamic._dynamic",
    "weights._weights forward",
    "weights._weights backward",
    "weights._weights forward across",
    "weights._weights backward across",
]
FLOATING = [
    "floats._blocks e4m3 symmetric",
    "floats._blocks e2m1 e8m0",
    "floats._blocks e2m1 e4m3",
    "weights._weights forward e2m1",
]
STREAMING = [
    *QUANTIZING,
    *FLOATING,
    "activations._masked",
    "activations._zero_masked",
    "activations._learned slopes",
    "activations._learned fine slopes",
    "weights._weights observe",
    "weights._weights observe across",
    "statistics._observe",
    "checksums._checksums",
]


@pytest.fixture(scope="module")
def ptx():
    command = [sys.executable, "-m", "tests.backends.compile_kernels"]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_compiles(ptx):
    assert set(ptx) == {*STREAMING, "weights._biases", "statistics._commit", "statistics._commit e2m1"}
    assert all(".target sm_90" in code for code in ptx.values())


def test_division_is_ieee_and_rounding_is_to_even(ptx):
    for name in [*QUANTIZING, "statistics._commit"]:
        assert "div.rn.f32" in ptx[name], name
        assert "cvt.rni" in ptx[name], name
        # The weights' backward pass divides only a sum of gradients approximately.
        assert "weights backward" in name or not re.search(r"div\.(full|approx)|rcp\.approx", ptx[name]), name


def test_floating_point_grids_need_no_fp8_hardware(ptx):
    assert [name for name in FLOATING if re.search(r"cvt\S*\.e\dm\d", ptx[name])] == []


def test_loads_are_16_bytes_wide(ptx):
    assert [name for name in STREAMING if not re.search(r"ld\.global\S*\.v4\.", ptx[name])] == []
