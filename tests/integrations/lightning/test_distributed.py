"""Two real processes over gloo on loopback. `ranks.py` is what they run."""

import os
import pickle
import shutil
import socket
import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch.utils.data import DataLoader

import qat
from qat.errors import QatError
from tests.integrations.lightning.ranks import KINDS, SYNCHRONIZED, Deep, Normalized, Plain
from tests.integrations.lightning.support import (
    Classifier,
    callback,
    differing,
    fit,
    is_quantized,
    loader,
    outputs,
    ranges,
    snapshot,
    trainer,
)
from tests.integrations.lightning.test_checkpoint import Payload

pytestmark = pytest.mark.slow

ENGINES = ["ddp", "fsdp", "fsdp folder"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Launch:
    def __init__(self, folder, *cases):
        self.folder = folder
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {**os.environ, **LOOPBACK, "MASTER_PORT": str(port)}
        command = [sys.executable, "-m", "tests.integrations.lightning.ranks", str(folder), *cases]
        ranks = [subprocess.Popen(command, cwd=folder, env={**shared, "LOCAL_RANK": str(rank)}) for rank in (0, 1)]
        try:
            assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()

    def __getitem__(self, case):
        results = [torch.load(self.folder / f"{case}.{rank}.pt", weights_only=True) for rank in (0, 1)]
        for result in results:
            assert not isinstance(result, str), result
        return results


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    cases = ["uneven_data", "against_one_process", "branches", "manual_optimization", "collectives", "checkpoints"]
    cases += ["sharded_against_replicated", "refusals", "plain_loop", "synchronized_batchnorm"]
    cases += ["sharding_after_calibration", "distillation", "distillation_of_a_model_sharded_later"]
    return Launch(tmp_path_factory.mktemp("ranks"), *cases)


def joined(*loaders):
    """One process's view of what the ranks load."""
    batches = [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*loaders, strict=True)]
    return DataLoader(batches, batch_size=None)


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_with_uneven_data_end_with_the_same_weights_and_ranges(launch, kind):
    first, second = (found[kind] for found in launch["uneven_data"])
    assert not differing(first["state"], second["state"])
    assert not differing(first["ranges"], second["ranges"])
    largest = loader(gain=100.0).dataset.tensors[0].abs().max()
    scale, _ = next(iter(first["ranges"].values()))
    assert 255 * scale > largest, "rank 0's input range covers rank 1's data"


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_find_the_ranges_of_one_process_on_both_their_batches(launch, kind):
    model = Plain()
    quantize = callback("a8w8", *KINDS[kind], "schedule.freeze_ranges=null")
    fit(model, quantize, train=joined(loader(), loader(seed=1)), max_steps=3)
    torch.testing.assert_close(launch["against_one_process"][0][kind], ranges(model), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_on_different_branches_neither_hang_nor_diverge(launch, kind):
    first, second = (found[kind] for found in launch["branches"])
    assert not differing(first["state"], second["state"])
    assert all(any(side in name for name in first["ranges"]) for side in ("left", "right"))
    assert any("late" in message and "float" in message for message in second["warnings"])


@pytest.mark.parametrize("case", ["manual_optimization", "plain_loop"])
def test_other_loops_end_the_same_on_both_ranks(launch, case):
    first, second = launch[case]
    assert "_qat.plan" in first
    assert not differing(first, second)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["histogram", "learned"])
def test_the_collectives_of_a_step_do_not_grow_with_the_model(launch, engine, kind):
    counts, _ = launch["collectives"]
    assert 1 <= counts[engine, kind, 1] == counts[engine, kind, 4] <= 4


@pytest.mark.parametrize("engine", ENGINES)
def test_resuming_on_two_ranks_is_bit_identical(launch, engine):
    first, second = (found[engine] for found in launch["checkpoints"])
    assert not differing(first["state"], second["state"])
    for step in (1, 4):
        assert not differing(first["state"], first[step]), step
    assert torch.equal(first["tested"], first["outputs"])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_from_two_ranks_loads_on_one(launch, engine):
    found, path = launch["checkpoints"][0][engine], launch.folder / engine / "step=9.ckpt"
    assert not list(path.parent.glob(".partial*"))
    loaded, tested, trained = qat.load(Deep(seed=1), path.with_name("again.ckpt")), Deep(seed=1), Deep(seed=1)
    trainer(callback()).test(tested, loader(), ckpt_path=path, verbose=False)
    for model in (loaded, tested):
        assert not differing(ranges(model), found["ranges"])
        assert torch.equal(outputs(model), found["outputs"])
    finished = fit(trained, callback(), ckpt_path=path, max_steps=11)
    assert {state["step"].item() for state in finished.optimizers[0].state.values()} == {11}
    assert all(state["exp_avg"].shape == weight.shape for weight, state in finished.optimizers[0].state.items())


def test_sharding_changes_no_range(launch):
    found, _ = launch["sharded_against_replicated"]
    torch.testing.assert_close(found["fsdp"], found["ddp"])


