import pytest

import qat
from qat.checkpoint import stored_config
from tests.app.running import TINY, refused, train, weights_in


@pytest.mark.slow
def test_the_calibrated_row_keeps_the_bound_and_the_run_goes_on_from_what_was_found():
    results = train(*TINY, "precision=a3w2", "search.max_loss=0.1", "qat.epochs=0")
    loss = results["stages"]["calibrated"]["val"]["mse"] - results["stages"]["float"]["val"]["mse"]
    assert loss <= 0.1 and results["precision"] == "a3w2-widened"
    found = qat.get_config(f"run/{results['files']['precision']}")
    assert found.rules[-1].tensor

    assert train("from_run=run", "qat.epochs=1", folder="again")["final"] == "qat"
    assert stored_config(weights_in("again")) == found


def test_several_devices_are_refused_before_any_training(capsys):
    assert "precision.yaml" in refused(capsys, *TINY, "search.max_loss=0.01", "trainer=ddp")
