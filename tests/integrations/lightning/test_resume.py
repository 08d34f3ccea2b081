"""Stopping and resuming gives the same bits as not stopping, with shuffling and dropout on."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from qat.errors import QatError
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import (
    Classifier,
    History,
    callback,
    differing,
    fit,
    is_quantized,
    loader,
    outputs,
    snapshot,
    trainer,
)
from tests.integrations.lightning.test_modules import Gan

PHASES = ("schedule.start=4", "schedule.freeze_ranges=11", "schedule.freeze_batchnorm=14")
METHODS = (
    "weight.granularity=tensor",
    "methods.equalize=true",
    "methods.reestimate_batchnorm=true",
    "methods.distill=0.5",
    "methods.oscillation=freeze",
    "methods.quantized_share=0.5",
)


def run(*callbacks, seed=0, precision=("a8w8",), data=None, **options):
    model = Classifier(dropout=0.2, seed=seed)
    train = loader(shuffle=True, **(data() if data else {}))
    finished = fit(model, callback(*precision, *PHASES), *callbacks, train=train, val=loader(8), **options)
    return snapshot(model), finished


def resumes_exactly(folder, saver, steps=None, **options):
    expected, _ = run(ModelCheckpoint(folder, "{step}", save_top_k=-1, **saver), **options)
    paths = [folder / f"step={step}.ckpt" for step in steps] if steps else sorted(folder.glob("*.ckpt"))
    assert paths
    for path in paths:
        torch.load(path, weights_only=True)
        state, _ = run(seed=1, ckpt_path=path, **options)
        assert not differing(expected, state), path.name


@pytest.mark.slow
def test_from_every_step(tmp_path):
    resumes_exactly(tmp_path, {"every_n_train_steps": 1}, range(1, 18), max_epochs=3)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 18}], ids=str)
@pytest.mark.parametrize(
    ("saver", "options", "steps"),
    [
        ({}, {}, (6, 12)),
        ({}, {"limit_val_batches": 0}, (6, 12)),
        ({}, {"val_check_interval": 3}, (3, 6, 9, 12)),
        ({"every_n_train_steps": 3}, {"val_check_interval": 3}, (3, 6, 9)),
    ],
    ids=["epoch end", "no validation", "validation end", "before validation"],
)
def test_from_wherever_lightning_saves(saver, options, steps, limit, tmp_path):
    resumes_exactly(tmp_path, saver, steps, **options, **limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": ("a4w4", "activation.learned=true", "weight.learned=true")},
        {"precision": ("a8w8", "activation.observer=histogram")},
        {"precision": ("a4w4", *METHODS)},
        {"precision": ("float",)},
        {"accumulate_grad_batches": 2},
        {"data": lambda: {"generator": torch.Generator().manual_seed(5)}},
        {"data": lambda: {"num_workers": 1, "multiprocessing_context": "fork"}},
    ],
    ids=["learned", "histogram", "methods", "float", "accumulation", "generator", "workers"],
)
def test_with_other_settings(options, tmp_path):
    resumes_exactly(tmp_path, {"every_n_train_steps": 1}, (2, 8), max_steps=12, **options)


@pytest.mark.parametrize("stop", [3, 6, 8, 15])
@pytest.mark.filterwarnings("ignore:.*still float")
def test_after_max_steps_cut_the_run_short(stop, tmp_path):
    expected, _ = run(max_steps=18)
    run(max_steps=stop)[1].save_checkpoint(tmp_path / "stop.ckpt")
    assert not differing(expected, run(seed=1, max_steps=18, ckpt_path=tmp_path / "stop.ckpt")[0])


@pytest.mark.parametrize("stop", [8, 12, 15])
def test_reestimating_batchnorm_at_a_stop_does_not_change_what_follows(stop, tmp_path):
    precision = ("a4w4", *METHODS)
    expected, _ = run(max_steps=17, precision=precision)
    run(max_steps=stop, precision=precision)[1].save_checkpoint(path := tmp_path / "stop.ckpt")
    assert not differing(expected, run(seed=1, max_steps=17, precision=precision, ckpt_path=path)[0])


def test_twice_in_one_epoch(tmp_path):
    expected, _ = run(max_steps=14)
    path = None
    for stop in (7, 9, 14):
        state, finished = run(seed=0 if path is None else stop, max_steps=stop, ckpt_path=path)
        finished.save_checkpoint(path := tmp_path / f"{stop}.ckpt")
    assert not differing(expected, state)


class Resumable:
    """A loader that stores its own position."""

    def __init__(self):
        self.batches, self.position = list(loader(160)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_loader_that_stores_its_position_is_not_left_ahead_by_calibration(tmp_path):
    whole, resumed = Classifier(), Classifier(seed=1)
    settings = ("a8w8", "schedule.calibration_batches=8")
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(whole, callback(*settings), saver, train=Resumable(), max_steps=8)
    fit(resumed, callback(*settings), train=Resumable(), max_steps=8, ckpt_path=tmp_path / "step=2.ckpt")
    assert not differing(snapshot(whole), snapshot(resumed))


def test_manual_optimization(tmp_path):
    whole, resumed = Gan(), Gan()
    fit(whole, callback(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), max_epochs=2)
    fit(resumed, callback(), max_epochs=2, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert not differing(snapshot(whole), snapshot(resumed))


def test_a_float_checkpoint_starts_a_run_with_its_optimizer_state(tmp_path):
    fit(Classifier(), max_epochs=2).save_checkpoint(tmp_path / "float.ckpt")
    model, history = Classifier(seed=1), History()
    quantize = callback("a8w8", "schedule.start=2", "schedule.freeze_ranges=0.5")
    finished = fit(model, quantize, history, max_epochs=4, ckpt_path=tmp_path / "float.ckpt")
    assert {state["step"].item() for state in finished.optimizers[0].state.values()} == {24}
    assert (history.first_quantized(), history.last_range_change()) == (2, 5), "the schedule counts from here"
    assert is_quantized(model)


def test_an_8_bit_checkpoint_in_a_4_bit_run(tmp_path):
    fit(Classifier(), callback("a8w8")).save_checkpoint(path := tmp_path / "eight.ckpt")
    model = Classifier(seed=1)
    before = snapshot(model)
    with pytest.raises(QatError, match=r"a8w8.*a8w4.*requantize=True"):
        fit(model, callback("a8w4"), max_epochs=2, ckpt_path=path)
    assert not differing(before, snapshot(model))

    model = Classifier(seed=1)
    fit(
        model,
        callback("a8w4", "mode=calibrate", "methods.rounding=nearest", requantize=True),
        max_epochs=2,
        ckpt_path=path,
    )
    assert simulation_of(model).config.name == "a8w4"
    assert torch.equal(model.net[5].weight, torch.load(path, weights_only=True)["state_dict"]["net.5.weight"])


def test_two_precisions_of_one_name_are_told_apart_by_key(tmp_path):
    fit(Classifier(), callback("a8w8")).save_checkpoint(path := tmp_path / "eight.ckpt")
    with pytest.raises(QatError, match=r"weight\.granularity"):
        trainer(callback("a8w8", "weight.granularity=tensor")).test(Classifier(), loader(), ckpt_path=path)


def test_a_calibrated_checkpoint_starts_a_training_run(tmp_path):
    fit(Classifier(), callback("a8w8", "mode=calibrate")).save_checkpoint(path := tmp_path / "calibrated.ckpt")
    model = Classifier()
    assert fit(model, callback(), max_epochs=3, ckpt_path=path).global_step > 6
    assert simulation_of(model).config.mode == "qat"


class Killed(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 10:
            os.kill(os.getpid(), signal.SIGKILL)


def in_new_process(call):
    code = f"from tests.integrations.lightning.test_resume import *; {call}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def score_then_die():
    """Leaves checkpoints, and what this process measured on the best of them."""
    best, model = ModelCheckpoint("best", monitor="loss"), Classifier()
    finished = fit(model, callback(), best, val=loader(16), max_epochs=3)
    (result,) = finished.test(dataloaders=loader(16), ckpt_path="best", verbose=False)
    scores = {"saved": best.best_model_score.item(), "tested": result["loss"], "outputs": outputs(model).tolist()}
    Path("scores.json").write_text(json.dumps({**scores, "path": best.best_model_path}))
    run(Killed(), ModelCheckpoint("killed", every_n_train_steps=4, save_last=True), max_epochs=3)


@pytest.mark.slow
def test_in_a_new_process_after_sigkill():
    child = in_new_process("score_then_die()")
    assert child.returncode == -signal.SIGKILL, child.stderr
    assert not differing(run(max_epochs=3)[0], run(seed=1, max_epochs=3, ckpt_path="killed/last.ckpt")[0])

    scores = json.loads(Path("scores.json").read_text())
    assert scores["tested"] == scores["saved"]
    for stage in ("validate", "test"):
        (result,) = getattr(trainer(callback()), stage)(Classifier(seed=1), loader(16), scores["path"], verbose=False)
        assert result["loss"] == scores["saved"]
    predicted = trainer(callback()).predict(Classifier(seed=1), loader(16, seed=9), ckpt_path=scores["path"])
    assert torch.cat(predicted).tolist() == scores["outputs"]


@pytest.mark.slow
def test_with_widths_and_rounding_chosen_at_calibration(tmp_path):
    precision = ("a8w4", "methods.average_bits=5.5", "methods.compensate=true")
    resumes_exactly(tmp_path, {"every_n_train_steps": 1}, (2, 5, 12), precision=precision, max_epochs=3)
    last, model = tmp_path / "step=18.ckpt", Classifier()
    trainer(callback(*precision)).test(model, loader(8), ckpt_path=last, verbose=False)
    assert {weight.spec.bits for weight in simulation_of(model).quantizers.weights} != {4}
    for other in (precision[:1], (*precision, "methods.average_bits=6"), (*precision, "activation.bits=4")):
        with pytest.raises(QatError, match="requantize=True"):
            run(precision=other, ckpt_path=last, max_epochs=4)


@pytest.mark.parametrize("change", ["activation:{bits:6}", "weight:{mapping:symmetric}", "skip:true"])
def test_a_removed_rule_does_not_pass_for_one_of_the_chosen_widths(tmp_path, change):
    precision = ("a8w4", "methods.average_bits=5.5", f"rules=[{{op:linear,{change}}}]")
    run(ModelCheckpoint(tmp_path, "end"), precision=precision, max_epochs=3)
    run(precision=precision, ckpt_path=tmp_path / "end.ckpt", max_epochs=4)
    with pytest.raises(QatError, match=r"rules is.*requantize=True"):
        run(precision=precision[:2], ckpt_path=tmp_path / "end.ckpt", max_epochs=4)
