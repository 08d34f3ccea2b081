import csv
import json
import shutil
import statistics
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from joblib.externals.loky import get_reusable_executor
from PIL import Image

from qat.app import arguments
from qat.app.sweep_summary import summarize
from qat.cli import main
from qat.config import get_config
from tests.app.own import STOPPABLE, fits
from tests.app.running import ROOT, TINY, assert_same_weights, results_in, train, weights_in

pytestmark = pytest.mark.slow

FLOAT_LR = 0.02


def sweep(*overrides, folder="sweep"):
    main(["-m", *TINY, *overrides, f"hydra.sweep.dir={folder}"])
    return summary_in(folder)


def summary_in(folder):
    with Path(folder, "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["settings"]: row for row in csv.DictReader(file)}


def float_fits():
    """Calibration is a fit at the float rate too, and each quantized job has one."""
    rates = [rate for rate, _ in fits()]
    return 2 * rates.count(FLOAT_LR) - len(rates)


def test_a_sweep_trains_float_once_per_seed_and_is_skipped_the_second_time(capsys):
    rows = sweep("precision=A16W8,a3w3", "seed=0,1")
    assert float_fits() == 2
    assert list(rows) == ["a16w8", "a3w3"]
    errors = [results_in(f"sweep/{job}")["stages"]["qat"]["test"]["mse"] for job in (2, 3)]
    assert float(rows["a3w3"]["qat_test"]) == pytest.approx(statistics.mean(errors))
    assert float(rows["a3w3"]["qat_test_std"]) == pytest.approx(abs(errors[0] - errors[1]) / 2**0.5)
    assert "±" in capsys.readouterr().out
    assert Image.open("sweep/summary.png").width > 600

    Path("fits.txt").unlink()
    assert sweep("precision=A16W8,a3w3", "seed=0,1", folder="again") == rows
    assert not Path("fits.txt").exists()

    train(*TINY, "precision=a3w3", "seed=1", "cache_dir=null", folder="alone")
    assert_same_weights(weights_in("alone"), weights_in("again/3"))


def test_a_failed_job_loses_no_other_and_is_resumed(capsys, monkeypatch):
    overrides = (STOPPABLE, "qat.epochs=2,1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setenv("STOP_AT", "qat 6 raise")
        sweep(*overrides)
    assert exit_info.value.code == 1
    assert "failed: sweep/0 (qat.epochs=2): Interruption" in capsys.readouterr().out
    assert list(summary_in("sweep")) == ["qat.epochs=1"]

    Path("fits.txt").unlink()
    assert list(sweep(*overrides)) == ["qat.epochs=2", "qat.epochs=1"]
    assert fits() == [(FLOAT_LR / 10, 1)]


def test_the_float_model_is_keyed_by_all_that_affects_it():
    source = (ROOT / "tests/app/own.py").read_text()
    Path("my_task.py").write_text(source + "import my_helper\n")
    Path("my_helper.py").write_text("")
    Path("rows.txt").write_text("1")
    base = (*TINY, "model._target_=my_task.Regressor", "data.source=rows.txt", "precision=float", "float.epochs=1")

    def trains(*changes):
        Path("fits.txt").write_text("")
        train(*base, *changes)
        return bool(fits())

    try:
        assert trains()
        assert not trains("qat.epochs=9", "logger=none")
        for change in ("float.lr=0.1", "model.hidden=8", "trainer.gradient_clip_val=0.1"):
            assert trains(change), change
        for file in ("rows.txt", "my_helper.py"):
            Path(file).write_text("22")
            assert trains(), file
        for file in Path("outputs/cache").glob("*.ckpt"):
            file.unlink()
            file.write_text("damaged")
        assert trains()
    finally:
        del sys.modules["my_task"], sys.modules["my_helper"]


def test_parallel_jobs_share_one_float_training():
    try:
        rows = sweep("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "precision=a8w8,a8w4")
    finally:
        get_reusable_executor(reuse=True).shutdown()
    assert list(rows) == ["a8w8", "a8w4"]
    assert float_fits() == 1


def test_submitit_in_its_local_mode():
    (row,) = sweep("hydra/launcher=submitit_local", "precision=a5w3").values()
    assert row["precision"] == "a5w3"
    assert float(row["qat_test"]) == results_in("sweep/0")["stages"]["qat"]["test"]["mse"]
    assert list(Path("sweep/.submitit").iterdir())


def test_optuna_chooses_by_the_validation_metric():
    sweep("experiment=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.direction=minimize")
    errors = [results_in(f"sweep/{job}")["stages"]["qat"]["val"]["mse"] for job in range(3)]
    assert len(set(errors)) == 3
    assert yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"] == min(errors)


def test_one_job_of_an_experiment_can_be_picked_up_alone():
    assert list(sweep("experiment=calibration", "precision=a8w4")) == ["mode=calibrate", "mode=qat"]
    assert train("from_run=sweep/0")["stages"] == results_in("sweep/0")["stages"]


@pytest.mark.parametrize("name", ["precisions", "observers", "granularity", "calibration", "targets"])
def test_every_job_of_a_ready_sweep_is_valid_and_distinct(name):
    params = yaml.safe_load((ROOT / f"conf/experiment/{name}.yaml").read_text())["hydra"]["sweeper"]["params"]
    axes = [[f"{key}={value}" for value in values.split(",")] for key, values in params.items()]
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        composed = [compose("config", [f"experiment={name}", *job]) for job in product(*axes)]
    configs = [json.dumps(get_config(cfg.precision, target=cfg.target).to_dict()) for cfg in composed]
    assert len(set(configs)) == len(configs) > 1


def test_the_wandb_sweep_file_gives_a_valid_command():
    described = yaml.safe_load((ROOT / "experiments/wandb_sweep.yaml").read_text())
    drawn = [f"{key}={choices.get('max') or choices['values'][-1]}" for key, choices in described["parameters"].items()]
    fixed = [word for word in described["command"] if "=" in word]
    overrides = arguments.rewrite([*fixed, *drawn])
    assert not any(item.is_sweep_override() for item in OverridesParser.create().parse_overrides(overrides))
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        cfg = compose("config", overrides)
    assert get_config(cfg.precision).enabled
    assert cfg.logger._target_.endswith("WandbLogger")


def fake_job(number, label, size, val, mode):
    folder = Path("sweep", str(number))
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".hydra/overrides.yaml").write_text(yaml.safe_dump([f"precision={label}"]))
    # The test figures rank the other way round, and must not count.
    stage = {"val": {"score": val}, "test": {"score": -val}, "size_bytes": size}
    results = {"precision": label, "target": "onnx", "metric": {"name": "score", "mode": mode}, "final": "qat"}
    (folder / "results.json").write_text(json.dumps({**results, "stages": {"qat": stage}}))


@pytest.mark.parametrize(("mode", "best"), [("max", {"small", "large"}), ("min", {"small-low", "middle"})])
def test_the_best_trade_offs_are_the_pareto_front_on_validation(mode, best):
    jobs = [("small", 10, 5.0), ("small-low", 10, 4.0), ("middle", 20, 3.0), ("large", 30, 9.0), ("huge", 40, 9.0)]
    for number, job in enumerate(jobs):
        fake_job(number, *job, mode)
    summarize(Path("sweep"))
    assert {label for label, row in summary_in("sweep").items() if row["best_tradeoff"] == "True"} == best


def test_names_stay_text_in_the_csv_and_the_plot():
    fake_job(0, '=SUM(1,"2")', 10, 1.0, "max")
    fake_job(1, r"$\broken{$", 20, 2.0, "max")
    fake_job(2, "killed", 20, 2.0, "max")
    shutil.move("sweep/2/results.json", "elsewhere.json")
    text, failed = summarize(Path("sweep"))
    assert list(summary_in("sweep")) == ['\'=SUM(1,"2")', r"$\broken{$"]
    assert failed == 1 and "(killed): it did not finish" in text
