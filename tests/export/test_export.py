"""What holds for every format, the deployment faults, and verification."""

import copy
import dataclasses
import subprocess
import sys

import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import qat
from qat.export import formats, load_runner
from qat.export.onnx.qdq import Onnx
from qat.simulation.core import simulation_of
from qat.simulation.deployed import DeployedLayer
from tests.export import nets


@pytest.mark.slow
def test_training_goes_on_as_if_there_had_been_no_export(tmp_path):
    model = nets.trained("a8w4").train()
    model.body.eval()
    twin, random_state = copy.deepcopy(model), torch.get_rng_state()
    for name in ("net.onnx", "net.pt2"):
        qat.export(model, tmp_path / name, nets.held_out(2), verify=True)
    assert [module.training for module in model.modules()] == [module.training for module in twin.modules()]
    assert torch.equal(torch.get_rng_state(), random_state)
    for each in (model, twin):
        nets.train(each, 3, 1e-3, quantized=True)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_in_place_relu_gives_the_same_file(tmp_path):
    files = {}
    for inplace in (False, True):
        model = nets.calibrated(nets.float_net(inplace), "a8w8")
        onnx_file = qat.export(model, tmp_path / "net.onnx", nets.held_out(2)).path.read_bytes()
        program = torch.export.load(qat.export(model, tmp_path / "net.pt2", nets.held_out(2)).path)
        files[inplace] = onnx_file, [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert files[False] == files[True]
    assert b"nets.py" not in files[True][0]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "suffix"), [("a16w16", "onnx"), ("a8w8", "onnx"), ("a8w8", "pte")])
def test_a_bias_beyond_int32(tmp_path, precision, suffix):
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(32, 8) * 1e-3
    model[0].weight.data[0] *= 1e-4
    model[0].bias.data[0] = 500.0
    expected = model(x).detach()
    nets.calibrated(model, precision, x, "xnnpack" if suffix == "pte" else "onnx", ["placement=every_op"])
    ranges = simulation_of(model).quantizers.ranges()
    assert 500 / (ranges["0:linear.input"].scale * ranges["0.weight"].scale[0]) > 2**31
    (deployed,) = load_runner(qat.export(model, tmp_path / f"net.{suffix}", x).path)(x)
    assert nets.steps(model, x, deployed, "0:linear") <= 1
    assert (deployed - expected).abs().max() <= 1.01 * ranges["0:linear"].scale


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    best: torch.Tensor
    loss: None = None


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, extras, flag=False):
        logits = self.head(self.tokens(ids) * extras["mask"].unsqueeze(-1))
        return Scores(-logits if flag else logits, ids.amax(1))


@pytest.mark.slow
def test_keywords_nested_inputs_and_a_dataclass(tmp_path):
    def batch(count, length):
        ids = torch.randint(20, (count, length))
        return {"ids": ids, "extras": {"mask": ids > 3}, "flag": True}

    model, path = nets.calibrated(Text(), "a8w8", batch(8, 6)), tmp_path / "text.bin"
    axes = {"ids": [0, 1], "extras_mask": [0, -1]}
    result = qat.export(model, path, batch(1, 6), format="ONNX", dynamic_axes=axes, verify=[batch(5, 9)])
    graph = onnx.load(path, format="protobuf").graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["ids", "extras_mask", "logits", "best"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert result.verification.max_steps <= 1 and result.verification.predictions == 45


def test_a_submodule_of_a_bf16_model_under_inference_mode(tmp_path):
    model, x = nets.trained("a8w8").bfloat16(), nets.held_out(8)
    with torch.inference_mode():
        result = qat.export(model.stem, tmp_path / "stem.pt2", x.bfloat16(), verify=True)
    assert model.head.weight.dtype == torch.bfloat16
    assert result.verification.max_steps <= 1
    assert load_runner(result.path)(x)[0].shape == (8, 8, 8, 8)


@pytest.mark.slow
def test_verification_finds_the_layer_that_was_tampered_with(tmp_path, monkeypatch):
    write = Onnx.write

    def write_and_spoil(self, request):
        written, model = write(self, request), onnx.load(request.path)
        for bias in (tensor for tensor in model.graph.initializer if tensor.name == "body.0.bias"):
            bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + offset, bias.name))
        onnx.save(model, request.path)
        return written

    monkeypatch.setattr(Onnx, "write", write_and_spoil)
    model, path, x = nets.trained("a8w8"), tmp_path / "net.onnx", nets.held_out(64)
    ranges = simulation_of(model).quantizers.ranges()
    step = float(ranges["body.1:batch_norm"].scale) / DeployedLayer.of(site_named(model, "body.0:conv")).bias_scale()
    offset = (1.5 * step).int().numpy()  # too little to move the output far
    verification = qat.export(model, path, x, verify=True).verification
    assert [layer.name for layer in verification.layers if layer.max_steps > 1] == ["body.1:batch_norm"]
    assert "body.1:batch_norm" in str(verification)

    earlier, offset = path.read_bytes(), 100_000
    with pytest.raises(
        qat.QatError, match=r"(?s)% away from the model.*at fault is body.0:conv \+ body.1:batch_norm\."
    ):
        qat.export(model, path, x)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]
    assert qat.export(model, path, x, verify=False).verification is None and path.read_bytes() != earlier


