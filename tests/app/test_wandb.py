"""The real W&B client, offline. What it would upload is read back from its own log."""

import json
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from qat.cli import main
from tests.app.running import TINY, results_in


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield
    wandb.teardown()


def records(folder):
    """A .wandb file is a LevelDB log: 32 kB blocks of chunks, each with a checksum, a length and a type."""
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    content, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_sweep_is_one_group_with_config_metrics_ranges_and_report():
    logged = ("logger=wandb", "logger.offline=true", "trainer.log_every_n_steps=2")
    main(["-m", *TINY, *logged, "precision=a8w8,a8w4", "hydra.sweep.dir=sweeps/mine"])
    wandb.teardown()

    runs = []
    for job, precision in enumerate(["a8w8", "a8w4"]):
        found = list(records(f"sweeps/mine/{job}"))
        runs += [record.run for record in found if record.HasField("run")][:1]
        config = as_dict(item for record in found for item in record.config.update)
        history = as_dict(item for record in found for item in record.history.item)
        assert config["precision"]["name"] == precision
        assert history["results/final/val/mse"] == results_in(f"sweeps/mine/{job}")["stages"]["qat"]["val"]["mse"]
        assert "qat-val_mse" in history
        assert any(key.startswith("qat-qat/") for key in history)
        media = Path(f"sweeps/mine/{job}/wandb").glob("offline-run-*/files/media/*")
        assert {"table", "html"} <= {folder.name for folder in media}
    assert [run.run_group for run in runs] == ["sweeps-mine"] * 2
    assert runs[0].run_id != runs[1].run_id
