"""Each target's file in the runtime that it is for, or against that runtime's rules."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import qat
from qat.export import check_format, load_runner
from qat.export.litert import flatbuffer
from qat.export.onnx import openvino
from tests.export import nets
from tests.tools import Apply


def initializers(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "most"), [("a8w8", 2), ("a8w4", 2), ("a16w8", 16)])
def test_qualcomm_runs_all_of_it_on_the_htp(tmp_path, precision, most):
    model, x = nets.trained(precision, "qualcomm"), nets.held_out(4)
    result = qat.export(model, tmp_path / "net.onnx", x)
    assert "HTP" in result.verification.runtime
    assert nets.steps(model, x, load_runner(result.path)(x)[0], "head:linear") <= most


class Block(nn.Module):
    """A transformer's embeddings and attention, with a mask."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(8, 16)
        self.before, self.mix, self.after = nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(8)[None])
        heads = self.before(x).unsqueeze(1)
        seen = F.scaled_dot_product_attention(heads, heads, heads, (ids > 4)[:, None, None])
        return self.after(x + self.mix(seen[:, 0]))


@pytest.mark.parametrize("target", ["qualcomm", "arm", "mediatek"])
def test_the_residual_stream_gets_16_bits(target):
    def wide(*overrides):
        model = nets.calibrated(Block(), "a8w8", torch.randint(20, (2, 8)), target, overrides)
        return {name for name, handle in qat.quantizers(model).items() if handle.spec.bits == 16}

    assert wide() >= {":add", ":add#2", "mix:linear"} and not wide() & {"before:layer_norm", "mix.weight"}
    assert wide("target.residual_bits=null") == set()


@pytest.mark.slow
def test_a_masked_transformer_on_the_htp(tmp_path):
    ids = torch.randint(20, (2, 8))
    result = qat.export(nets.calibrated(Block(), "a8w8", ids, "qualcomm"), tmp_path / "net.onnx", ids)
    assert "HTP" in result.verification.runtime and result.verification.max_steps <= 3


@pytest.mark.slow
def test_arm_takes_softmax_and_layer_norm_on_rows_of_any_size(tmp_path):
    x = torch.randn(1, 6, 300) * torch.tensor([0.01, 0.1, 1, 1, 10, 10]).view(6, 1)
    x[0, 3, 0] = 100
    model = Apply(lambda self, x: (self.norm(x + self.shift), (x / 4).softmax(-1)), norm=nn.LayerNorm(300), shift=x / 2)
    nn.init.normal_(model.norm.weight, 1, 0.2)
    result = qat.export(nets.calibrated(model, "a8w8", x, "arm"), tmp_path / "net.pte", x)
    assert result.undelegated == () and result.verification.max_steps <= 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["a8w8", "a8w4"])
def test_openvino_has_integer_kernels_for_all_layers(tmp_path, precision):
    model, x = nets.trained(precision, "openvino"), nets.held_out(64)
    result = qat.export(model, tmp_path / "net.onnx", x[:2])
    kernels = openvino.kernels(result.path)
    assert [is_integer for kind, _, is_integer in kernels if kind in ("Convolution", "FullyConnected")] == [True] * 3
    assert "OpenVINO" in result.verification.runtime
    assert nets.steps(model, x, load_runner(result.path)(x)[0], "head:linear") <= 2


@pytest.mark.slow
@pytest.mark.parametrize("net", [nets.Mobile, nets.Attending])
def test_tensorrts_rules(tmp_path, net):
    path = qat.export(nets.calibrated(net(), "a8w8", target="tensorrt"), tmp_path / "net.onnx", nets.held_out(2)).path
    nodes, known = onnx.load(path).graph.node, initializers(path)
    makers = {name: node.op_type for node in nodes for name in node.output}
    pairs = [node for node in nodes if node.op_type.endswith("uantizeLinear")]
    assert len(pairs) > 10 and {node.domain for node in nodes} == {""}
    for node in pairs:
        scale, zero_point = (known[name] for name in node.input[1:])
        assert scale.dtype == np.float32 and (scale > 0).all()
        assert zero_point.dtype == np.int8 and not zero_point.any()
        assert scale.ndim == 0 or known[node.input[0]].dtype == np.int8  # only a weight has a scale for each channel
    for node in [node for node in nodes if node.op_type in ("Conv", "Gemm")]:
        assert [makers[name] for name in node.input[:2]] == ["DequantizeLinear"] * 2
        assert known[node.input[2]].dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "weights"), [("a8w8", "INT8"), ("a8w4", "INT4")])
