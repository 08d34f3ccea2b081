import csv
import json
import math
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import yaml
from safetensors.torch import save_file
from torch.nn.utils import parametrizations, prune

import qat
from qat.app.measuring import stored_size
from qat.app.scores import Headline
from qat.cli import main
from qat.tasks.classification import Classifier
from qat.tasks.data import Digits
from qat.tasks.lora import add_lora
from qat.tasks.models import DepthwiseNet, WideDepthwiseNet
from tests.app.own import fits
from tests.app.running import SHORT, TINY, assert_same_weights, refused, results_in, train, weights_in


def accuracy(results, stage):
    return results["stages"][stage]["test"]["accuracy"]


def digits_test_split():
    data = Digits(batch_size=1000)
    data.setup("test")
    return next(iter(data.test_dataloader()))


@pytest.mark.slow
def test_the_default_run_and_the_five_precisions(capsys):
    main([])
    printed = capsys.readouterr().out
    (folder,) = Path("outputs").glob("2*/*")
    results = results_in(folder)
    assert accuracy(results, "float") > 0.96
    assert accuracy(results, "qat") >= accuracy(results, "float") - 0.01
    assert results["complete"]

    # The table's figures, measured again without the pipeline.
    images, labels = digits_test_split()
    module = qat.load(Classifier(WideDepthwiseNet(image_size=8), 10), folder / "checkpoints/qat.ckpt").eval()
    assert (module(images).argmax(1) == labels).float().mean() == pytest.approx(accuracy(results, "qat"), abs=0.003)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    assert (logits.argmax(1) == labels.numpy()).mean() == pytest.approx(accuracy(results, "exported"))
    assert accuracy(results, "exported") == pytest.approx(accuracy(results, "qat"), abs=0.005)
    assert results["stages"]["exported"]["size_bytes"] == (folder / "model.onnx").stat().st_size
    assert results["stages"]["float"]["size_bytes"] == 4 * sum(map(torch.numel, module.parameters()))

    rows = {line.split("  ")[0]: line for line in printed.splitlines()}
    for title, stage in {
        "float": "float",
        "calibrated": "calibrated",
        "QAT": "qat",
        "ONNX Runtime": "exported",
    }.items():
        assert f"{100 * accuracy(results, stage):.2f}%" in rows[title]
    assert rows["ONNX Runtime"].endswith(f" {results['stages']['exported']['relative_time']:.2f}")
    assert f"{100 * (accuracy(results, 'qat') - accuracy(results, 'float')):+.2f}" in rows["QAT"]
    assert results["stages"]["exported"]["size_bytes"] < 0.4 * results["stages"]["float"]["size_bytes"]
    assert results["stages"]["exported"]["sqnr_db"] == pytest.approx(results["stages"]["qat"]["sqnr_db"], abs=0.5)
    assert results["backend"] in rows["backend"]
    assert "epoch 15/15" in printed
    assert "network.stem.0" in (folder / results["files"]["report"]).read_text()

    with (folder / "logs/qat/metrics.csv").open() as file:
        columns = next(csv.reader(file))
    assert "val/accuracy" in columns and any(column.startswith("qat/") for column in columns)
    record = json.loads((folder / "run.json").read_text())
    assert record["seed"] == 0 and record["versions"]["torch"] in torch.__version__
    assert qat.get_config(yaml.safe_load((folder / "config.yaml").read_text())["precision"]) == qat.get_config("a8w8")

    sizes = {"a8w8": results["stages"]["qat"]["size_bytes"]}
    for precision, allowed in {"a16w8": 0.01, "a16w16": 0.01, "a16w4": 0.03, "a8w4": 0.03}.items():
        other = train(f"precision={precision}", "qat.epochs=1", "export=null", "report_batches=1", folder=precision)
        assert other["stages"]["float"] == results["stages"]["float"]
        assert accuracy(other, "qat") >= accuracy(other, "float") - allowed
        sizes[precision] = other["stages"]["qat"]["size_bytes"]
    assert sizes["a8w4"] < sizes["a8w8"] < sizes["a16w16"] < results["stages"]["float"]["size_bytes"]


@pytest.mark.slow
def test_an_own_lightning_module_without_forward():
    results = train(*TINY, "model.hidden=8", "precision=a8w4", "export=auto")
    assert results["metric"] == {"name": "mse", "mode": "min"}
    assert [rate for rate, _ in fits()] == [0.02, 0.02, 0.002]
    stages = results["stages"]
    assert stages["exported"]["test"]["mse"] == pytest.approx(stages["qat"]["test"]["mse"], rel=0.02)
    # 40 weights of 4 bits; 9 channels with a float32 scale; 9 float32 biases.
    assert stages["qat"]["size_bytes"] == math.ceil((40 * 4 + 9 * 32 + 9 * 32) / 8)


