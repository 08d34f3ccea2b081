"""No two runs write to one folder."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from filelock import FileLock

from qat.cli import main
from tests.app.running import TINY, ended, refused, results_in

UNTRAINED = (*TINY, "float.epochs=0", "precision=float")


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2026, 1, 2, 3, 4, 5)

    monkeypatch.setattr("hydra.core.utils.datetime", Clock)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.slow
def test_runs_of_one_second_each_get_a_folder():
    for seed in range(3):
        main([*UNTRAINED, f"seed={seed}"])
    folders = names_in("outputs/2026-01-02")
    assert folders == ["03-04-05", "03-04-05-2", "03-04-05-3"]
    for seed, name in enumerate(folders):
        folder = Path("outputs/2026-01-02", name)
        assert results_in(folder)["seed"] == seed
        assert f"seed={seed}" in (folder / ".hydra/overrides.yaml").read_text()
        assert (folder / "train.log").read_text().count("Measuring") == 1


@pytest.mark.slow
def test_so_do_sweeps_with_all_their_jobs():
    main(["-m", *UNTRAINED, "seed=0"])
    main(["-m", *UNTRAINED, "seed=1,2"])
    found = Path("multirun/2026-01-02").glob("*/*/results.json")
    seeds = {"/".join(path.parts[2:4]): json.loads(path.read_text())["seed"] for path in found}
    assert seeds == {"03-04-05/0": 0, "03-04-05-2/0": 1, "03-04-05-2/1": 2}
    assert Path("multirun/2026-01-02/03-04-05-2/summary.csv").read_text(encoding="utf-8").endswith(",0 1\n")


def test_a_rank_that_starts_first_leaves_the_name_to_rank_0(monkeypatch):
    for rank in ("1", "0"):
        monkeypatch.setenv("RANK", rank)
        assert ended("seed=-1") == 2
    assert names_in("outputs/2026-01-02") == ["03-04-05", "03-04-05-rank1"]


def test_a_named_folder_is_refused_while_it_is_in_use(capsys):
    Path("refused").mkdir()
    with FileLock("refused/.lock"):
        assert "Another run is writing to" in refused(capsys, *UNTRAINED)
        assert ended("-m", *UNTRAINED, "hydra.sweep.dir=refused") == 2
        assert names_in("refused") == [".lock"]
    for seed in (0, 1):
        main([*UNTRAINED, f"seed={seed}", "hydra.run.dir=refused"])
        assert results_in("refused")["seed"] == seed


def test_a_folder_that_cannot_be_made_is_named(capsys):
    Path("outputs").symlink_to("an unmounted disk")
    assert ended(*UNTRAINED) == 2
    assert capsys.readouterr().err.startswith(f"error: Cannot write to {Path.cwd()}/outputs/2026-01-02/03-04-05: ")
