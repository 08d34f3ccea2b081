import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qat
from qat.simulation.core import simulation_of
from tests.report.models import config, mlp, row, train

INPUT = "fc0:linear.input"


def fresh():
    return qat.prepare(mlp(2), config(), torch.randn(1, 16))


def courses(model):
    return qat.report(model)._contents.courses


def growing(step):
    return step + 1.0


@pytest.mark.parametrize("steps", [2, 64, 65, 66, 300])
def test_each_point_is_the_range_after_that_step(steps):
    model = train(fresh(), range(steps), growing)
    found = courses(model)
    course = found[INPUT]
    assert (course.steps[0], course.steps[-1]) == (1, steps) and min(steps, 33) <= len(course.steps) <= 65
    assert [high - low for low, high in zip(course.low, course.high, strict=True)] == pytest.approx(
        [2 * step for step in course.steps]
    )
    weight = row(qat.report(model), "fc1:linear", "weight")
    assert (found["fc1.weight"].low[0], found["fc1.weight"].high[0]) == pytest.approx((weight["low"], weight["high"]))


def test_it_resumes_from_a_checkpoint_and_never_grows():
    model = train(fresh(), range(50), growing)
    saved = copy.deepcopy(model.state_dict())
    resumed = mlp(2)
    qat.load(resumed, saved)
    for each in (model, resumed):
        train(each, range(50, 140), growing)
    assert courses(resumed) == courses(model)
    assert {k: v.shape for k, v in model.state_dict().items()} == {k: v.shape for k, v in saved.items()}


def test_no_step_reads_a_value_and_most_do_nothing():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            launches[-1] += 1
            return func(*args, **(kwargs or {}))

    # Tensors on the meta device have no values, so any read would raise.
    simulation = simulation_of(fresh())
    simulation.state.to("meta")
    history, launches = simulation.state.methods["history"], []
    with Watching():
        for _ in range(1024):
            launches.append(0)
            history.after_step(simulation)
    assert sum(count > 0 for count in launches[512:]) == 32
