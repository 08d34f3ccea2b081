"""The schedule in a plain loop, against the Lightning callback on the same batches."""

import copy
import io

import pytest
import torch

import qat
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import Classifier, differing, fit, loader, outputs, ranges, snapshot
from tests.released.make import GOLDEN, Task

pytestmark = [
    pytest.mark.filterwarnings("error::qat.errors.QatWarning"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

LENGTH = {"total_steps": 12, "steps_per_epoch": 6}
GROUPS = "weight.indivisible=channel"
RUNS = {
    "defaults": ("a8w8",),
    "steps": ("a8w8", "schedule.start=2", "schedule.freeze_ranges=5", "schedule.freeze_batchnorm=4"),
    "re-estimation": ("a8w4", "schedule.start=0.25", "schedule.freeze_batchnorm=1 epoch"),
    "re-estimation at the end": ("a8w4", "schedule.freeze_batchnorm=null"),
    "methods": ("a8w4", "schedule.start=1 epoch", "per_channel=false", "methods.distill=1"),
    "late rounding": ("a8w4g32", GROUPS),
    "late rounding after a warm-up": ("w4g32", GROUPS, "schedule.start=2", "schedule.compensate=7"),
}


def config_of(precision, *overrides):
    return qat.get_config(precision, overrides=["schedule.calibration_batches=2", *overrides])


def pretrained():
    model = Classifier()
    model.loss(next(iter(loader())))  # or the callback would first measure the untrained BatchNorm
    return model


def prepared(config, calibrate=True, **length):
    model, batches = pretrained(), list(loader())
    qat.prepare(model, config, batches[0], forward=model.loss, **length)
    return qat.calibrate(model, batches[:2], forward=model.loss) if calibrate else model


def train(model, steps, give_batches=True):
    """Yields after each step."""
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.05), list(loader())
    data = {"batches": loader(), "forward": model.loss} if give_batches else {}
    for step in steps:
        if step % len(batches) == 0:
            model.train()
        optimizer.zero_grad()
        model.loss(batches[step % len(batches)]).backward()
        optimizer.step()
        qat.step(model, **data)
        yield step


def trained(model, steps=range(12), **options):
    for _ in train(model, steps, **options):
        pass
    return model


def by_callback(config, *callbacks, model=None):
    model = model or pretrained()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.05)
    fit(model, qat.QuantizationAwareTraining(config), *callbacks, max_epochs=2)
    return model


def assert_same(model, oracle):
    assert not differing(model.net.state_dict(), oracle.net.state_dict())
    assert not differing(ranges(model), ranges(oracle))
    assert torch.equal(outputs(model), outputs(oracle))


@pytest.mark.parametrize("run", RUNS)
def test_it_ends_with_the_callbacks_weights_and_ranges(run):
    config = config_of(*RUNS[run])
    model = prepared(config, calibrate=not config.schedule.start.value, **LENGTH)
    assert_same(trained(model), by_callback(config))


@pytest.mark.parametrize("run", ["steps", "late rounding"])
def test_the_batches_of_calibrate_serve_where_step_gets_none(run):
    config = config_of(*RUNS[run])
    assert_same(trained(prepared(config, **LENGTH), give_batches=False), by_callback(config))


@pytest.mark.parametrize("run", ["steps", "re-estimation", "late rounding after a warm-up"])
def test_it_resumes_exactly_in_every_phase(run):
    config = config_of(*RUNS[run])
    whole, saved = prepared(config, calibrate=False, **LENGTH), {}
    for step in train(whole, range(12)):
        saved[step + 1] = snapshot(whole)
    for steps in (1, 3, 7, 11):
        loaded = qat.load(Classifier(), saved[steps])
        again = prepared(config, calibrate=False)
        again.load_state_dict(saved[steps])
        for model in (loaded, again):
            assert not differing(snapshot(trained(model, range(steps, 12))), saved[12])


