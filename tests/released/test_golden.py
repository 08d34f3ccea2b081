"""What the released commit saved still loads, computes the same, and resumes on the grids that it stored."""

import pytest
from safetensors.torch import load_file

import qat
from qat.checkpoint import stored_config
from qat.simulation.core import simulation_of
from tests.released.make import GOLDEN, RUNS, STEPS, STOP, Task, fit, outputs

EXPECTED = load_file(GOLDEN / "outputs.safetensors")
pytestmark = pytest.mark.filterwarnings("error::qat.errors.QatWarning")


def assert_as_released(task, name):
    # Another CPU sums in another order, which can move a few values across a rounding boundary.
    gaps = (outputs(task) - EXPECTED[name]).abs()
    assert gaps.median() < 2e-4
    assert gaps.max() < 0.2 * EXPECTED[name].abs().max()


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_gives_its_outputs(name):
    assert_as_released(qat.load(Task(), GOLDEN / f"{name}.ckpt"), name)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "warm-up"])
def test_a_run_resumes_under_its_own_arguments_and_ends_where_it_did(name):
    path, task = GOLDEN / f"{name}.ckpt", Task()
    fit(task, qat.QuantizationAwareTraining(RUNS[name].config()), ckpt_path=path)
    assert_as_released(task, f"{name}/end")
    if name != "float":
        assert simulation_of(task).plan == simulation_of(qat.load(Task(), path)).plan


@pytest.mark.parametrize("options", [{}, {"requantize": True}])
def test_the_presets_name_alone_resumes_on_the_stored_grids(options):
    task = Task()
    fit(task, qat.QuantizationAwareTraining("a8w8", **options), ckpt_path=GOLDEN / "a8w8.ckpt")
    assert_as_released(task, "a8w8/end")


def test_a_run_that_was_still_in_float_starts_when_it_was_going_to():
    task = Task()
    trainer = fit(task, qat.QuantizationAwareTraining(RUNS["warm-up"].config()), ckpt_path=GOLDEN / "warm-up.ckpt")
    assert STOP < trainer.global_step == STEPS
    assert simulation_of(task).quantizers.calibrated


def test_another_precision_is_still_refused():
    with pytest.raises(qat.QatError, match="quantized as a8w8, but this run is a8w4"):
        fit(Task(), qat.QuantizationAwareTraining("a8w4"), ckpt_path=GOLDEN / "a8w8.ckpt")


def test_a_saved_config_gives_the_plan_that_it_gave():
    config = qat.get_config(GOLDEN / "a8w8.yaml", overrides=["schedule.calibration_batches=2"])
    assert config == stored_config(GOLDEN / "a8w8.ckpt")
    task = Task()
    fit(task, qat.QuantizationAwareTraining(config))
    assert_as_released(task, "a8w8/end")
