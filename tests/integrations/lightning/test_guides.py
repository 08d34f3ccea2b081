"""The examples of docs/callback.md and docs/checkpoints.md run, in the order in which they stand."""

import re
from pathlib import Path

import pytest
import torch

from qat.simulation.core import simulation_of

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.slow
def test_the_examples_run():
    names = {"__name__": __name__}
    for page in ("callback.md", "checkpoints.md"):
        for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(code, page, "exec"), names)
    assert simulation_of(names["net"]).quantizers.calibrated
    assert simulation_of(names["four_bit"]).config.name == "a8w4"
    assert Path("classifier.onnx").stat().st_size > 0
    with torch.no_grad():
        assert torch.equal(*(names[name].eval().net(names["images"]) for name in ("loaded", "mixed_in")))
