import subprocess
import sys

import pytest
import torch
from torch import nn

import qat


def test_a_batch_with_labels_points_to_forward():
    x, labels = torch.randn(4, 4), torch.zeros(4)
    model = qat.prepare(nn.Linear(4, 4), "a8w8", x)
    with pytest.raises(TypeError, match="forward=lambda batch"):
        qat.calibrate(model, [(x, labels)])
    with pytest.raises(qat.QatError, match="no batches"):
        qat.calibrate(model, iter([]))
    with pytest.raises(qat.QatError, match="not prepared"):
        qat.step(nn.Linear(4, 4))


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    heavy = {"hydra", "lightning", "matplotlib", "numba", "onnx", "onnxruntime", "triton", "wandb"}
    code = f"import sys, qat; print(*sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == []
