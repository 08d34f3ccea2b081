"""Floating-point grids in ONNX files, run by ONNX Runtime and by ONNX's reference evaluator."""

import onnx
import pytest
import torch
from torch import nn

import qat
from tests.backends.test_floats import blocks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::qat.QatWarning", "ignore:As .*far from its float")]
Type = onnx.TensorProto


def exported(model, config, x, path):
    qat.calibrate(qat.prepare(model, config, (x,)), [x]).eval()
    qat.export(model, path, (x,), verify=True)
    onnx.checker.check_model(path, full_check=True)
    return qat.export.load_runner(path), {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    ("preset", "elements", "scales", "runtime"),
    [
        ("fp8", Type.FLOAT8E4M3FN, Type.FLOAT, "ONNX Runtime"),
        ("mxfp8", Type.FLOAT8E4M3FN, Type.UINT8, "ONNX Runtime"),
        ("mxfp4", Type.FLOAT4E2M1, Type.UINT8, "reference evaluator"),
        ("nvfp4", Type.FLOAT4E2M1, Type.FLOAT8E4M3FN, "reference evaluator"),
    ],
)
def test_the_file_rounds_inputs_and_weights_as_the_simulation(tmp_path, preset, elements, scales, runtime):
    model, x = nn.Sequential(nn.Linear(96, 96, bias=False)), blocks().view(2, 12, 96)
    model[0].weight.data = torch.randn(96).diag()  # each sum has one term, so equal inputs give equal bits
    run, stored = exported(model, preset, x, tmp_path / "model.onnx")
    assert runtime in run.name
    assert (stored["0.weight"].data_type, stored["0.weight/scale"].data_type) == (elements, scales)
    x = torch.cat([x, 3 * x[:1]])
    assert torch.equal(run(x)[0], model(x))


def test_stored_scales_and_integers_in_one_convolutional_net(tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.ReLU6()
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4)), torch.randn(4, 3, 8, 8)
    integers = {"match": "7", "weight": {"format": "int", "bits": 8}, "activation": {"format": "int", "bits": 8}}
    config = {"weight": {"format": "e4m3"}, "activation": {"format": "e5m2"}, "rules": [integers]}
    run, stored = exported(model, config, x, tmp_path / "model.onnx")
    assert (stored["0.weight"].data_type, stored["7.weight"].data_type) == (Type.FLOAT8E4M3FN, Type.INT8)
    torch.testing.assert_close(run(x)[0], model(x), rtol=0, atol=1e-5)
    with pytest.raises(qat.QatError, match="need opset 21 or later, not 19"):
        qat.export(model, tmp_path / "old.onnx", (x,), opset=19)
