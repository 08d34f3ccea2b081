import pytest
import torch

from tests.app.running import SHORT, TINY, train
from tests.backends.oracle import needs_gpu


@needs_gpu
@pytest.mark.parametrize(
    ("arguments", "is_captured"), [(SHORT, True), ((*SHORT, "capture=false"), False), (TINY, False)]
)
def test_only_built_in_models_are_captured_by_default(monkeypatch, arguments, is_captured):
    torch.cuda.reset_peak_memory_stats()  # or an earlier test's peak is taken for the size of a pass
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    train(
        *(argument for argument in arguments if "accelerator" not in argument and "qat." not in argument),
        "qat.steps=12",
    )
    assert bool(seen) == is_captured