def test_litert_is_in_integers_from_end_to_end(tmp_path, precision, weights):
    model, x = nets.trained(precision, "litert"), nets.held_out(64)
    result = qat.export(model, tmp_path / "net.tflite", x[:16], integer_io=True)
    ops = list(flatbuffer.ops_of(flatbuffer.parse(result.path.read_bytes())))
    assert all(map(flatbuffer.is_integer, ops))
    layers = [op for op in ops if op.name.endswith(("CONV_2D", "CONNECTED"))]
    assert [op.inputs[1].type for op in layers] == [getattr(flatbuffer.Type, weights)] * 3
    (codes,) = load_runner(result.path)(result.inputs[0].quantize(x))
    assert codes.dtype == torch.int8 and nets.steps(model, x, result.outputs[0].dequantize(codes), "head:linear") <= 2


@pytest.mark.slow
def test_litert_keeps_gates_in_integers_and_names_what_it_cannot(tmp_path):
    class Gates(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return F.silu(x), F.hardsigmoid(x), F.elu(x)

    x = 3 * torch.randn(256, 4)
    model = nets.calibrated(Gates(4, 4), "a8w8", x, "litert", ["placement=every_op"])
    with pytest.warns(qat.QatWarning, match="run in float: EXP, SUB\\."):
        result = qat.export(model, tmp_path / "net.tflite", x, integer_io=True)
    ops = flatbuffer.ops_of(flatbuffer.parse(result.path.read_bytes()))
    assert {op.name for op in ops if flatbuffer.is_integer(op)} >= {"LOGISTIC", "MUL", "ADD"}
    assert result.verification.max_steps <= 1


def test_tflite_needs_its_target():
    with pytest.raises(qat.QatError, match="target=litert"):
        check_format(qat.get_config("a8w8"), "tflite")


@pytest.mark.slow
def test_xnnpack_takes_tokens_with_grouped_weights(tmp_path):
    x = torch.randn(1, 5, 128)
    model = nn.Sequential(nn.Linear(128, 256, bias=False), nn.SiLU(), nn.Linear(256, 64))
    result = qat.export(nets.calibrated(model, "a8w4g32", x, "xnnpack"), tmp_path / "net.pte", x)
    assert result.undelegated == () and result.size < 0.75 * (128 + 64) * 256
    # Its ranges for the tokens, and its scales in bfloat16, are not quite the simulation's.
    assert (load_runner(result.path)(x)[0] - model(x)).norm() < 0.02 * model(x).norm()


@pytest.mark.slow
def test_encodings_give_trainings_codes_to_a_reader_that_knows_only_the_type(tmp_path):
    model = nets.trained("a8w4", "arm")  # its weights end at -7, and int4 at -8
    result = qat.export(model, tmp_path / "net.encodings", nets.held_out(2))
    entries = {entry["name"]: entry for entry in json.loads(result.path.read_text())["encodings"]}
    weights = initializers(result.companions[0])
    for name, codes in nets.training_codes(model).items():
        scale = np.array(entries[name]["y_scale"], np.float32).reshape(-1, *[1] * (codes.ndim - 1))
        assert entries[name]["output_dtype"] == "int4"
        assert np.array_equal(np.rint(weights[name] / scale).clip(-8, 7), codes.numpy())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["a8w8", "a8w4"])
def test_aimet_reads_the_encodings_back_to_the_same_numbers(tmp_path, precision):
    quantsim = pytest.importorskip("aimet_onnx.quantsim")
    ids = torch.randint(20, (4, 8))
    model = nets.calibrated(Block(), precision, ids, "qualcomm")
    result = qat.export(model, tmp_path / "net.encodings", ids)
    theirs = quantsim.QuantizationSimModel(onnx.load(result.companions[0]), config_file="htp_v75")
    quantsim.load_encodings_to_sim(theirs, str(result.path), strict=False)
    (output,) = theirs.session.run(None, {"ids": ids.numpy()})
    assert nets.steps(model, ids, torch.tensor(output), "after:layer_norm") <= 1


@pytest.mark.slow
def test_a_second_grid_gets_a_tensor_that_aimet_can_round(tmp_path):
    ids = torch.randint(20, (4, 8))
    result = qat.export(nets.calibrated(Block(), "a8w8", ids, "qualcomm"), tmp_path / "net.encodings", ids)
    named = {entry["name"] for entry in json.loads(result.path.read_text())["encodings"]}
    kinds = {node.op_type for node in onnx.load(result.companions[0]).graph.node if node.output[0] in named}
    assert "Clip" in kinds and not kinds & {"Identity", "Reshape", "Transpose", "Gather"}
