import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_program_written_against_the_release_runs(tmp_path):
    # In a process of its own, since it registers an op, an observer and a backend.
    program = Path(__file__).with_name("program.py")
    done = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
