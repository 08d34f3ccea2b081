import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.app.running import ROOT, SHORT

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_git_install_runs_from_any_folder(tmp_path):
    """pip builds the wheel from a clone and installs it, so this covers the wheel too."""
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("qat", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, f"git+{source.as_uri()}")
    shutil.rmtree(source)

    elsewhere = tmp_path / "my project"
    elsewhere.mkdir()
    # The user's module lies in the working folder, and tells which copy of the package runs.
    (elsewhere / "mine.py").write_text(
        "import qat, torch\n"
        "def net(num_classes):\n"
        "    print('running', qat.__file__)\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes))\n"
    )
    arguments = ("precision=a16w8", "model._target_=mine.net", *SHORT)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT / "tests/startup")])}
    printed = run(site / "bin/qat-train", *arguments, cwd=elsewhere, env=environment)
    assert f"running {site}" in printed
    (results,) = elsewhere.glob("outputs/*/*/results.json")
    assert json.loads(results.read_text())["precision"] == "a16w8"


def test_the_wheel_holds_every_config(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    shipped = {Path(name) for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".yaml")}
    assert shipped == {"qat" / path.relative_to(ROOT) for path in (ROOT / "conf").rglob("*.yaml")}