@pytest.mark.parametrize(
    ("logged", "name", "mode"),
    [
        (["loss", "top1_acc"], "top1_acc", "max"),
        (["loss", "perplexity"], "perplexity", "min"),
        (["loss", "f1"], "f1", "max"),
        (["loss"], "loss", "min"),
        (["kl", "recon_loss", "loss"], "loss", "min"),
        (["lr", "dice_loss", "mIoU"], "mIoU", "max"),
        (["mae"], "mae", "min"),
        (["power"], "power", "max"),
    ],
)
def test_the_headline_metric(logged, name, mode):
    assert Headline.choose({"name": None, "mode": None}, logged) == Headline(name, mode)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda layer: None, id="plain"),
        pytest.param(lambda layer: add_lora(layer, 2), id="LoRA"),
        pytest.param(lambda layer: prune.l1_unstructured(layer, "weight", 0.5), id="pruning"),
        pytest.param(parametrizations.weight_norm, id="weight norm"),
        pytest.param(torch.nn.utils.weight_norm, id="weight norm by hook"),
        pytest.param(parametrizations.spectral_norm, id="spectral norm"),
    ],
)
def test_a_computed_weight_counts_once_at_its_bit_width(change, calls):
    layer = torch.nn.Linear(8, 8)
    change(layer)
    model = qat.prepare(torch.nn.Sequential(*[layer] * calls), "a8w4", torch.randn(2, 8))
    assert stored_size(model) == (64 * 4 + 8 * 32 + 8 * 32) / 8


@pytest.mark.slow
def test_a_precision_file_keeps_its_target_and_takes_overrides():
    Path("my chip.yaml").write_text("base: a8w8\ntarget: arm\nmode: calibrate\n")
    results = train(*TINY, "precision=my chip.yaml", "precision.weight.bits=4")
    assert (results["target"], list(results["stages"])) == ("arm", ["float", "calibrated"])
    assert qat.checkpoint.stored_config("run/checkpoints/calibrated.ckpt").weight.qmax == 7
    assert train(*TINY, "precision=my chip.yaml", "target=xnnpack", folder="other")["target"] == "xnnpack"


@pytest.mark.slow
def test_a_bit_budget_leaves_a_precision_file_that_gives_the_same_model():
    results = train(*TINY, "precision=a8w4", "precision.methods.average_bits=5")
    assert train(*TINY, "precision=run/precision.yaml", folder="again")["stages"] == results["stages"]
    assert train("from_run=run", folder="resumed")["stages"] == results["stages"]


@pytest.mark.parametrize("start", ["0.5", "'1 epochs'"])
def test_the_calibrated_row_has_no_warm_up(start):
    train(*TINY, f"precision.schedule.start={start}")
    floats, calibrated = (weights_in("run", phase) for phase in ("float", "calibrated"))
    assert "_qat.plan" in calibrated
    assert_same_weights({key: calibrated[key] for key in floats}, floats)


def test_the_trainers_own_limits_hold_for_both_phases():
    train(*TINY, "trainer.max_steps=3")
    steps = [torch.load(f"run/checkpoints/{phase}.ckpt")["global_step"] for phase in ("float", "qat")]
    assert steps == [3, 3]


@pytest.mark.parametrize("kind", ["network state_dict", "safetensors", "lightning"])
def test_starting_from_a_float_checkpoint(kind):
    network = DepthwiseNet(image_size=8)
    expected = {f"network.{key}": value for key, value in network.state_dict().items()}
    if kind == "safetensors":
        save_file(network.state_dict(), "weights")
    else:
        torch.save({"state_dict": expected, "epoch": 3} if kind == "lightning" else network.state_dict(), "weights")
    train(*SHORT, "seed=1", "float.checkpoint=weights", "precision=float")
    assert_same_weights(weights_in("run", "float"), expected)
    assert Path("run/report.html").is_file()


@pytest.mark.slow
def test_exporting_a_finished_run(capsys):
    first = train(*TINY, "precision=a8w4", folder="first")
    Path("fits.txt").unlink()
    again = train("from_run=first", "export=deploy/net.pt2")
    assert not Path("fits.txt").exists()
    assert again["stages"]["qat"] == first["stages"]["qat"]
    assert again["stages"]["exported"]["size_bytes"] == Path("deploy/net.pt2").stat().st_size
    assert "quantized_decomposed" in str(torch.export.load("deploy/net.pt2").graph)


@pytest.mark.slow
def test_the_table_scores_a_pte_file(capsys):
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    results = train(*SHORT, "float.steps=60", "data.batch_size=50", "target=xnnpack", "export=pte")
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("ExecuTorch  ")]
    assert f"{100 * accuracy(results, 'exported'):.2f}%" in row
    assert accuracy(results, "qat") > 0.5  # far from chance, where any file would score alike
    assert accuracy(results, "exported") == pytest.approx(accuracy(results, "qat"), abs=0.01)

    images, labels = digits_test_split()
    program = Runtime.get().load_program(Path("run/model.pte"))
    forward = program.load_method("forward")
    # The file has a fixed batch size, which divides the 450 images.
    predicted = torch.cat([forward.execute([batch])[0].argmax(1) for batch in images.split(50)])
    assert (predicted == labels).float().mean() == pytest.approx(accuracy(results, "exported"))


@pytest.mark.slow
def test_a_missing_extra_gives_the_install_command_and_loses_nothing(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("onnx", "onnxscript", "onnxruntime"):
            patch.setitem(sys.modules, name, None)
        results = train(*TINY, "export=auto", folder="first")
        printed = capsys.readouterr().out
        assert "lightning-qat[onnx]" in printed and "from_run=first" in printed
        assert list(results["stages"]) == ["float", "calibrated", "qat"]
        assert "lightning-qat[onnx]" in refused(capsys, *TINY, "export=onnx")
    assert train("from_run=first")["stages"]["qat"] == results["stages"]["qat"]
    assert Path("run/model.onnx").is_file()