@pytest.mark.parametrize("state", ["sharded", "whole again"])
def test_sharding_and_unsharding_leave_learned_scales_alone(launch, state):
    for found in launch["sharding_after_calibration"]:
        assert (found[state] - 1).abs().max() < 0.05


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("alone", [False, True])
def test_distillation_under_fsdp_shards_its_teacher_and_trains_and_resumes_as_under_ddp(launch, engine, alone):
    found = launch["distillation"][0]
    sharded, replicated = found[engine, alone], found["ddp", alone]
    assert sharded["sharded"] == len(list(Deep(3).parameters()))
    assert not differing(sharded["state"], sharded["resumed"])
    teacher = [key for key in sharded["state"] if "teacher" in key]
    assert teacher and not set(teacher) & set(differing(sharded["state"], replicated["state"]))
    start = dict(Deep(3).named_parameters())
    moves = [torch.cat([(each["state"][k] - start[k]).flatten() for k in start]) for each in (sharded, replicated)]
    assert (moves[0] - moves[1]).norm() < 0.03 * moves[1].norm()


def test_the_teacher_follows_a_model_that_is_sharded_after_calibration(launch):
    for losses, sharded in launch["distillation_of_a_model_sharded_later"]:
        assert sharded == len(list(Deep(3).parameters()))
        torch.testing.assert_close(*zip(*losses, strict=True))


def test_what_fsdp_cannot_do_is_refused_by_name(launch):
    for found in launch["refusals"]:
        assert "ModelParallelStrategy with tensor parallelism" in found["tensor parallel"]
        assert "requantize=True" in found["precision"]
        assert "methods.compensate=false" in found["compensation"]
        assert "another model" in found["model"]


@pytest.mark.parametrize("damage", ["pickled code", "a truncated shard"])
def test_a_bad_sharded_checkpoint(launch, damage, tmp_path):
    folder = shutil.copytree(launch.folder / "fsdp folder" / "step=9.ckpt", tmp_path / "copy.ckpt")
    if damage == "pickled code":
        (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    else:
        (folder / "__1_0.distcp").write_bytes(b"")
    model = Deep()
    before = snapshot(model)
    with pytest.raises(QatError, match="truncated or damaged"):
        qat.load(model, folder)
    assert not differing(before, snapshot(model))
    assert not os.path.exists("executed")


def test_after_ddp_spawn_the_main_process_has_the_quantized_model(monkeypatch):
    for name, value in {**LOOPBACK, "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    del os.environ["MASTER_PORT"]  # Lightning picks a free one, and sets this; monkeypatch takes it out again
    model, saver = Classifier(), ModelCheckpoint()
    fit(model, callback(), saver, strategy="ddp_spawn", devices=2)
    assert is_quantized(model)
    assert torch.equal(outputs(model), outputs(qat.load(Classifier(seed=1), saver.best_model_path)))


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def synchronized(request, tmp_path_factory):
    if request.param == "cpu":
        return request.getfixturevalue("launch")["synchronized_batchnorm"]
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    case = "synchronized_batchnorm_on_a_gpu"
    return Launch(tmp_path_factory.mktemp("gpu"), case)[case]


@pytest.mark.parametrize("kind", SYNCHRONIZED)
def test_syncbatchnorm_is_folded_resumes_and_loads_as_batchnorm(synchronized, kind):
    first, second = (found[kind] for found in synchronized)
    assert (first["modules"], first["folded"]) == (["SyncBatchNorm"], ["net.0.weight"])
    assert not differing(first["state"], second["state"])
    tolerance = {"rtol": 0, "atol": 0} if first["device"] == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(first["resumed"], first["state"], **tolerance)
    assert torch.equal(first["outputs"], outputs(qat.load(Classifier(), first["state"])))


@pytest.mark.parametrize("kind", SYNCHRONIZED)
def test_syncbatchnorm_trains_as_one_process_does_on_both_batches(launch, kind):
    model = Normalized()
    both = joined(loader(16), loader(16, seed=1, gain=2))
    fit(model, callback("a8w8", *SYNCHRONIZED[kind]), train=both, val=loader(16), max_epochs=2)
    found = launch["synchronized_batchnorm"][0][kind]
    torch.testing.assert_close(found["ranges"], ranges(model), rtol=1e-3, atol=0)
    floats = model.net.state_dict(prefix="net.")
    torch.testing.assert_close({key: found["state"][key] for key in floats}, floats, rtol=1e-3, atol=1e-4)


def test_swapping_batchnorm_for_syncbatchnorm_and_back(tmp_path):
    class Swaps(L.Callback):
        """What `sync_batchnorm=True` does. DDP itself refuses the result on a CPU."""

        def on_fit_start(self, trainer, module):
            TorchSyncBatchNorm().apply(module)

        def on_fit_end(self, trainer, module):
            TorchSyncBatchNorm().revert(module)

    plain, swapped, resumed = Classifier(), Classifier(), Classifier()
    options = {"val": loader(8), "max_epochs": 2}
    fit(plain, callback(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), **options)
    fit(swapped, Swaps(), callback(), **options)
    fit(resumed, Swaps(), callback(), ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    for model in (swapped, resumed, qat.load(Classifier(), swapped.state_dict())):
        assert not differing(ranges(model), ranges(plain))
        assert torch.equal(outputs(model), outputs(plain))
