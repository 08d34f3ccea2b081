"""Each way back to the float model says, once, if calibration has rounded its weights."""

import copy
import warnings
from pathlib import Path

import pytest
import torch

import qat
from qat.checkpoint import state
from qat.checkpoint.files import read
from tests.methods.nets import calibrated, config, mlp, train

GOLDEN = Path(__file__).parents[1] / "released" / "golden"


def look(model):
    with qat.disabled(model):
        pass


def notices(*actions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in actions:
            action()
    return [each.filename for each in caught if "rounded this model's weights" in str(each.message)]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("switch", "count"), [("rounding=compensated", 1), ("compensate=true", 1), ("equalize=true", 0), ("smooth=true", 0)]
)
def test_they_say_so_also_after_a_checkpoint(switch, count, steps):
    batches = list(torch.randn(2, 32, 8))
    model = train(calibrated(mlp(8, 8, 4), config(f"methods.{switch}"), batches), batches[:steps])
    stored, expected = copy.deepcopy(model.state_dict()), [__file__] * count
    assert notices(lambda: look(model), lambda: look(model[0]), lambda: qat.remove(model)) == expected
    assert notices(lambda: qat.remove(qat.load(mlp(8, 8, 4), stored))) == expected
    assert notices(lambda: qat.load(mlp(8, 8, 4), stored, quantized=False)) == expected


def test_weights_that_are_not_yet_rounded_need_no_word():
    model = qat.prepare(mlp(8, 4), config("methods.rounding=compensated"), torch.randn(2, 8))
    stored = model.state_dict()
    assert not notices(lambda: qat.load(mlp(8, 4), stored, quantized=False), lambda: qat.remove(model))


def test_released_checkpoints_tell_too():
    found = [state.has_rounded(read(GOLDEN / f"{name}.ckpt")["state_dict"]) for name in ("compensate", "a8w4")]
    assert found == [True, False]
