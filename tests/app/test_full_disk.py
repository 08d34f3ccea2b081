"""A limit on the size of files, and /dev/full, stand in for a full disk."""

import errno
import pickle
import resource
import sys
from pathlib import Path

import pytest
import torch

import qat
from qat.files import atomic_path, naming_a_full_disk
from tests.app.own import STOPPABLE, fill_disk
from tests.app.running import TINY, assert_same_weights, ended, place_of, results_in, train, weights_in

RUN = (*TINY, STOPPABLE, "precision=float", "cache_dir=null")
LIMIT = resource.getrlimit(resource.RLIMIT_FSIZE)

needs_dev_full = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")


def ended_by_limit(*arguments, **options):
    """The limit holds for pytest's own files too, so it is lifted before pytest reports."""
    try:
        return ended(*arguments, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, LIMIT)


def assert_one_plain_error(capsys, *words):
    printed = capsys.readouterr()
    assert "Traceback" not in printed.out + printed.err
    (line,) = (line for line in printed.err.splitlines() if line.startswith("error: "))
    assert all(word in line for word in words), line


@pytest.mark.parametrize("write", [torch.save, lambda tensor, path: path.write_bytes(bytes(tensor.numel()))])
def test_a_file_that_does_not_fit_leaves_the_earlier_one(write):
    Path("file").write_text("earlier")
    try:
        fill_disk(None)
        with (
            pytest.raises(qat.QatError, match="Cannot write to file: File too large") as info,
            atomic_path("file") as at,
        ):
            write(torch.zeros(100_000), at)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, LIMIT)
    assert isinstance(info.value, OSError) and info.value.errno == errno.EFBIG
    assert str(pickle.loads(pickle.dumps(info.value))) == str(info.value)
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_the_first_file_is_named_although_the_log_then_fails_too():
    with pytest.raises(qat.QatError, match="Cannot write to first: No space"), naming_a_full_disk(Path("folder")):
        try:
            with naming_a_full_disk(Path("first")):
                raise OSError(errno.ENOSPC, "")
        finally:
            raise OSError(errno.ENOSPC, "")


def test_another_error_stays_what_it_is():
    with pytest.raises(ZeroDivisionError), atomic_path("file") as scratch:
        scratch.write_text("half")
        scratch.write_text(str(1 / 0))
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_last_checkpoint_stays_and_resumes(capsys):
    assert ended_by_limit(*RUN, "hydra.run.dir=run", at="float 5 fill") == 2
    assert_one_plain_error(capsys, "run/checkpoints", "File too large", "ulimit -f")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.ckpt"]
    assert place_of("run") == ("float", 4)
    train("from_run=run", folder="resumed")
    train(*RUN, folder="whole")
    assert_same_weights(weights_in("whole", "float"), weights_in("resumed", "float"))


def test_a_sweep_ends_there(capsys):
    assert ended_by_limit("-m", *RUN, "seed=0,1", "hydra.sweep.dir=sweep", at="float 5 fill") == 2
    assert_one_plain_error(capsys, "sweep/0", "File too large")
    assert place_of("sweep/0") == ("float", 4) and not Path("sweep/1").exists()


def test_before_the_run_has_begun(capsys):
    fill_disk(None)
    assert ended_by_limit(*RUN, "hydra.run.dir=run") == 2
    assert_one_plain_error(capsys, "run: File too large")


@needs_dev_full
def test_in_the_log(capsys):
    Path("run").mkdir()
    Path("run/train.log").symlink_to("/dev/full")
    assert ended(*RUN, "hydra.run.dir=run") == 2
    assert_one_plain_error(capsys, "run: No space left on device")


@needs_dev_full
@pytest.mark.parametrize("writer", ["qat.report", "qat.app.exporting.write"])
def test_a_report_or_export_that_has_no_room_fails_the_run(capsys, monkeypatch, writer):
    """Their other failures are only noted."""
    monkeypatch.setattr(writer, lambda *_, **__: Path("/dev/full").write_text("x"))
    assert ended(*RUN, "float.epochs=0", "export=auto", "hydra.run.dir=run") == 2
    assert_one_plain_error(capsys, "No space left on device")
    assert not results_in("run")["complete"]
