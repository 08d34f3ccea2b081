"""A checkpoint of every format version still loads, and computes what it did when it was written."""

import pytest
import torch
from safetensors.torch import load_file

import qat
from qat.checkpoint import stored_config
from qat.checkpoint.state import FORMAT_VERSION
from tests.integrations.lightning.fixtures.make import FOLDER, model
from tests.integrations.lightning.support import fit

pytestmark = [
    pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1)),
    pytest.mark.filterwarnings("error::qat.errors.QatWarning"),
]


def test_it_gives_its_stored_outputs(version):
    expected = load_file(FOLDER / f"format-{version}.safetensors")
    loaded = qat.load(model(), FOLDER / f"format-{version}.ckpt").eval()
    with torch.no_grad():
        assert torch.equal(loaded.net(expected["inputs"]), expected["outputs"])


def test_a_run_resumes_from_it(version):
    path = FOLDER / f"format-{version}.ckpt"
    finished = fit(model(), qat.QuantizationAwareTraining(stored_config(path)), max_steps=10, ckpt_path=path)
    assert {state["step"].item() for state in finished.optimizers[0].state.values()} == {10}