def site_named(model, name):
    return next(site for calls in simulation_of(model).sites.by_key.values() for site in calls if site.name == name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("net.mlmodel", {}, r"\.onnx, \.pt2, \.pte, \.encodings"),
        ("net", {"format": "onx"}, "Did you mean 'onnx'"),
        ("net.onnx", {"example_inputs": None}, "needs example_inputs"),
        ("net.onnx", {"example_inputs": torch.zeros(2, 3, 8, 8)}, "fails on example_inputs"),
        ("net.onnx", {"dynamic_axes": {"x": [0]}}, "the inputs are: image"),
        ("net.onnx", {"verify": torch.zeros(2, 1, 8, 8)}, r"Pass \[batch\]"),
        ("net.onnx", {"accelerator": "ethos-u55-128"}, "only to a .pte"),
        ("net.encodings", {"verify": True}, "cannot be verified"),
    ],
)
def test_mistakes_leave_an_earlier_file_alone(tmp_path, name, options, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(qat.QatError, match=message):
        qat.export(nets.trained("a8w8"), tmp_path / name, **{"example_inputs": nets.held_out(2), **options})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


class Branch(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def test_models_that_cannot_be_exported(tmp_path):
    x, path = torch.ones(2, 4), tmp_path / "net.pt2"
    diverged = nets.calibrated(nn.Linear(4, 4), "a8w8", x)
    diverged.weight.data[0, 0] = torch.nan
    for model, message in [
        (nn.Linear(4, 4), "not prepared"),
        (qat.prepare(nn.Linear(4, 4), "a8w8", x), "qat.calibrate"),
        (diverged, "weight holds NaN"),
        (nets.calibrated(Branch(4, 4), "a8w8", x), "must not branch on a tensor's values"),
    ]:
        with pytest.raises(qat.QatError, match=message):
            qat.export(model, path, x)
    stem = nets.trained("a8w8").stem
    for part, inputs in ((stem[0], nets.held_out(2)), (stem[1], torch.ones(2, 8, 8, 8))):
        with pytest.raises(qat.QatError, match=r"stem\.0:conv and its BatchNorm deploy as one"):
            qat.export(part, path, inputs)
    assert not path.exists()


def test_a_disabled_quantizer_is_refused_and_reported(tmp_path):
    model = nets.trained("a8w8")
    qat.quantizers(model)["head.weight"].enabled = False
    with pytest.raises(qat.QatError, match=r"disabled: head\.weight"):
        qat.export(model, tmp_path / "net.onnx", nets.held_out(2))
    assert [(found["kind"], found["names"]) for found in qat.report(model).findings] == [
        ("switched_off", ["head.weight"])
    ]


def test_a_missing_runtime_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(qat.QatError, match=r"needs onnxruntime.*pip install 'lightning-qat\[onnx\]'"):
        formats.by_name("onnx")


@pytest.mark.slow
def test_import_loads_no_runtime():
    code = "import sys, qat; assert callable(qat.export); assert not {'onnx', 'executorch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
