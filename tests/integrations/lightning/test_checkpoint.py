"""`qat.load`, the mixin, and files that are not what they should be."""

import argparse
import json
import os
import pathlib

import lightning as L
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

import qat
from qat.checkpoint import state, stored_config
from qat.errors import QatError
from qat.simulation.core import simulation_of
from tests.integrations.lightning.support import (
    Classifier,
    callback,
    dataset,
    differing,
    fit,
    is_quantized,
    loader,
    network,
    outputs,
    snapshot,
    trainer,
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, path = Classifier(), tmp_path_factory.mktemp("trained") / "model.ckpt"
    fit(model, callback("a8w4")).save_checkpoint(path)
    return model, path


def as_safetensors(checkpoint, path):
    save_file(checkpoint["state_dict"], path)


FORMS = {
    "lightning": lambda checkpoint, path: torch.save(checkpoint, path),
    "state_dict": lambda checkpoint, path: torch.save(checkpoint["state_dict"], path),
    "safetensors": as_safetensors,
    "a script's dict": lambda checkpoint, path: torch.save({"epoch": 3, "model": checkpoint["state_dict"]}, path),
    "old torch format": lambda checkpoint, path: torch.save(checkpoint, path, _use_new_zipfile_serialization=False),
    "saved through DDP and compile": lambda checkpoint, path: torch.save(
        {f"_orig_mod.module.{key}": value for key, value in checkpoint["state_dict"].items()}, path
    ),
    "with Hydra's and argparse's hyperparameters": lambda checkpoint, path: torch.save(
        {
            **checkpoint,
            "hyper_parameters": OmegaConf.create({"model": {"sizes": [1, 2]}}),
            "args": argparse.Namespace(data=pathlib.Path("data")),
        },
        path,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_load_needs_only_the_file(form, trained, tmp_path):
    model, path = trained
    FORMS[form](torch.load(path, weights_only=True), tmp_path / "Ünïcode name.BIN")
    loaded = qat.load(Classifier(seed=1), tmp_path / "Ünïcode name.BIN")
    assert is_quantized(loaded)
    assert torch.equal(outputs(loaded), outputs(model))
    assert not differing(snapshot(loaded), snapshot(model))


def test_load_shares_nothing_with_a_state_dict_in_memory(trained):
    model, _ = trained
    before = snapshot(model)
    fit(qat.load(Classifier(seed=1), model.state_dict()), callback("a8w4"))
    assert not differing(before, snapshot(model))


def test_load_makes_the_model_what_the_checkpoint_is(trained):
    model = Classifier()
    fit(model, callback("a16w16"))
    assert simulation_of(qat.load(model, trained[1])).config.name == stored_config(trained[1]).name == "a8w4"
    assert torch.equal(outputs(model), outputs(trained[0]))
    assert simulation_of(qat.load(model, trained[1], quantized=False)) is None
    assert torch.equal(model.net[5].weight, trained[0].net[5].weight)
    assert stored_config(model.state_dict()) is None


def test_a_prepared_submodule_is_restored_too():
    images = dataset().tensors[0]
    model = nn.ModuleDict({"student": network(), "teacher": network()}).eval()
    qat.calibrate(qat.prepare(model["student"], "a4w4", images), [images])
    loaded = qat.load(nn.ModuleDict({"student": network(), "teacher": network()}).eval(), model.state_dict())
    assert simulation_of(loaded["teacher"]) is None
    assert torch.equal(loaded["student"](images), model["student"](images))


def test_without_strict_missing_weights_stay_as_they_are(trained):
    partial = {key: value for key, value in trained[0].state_dict().items() if key != "net.5.bias"}
    model = qat.load(Classifier(seed=1), partial, strict=False)
    assert torch.equal(model.net[5].bias, Classifier(seed=1).net[5].bias)
    assert is_quantized(model)


class MixinFirst(qat.QuantizedCheckpointMixin, Classifier):
    pass


class MixinLast(Classifier, qat.QuantizedCheckpointMixin):
    pass


@pytest.mark.parametrize("cls", [MixinFirst, MixinLast])
def test_the_mixin_makes_load_from_checkpoint_work(cls, trained, tmp_path):
    model, path = trained
    assert torch.equal(outputs(cls.load_from_checkpoint(path, weights_only=True)), outputs(model))
    predicted = trainer().predict(cls(seed=1), loader(16, seed=9), ckpt_path=path)
    assert torch.equal(torch.cat(predicted), outputs(model))
    fit(cls()).save_checkpoint(tmp_path / "float.ckpt")
    assert not is_quantized(cls.load_from_checkpoint(tmp_path / "float.ckpt"))


def test_without_the_mixin_load_from_checkpoint_fails_aloud(trained):
    with pytest.raises(RuntimeError, match=r"_qat\.plan"):
        Classifier.load_from_checkpoint(trained[1])


def edited(change):
    """Rewrites the stored `state_dict`."""

    def write(source, path):
        checkpoint = torch.load(source, weights_only=True)
        change(checkpoint["state_dict"])
        torch.save(checkpoint, path)

    return write


def edited_plan(change):
    def rewrite(stored):
        document = json.loads(stored["_qat.plan"].numpy().tobytes())
        change(document)
        stored["_qat.plan"] = torch.tensor(list(json.dumps(document).encode()), dtype=torch.uint8)

    return edited(rewrite)


def from_model(make):
    def write(source, path):
        model = Classifier()
        model.net = make()
        fit(model, callback("a8w4"), max_steps=1).save_checkpoint(path)

    return write


def inflate(document):
    weight = next(found["weight"] for found in document["plan"]["quantizers"] if found["weight"])
    weight["layout"]["view"][0] = 2**40


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def truncated_safetensors(source, path):
    as_safetensors(torch.load(source, weights_only=True), path)
    path.write_bytes(path.read_bytes()[:-100])


SCALE = "_qat.state.tables.0.scale"
BAD_FILES = {
    "missing": (lambda source, path: None, "does not exist"),
    "empty": (lambda source, path: path.touch(), "truncated"),
    "cut in half": (lambda source, path: path.write_bytes(source.read_bytes()[:9000]), "truncated"),
    "one byte short": (lambda source, path: path.write_bytes(source.read_bytes()[:-1]), "truncated"),
    "truncated safetensors": (truncated_safetensors, "truncated"),
    "text": (lambda source, path: path.write_text("<html>Not found</html>"), "no checkpoint"),
    "LFS pointer": (lambda source, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    "a folder": (lambda source, path: path.mkdir(), "folder"),
    "pickled code": (lambda source, path: torch.save({"state_dict": {}, "x": Payload()}, path), "could run code"),
    "newer format": (edited_plan(lambda document: document.update(version=99)), "version 99.*Upgrade"),
    "plan without sites": (edited_plan(lambda document: document["plan"].pop("sites")), "plan is damaged"),
    "plan with a wild index": (
        edited_plan(lambda document: document["plan"]["sites"][0].update(output=999)),
        "do not fit",
    ),
    "plan with huge shapes": (edited_plan(inflate), "more ranges than are stored"),
    "plan that names an import": (
        edited_plan(lambda document: document["config"]["weight"].update(observer="os.system")),
        "observer",
    ),
    "plan cut short": (edited(lambda stored: stored.update({"_qat.plan": stored["_qat.plan"][:99]})), "damaged"),
    "plan cast to half": (edited(lambda stored: stored.update({"_qat.plan": stored["_qat.plan"].half()})), "uint8"),
    "plan dropped": (edited(lambda stored: stored.pop("_qat.plan")), "no plan"),
    "ranges dropped": (edited(lambda stored: stored.pop(SCALE)), "do not fit"),
    "NaN range": (edited(lambda stored: stored[SCALE].fill_(torch.nan)), "not finite"),
    "wider model": (from_model(lambda: network(width=6)), r"another model.*net\.0\.weight"),
    "deeper model": (from_model(lambda: network().append(nn.Linear(2, 2))), r"another model.*net\.6"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_and_changes_nothing(kind, trained, tmp_path):
    write, message = BAD_FILES[kind]
    write(trained[1], path := tmp_path / "bad.ckpt")
    ways = [
        lambda model: qat.load(model, path),
        lambda model: trainer(callback("a8w4")).test(model, loader(), ckpt_path=path),
        lambda model: fit(model, callback("a8w4"), ckpt_path=path, max_epochs=2),
    ]
    for model in (Classifier(seed=1), qat.load(Classifier(), trained[1])):
        before, expected = snapshot(model), outputs(model)
        for way in ways:
            with pytest.raises(QatError, match=message):
                way(model)
            assert not differing(before, snapshot(model))
            assert torch.equal(outputs(model), expected)
    assert not os.path.exists("executed")


def test_the_plan_has_a_size_limit(trained, monkeypatch):
    model = qat.load(Classifier(), trained[1])
    monkeypatch.setattr(state, "MAX_PLAN_BYTES", 100)
    with pytest.raises(QatError, match="the limit is 100"):
        qat.load(Classifier(), trained[1])
    with pytest.raises(QatError, match="at most 100"):
        model.state_dict()


def test_load_takes_a_model_first(trained):
    for arguments in ((Classifier, trained[1]), (trained[1], Classifier())):
        with pytest.raises(QatError, match=r"qat.load\(MyModel"):
            qat.load(*arguments)


def test_a_file_without_weights(tmp_path):
    torch.save({"epoch": 3}, tmp_path / "nothing.pt")
    with pytest.raises(QatError, match="holds no weights"):
        qat.load(Classifier(), tmp_path / "nothing.pt")


def test_a_write_that_fails_half_way_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    finished, path = fit(Classifier(), callback()), tmp_path / "saved" / "last.ckpt"
    finished.save_checkpoint(path)
    before = path.read_bytes()

    def disk_full(checkpoint, filepath):
        pathlib.Path(filepath).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(L.fabric.plugins.io.torch_io, "_atomic_save", disk_full)
    with pytest.raises(OSError, match="No space"):
        finished.save_checkpoint(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