def test_the_phases_begin_where_the_schedule_says():
    model, plain = prepared(config_of(*RUNS["steps"]), calibrate=False), trained(prepared("float"), range(2))
    history = [(ranges(model), copy.deepcopy(model.net.state_dict())) for _ in train(model, range(8))]
    assert not history[0][0] and not differing(history[1][1], plain.net.state_dict())
    assert [step for step in range(1, 8) if differing(history[step][0], history[step - 1][0])] == [1, 2, 3, 4]
    assert history[-1][1]["1.num_batches_tracked"] == 1 + 4
    assert not model.train().net[1].training
    assert not torch.load(pickled(model), weights_only=False).train().net[1].training
    assert qat.remove(model).net[1].training and not model.eval().net[1].training


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return file


def test_calibrating_alone_quantizes_whatever_the_start():
    late, now = (prepared(config_of("a8w8", f"schedule.start={start}")) for start in (5, 0))
    assert torch.equal(outputs(late.eval()), outputs(now.eval()))


def test_under_the_callback_it_does_not_advance_twice():
    config = config_of("a8w8", "schedule.freeze_ranges=6", "schedule.freeze_batchnorm=6")
    model = prepared(config, **LENGTH)
    model.on_train_batch_end = lambda *_: qat.step(model)
    by_callback(config, model=model)
    assert model.net[1].num_batches_tracked == 1 + 6
    assert "_qat.position" not in model.state_dict() and model.net[1].training


def test_the_callback_takes_over_a_model_in_its_warm_up():
    config = config_of(*RUNS["steps"])
    assert_same(by_callback(config, model=prepared(config, calibrate=False)), by_callback(config))


@pytest.mark.parametrize("preset", [("a8w8",), ("a8w4",), ("w4g32", GROUPS)])
def test_a_preset_alone_has_no_schedule_and_says_so(preset, caplog):
    never = [f"schedule.{key}=null" for key in ("freeze_ranges", "freeze_batchnorm", "compensate")]
    with caplog.at_level("INFO", "qat"):
        model = trained(prepared(config_of(*preset)))
    assert "Pass total_steps= to qat.prepare" in caplog.text
    assert "_qat.position" not in model.state_dict()
    assert_same(model, trained(prepared(config_of(*preset, *never))))


@pytest.mark.parametrize(
    ("setting", "options", "message"),
    [
        ("start=0.5", {}, "schedule.start has no effect. Pass total_steps="),
        ("freeze_ranges=1 epoch", {"total_steps": 9}, "freeze_ranges has no effect. Pass steps_per_epoch="),
        ("start=2", {"calibrate": False}, "schedule.start has nothing to calibrate on"),
        ("compensate=2", {"calibrate": False}, "schedule.compensate has nothing to calibrate on"),
        ("start=0", {"total_steps": 3}, "ended at total_steps=3"),
    ],
)
def test_what_it_cannot_do_gets_one_warning_and_a_quantized_model(setting, options, message):
    model = prepared(config_of("a8w8", f"schedule.{setting}"), **options)
    with pytest.warns(qat.QatWarning, match=message) as caught:
        trained(model, range(5), give_batches=False)
    assert len(caught) == 1
    assert not torch.equal(outputs(model), outputs(qat.load(Classifier(), model.state_dict(), quantized=False)))


def test_a_run_that_ends_in_its_warm_up_says_so():
    with pytest.warns(qat.QatWarning, match="still float"):
        trained(prepared(config_of("a8w8", "schedule.start=9"), total_steps=2), range(2))


def test_a_trainers_checkpoint_does_not_warm_up_again():
    config = config_of(*RUNS["steps"])
    model = prepared(config, calibrate=False)
    model.load_state_dict(by_callback(config).state_dict())
    assert simulation_of(trained(model, range(1))).enabled
    assert "_qat.position" not in qat.load(Task(), GOLDEN / "a8w8.ckpt").state_dict()


def test_bad_arguments_and_a_damaged_position_are_refused():
    for count in (0, 2.5, True):
        with pytest.raises(qat.QatError, match="total_steps is a whole number"):
            prepared("a8w8", total_steps=count)
    model = prepared("a8w8", **LENGTH)
    with pytest.raises(qat.QatError, match="not one batch"):
        qat.step(model, batches=torch.ones(2))
    with pytest.raises(qat.QatError, match="without the batches"):
        qat.step(model, forward=model.loss)
    with pytest.raises(qat.QatError, match="place in the schedule is damaged"):
        qat.load(Classifier(), model.state_dict() | {"_qat.position": torch.ones(6)})
