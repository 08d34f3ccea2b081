import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, numpy_helper
from torch import nn

import qat
from tests.export import nets
from tests.tools import Apply

LEVELS = onnxruntime.GraphOptimizationLevel


def run(path, *inputs, optimize=True, save_to=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath, options.log_severity_level = str(save_to), 3
    session = onnxruntime.InferenceSession(path, options)
    feed = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def kernels(path, x):
    run(path, x, save_to=path.with_name("optimized.onnx"))
    return Counter(node.op_type for node in onnx.load(path.with_name("optimized.onnx")).graph.node)


def tensors(path):
    return {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


def array(tensor):
    return torch.from_numpy(numpy_helper.to_array(tensor).astype(np.float64))


def assert_agrees(model, path, x, output):
    for optimize in (True, False):
        assert nets.steps(model, x, run(path, x, optimize=optimize), output) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "weights"),
    [
        ("a16w16", TensorProto.INT16),
        ("a16w8", TensorProto.UINT8),
        ("a16w4", TensorProto.INT4),
        ("a8w8", TensorProto.INT8),
        ("a8w4", TensorProto.INT4),
    ],
)
def test_the_five_precisions(tmp_path, precision, weights):
    model, path, x = nets.trained(precision), tmp_path / "net.onnx", nets.held_out()
    result = qat.export(model, path, x[:1], verify=[x])
    onnx.checker.check_model(path, full_check=True)
    assert_agrees(model, path, x, "head:linear")
    assert result.verification.max_steps == nets.steps(model, x, run(path, x), "head:linear")
    assert (result.verification.equal_predictions, result.size) == (1, path.stat().st_size)

    stored = tensors(path)
    for name, codes in nets.training_codes(model).items():
        assert stored[name].data_type == weights
        zero_point = array(stored[f"{name}/zero_point"]).view(-1, *[1] * (codes.ndim - 1))
        assert torch.equal(array(stored[name]) - zero_point, codes)
    assert stored["head.bias"].data_type == TensorProto.INT32
    if weights == TensorProto.INT4:
        assert len(stored["head.weight"].raw_data) == 10 * 128 // 2

    fused = kernels(path, x)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    if precision == "a8w8":
        assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"], fused["QuantizeLinear"]) == (2, 1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ("a3w3", "onnx", "per_channel=false"),
        ("a8w8", "mediatek"),  # a float bias, which ONNX Runtime would round
        ("a8w8", "onnx", "rules=[{match:head,weight:null},{match:body,weight:null}]"),  # and float weights
        ("a8w2", "onnx", "weight.group_size=4", "weight.indivisible=channel", "weight.zero_point_shift=0.5"),
    ],
    ids=["narrow", "float-bias", "float-weights", "blocked-shifted"],
)
def test_other_configs(tmp_path, settings):
    model, path, x = nets.trained(*settings), tmp_path / "net.onnx", nets.held_out()
    verification = qat.export(model, path, x[:4], verify=[x]).verification
    assert_agrees(model, path, x, "head:linear")
    assert all(layer.max_steps == 1 and layer.share < 0.005 for layer in verification.layers)


@pytest.mark.slow
def test_a_clip_inside_its_grid_still_fuses(tmp_path):
    fixed = "rules=[{match:stem.2,output_activation:{scale:0.03,zero_point:-100}}]"
    model, path, x = nets.trained("a8w8", "onnx", fixed), tmp_path / "net.onnx", nets.held_out()
    qat.export(model, path, x[:4])
    assert_agrees(model, path, x, "head:linear")
    assert kernels(path, x)["QLinearConv"] == 2


@pytest.mark.parametrize("precision", ["a16w4", "w4g32", "a8w4g32"])
def test_a_matmul_in_blocks(tmp_path, precision):
    x, path = torch.randn(4, 5, 64), tmp_path / "net.onnx"
    model = nets.calibrated(nn.Sequential(nn.Linear(64, 16)), precision, x, overrides=["weight.group_size=32"])
    qat.export(model, path, x)
    (node,) = (node for node in onnx.load(path).graph.node if node.input[:1] == ["0.weight"])
    assert onnx.helper.get_node_attr_value(node, "block_size") == 32
    assert torch.allclose(run(path, x, optimize=precision == "a16w4"), model(x), atol=1e-4)
    if precision != "a16w4":  # this kernel rounds its input to 8 bits, block by block
        assert kernels(path, x)["MatMulNBits"] == 1
        assert (run(path, x) - model(x)).norm() < 0.01 * model(x).norm()


@pytest.mark.slow
def test_attention_quantized_inside(tmp_path):
    model = nets.calibrated(nets.Attending(), "a8w8", overrides=["attention=inside"])
    verification = qat.export(model, tmp_path / "net.onnx", nets.held_out(2), verify=[nets.held_out(7)]).verification
    assert all(layer.max_steps == 1 and layer.share < 0.01 for layer in verification.layers)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.ConvTranspose1d(4, 6, 2, 2, groups=2), nn.BatchNorm1d(6))
        self.lstm, self.twice = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 8)
        self.up[1].weight.data = torch.tensor([0.0, -1.5, 1, 2, 0.5, -0.1])
        self.up[1].bias.data.normal_()

    def forward(self, x):
        x = self.lstm(self.up(x).transpose(1, 2))[0]
        x.add_(self.twice(x))
        return self.twice(100 * x)


@pytest.mark.slow
def test_grouped_transposed_conv_zero_gain_lstm_and_a_layer_called_twice(tmp_path):
    x, path = torch.randn(16, 4, 3), tmp_path / "net.onnx"
    model = nets.calibrated(Unusual(), "a8w8", x)
    qat.export(model, path, x[:2])
    assert_agrees(model, path, x, "twice:linear#2")
    assert [name for name in tensors(path) if name.startswith("twice.weight") and "/" not in name] == ["twice.weight"]


@pytest.mark.slow
def test_encodings_and_their_float_model_give_the_simulation(tmp_path):
    model, x = nets.trained("a8w4"), nets.held_out()
    result = qat.export(model, tmp_path / "net.encodings", x[:2])
    content, (float_path,) = json.loads(result.path.read_text()), result.companions
    assert (list(content), content["version"], float_path.name) == (
        ["producer", "version", "encodings"],
        "2.0.0",
        "net.float.onnx",
    )
    entries = {entry["name"]: entry for entry in content["encodings"]}
    assert len(entries) == len(content["encodings"])
    assert [entries[name]["output_dtype"] for name in ("image", "head.weight", "head.bias")] == [
        "int8",
        "int4",
        "int32",
    ]
    assert "y_zero_point" not in entries["head.bias"]

    def on_grid(name, value):
        if name not in entries:
            return value
        entry = entries.pop(name)
        shape = [-1 if axis == entry.get("axis") else 1 for axis in range(value.ndim)]
        scale, zero = (torch.tensor(entry.get(key, 0.0)).reshape(shape) for key in ("y_scale", "y_zero_point"))
        half = 2 ** (int(entry["output_dtype"][3:]) - 1)
        return (((value / scale).round() + zero).clamp(-half, half - 1) - zero) * scale

    # What a consumer does: run the float graph, and round each tensor that has an entry.
    functions = {
        "Conv": lambda *operands: F.conv2d(*operands, padding=1),
        "MaxPool": lambda value: F.max_pool2d(value, 2),
        "Reshape": lambda value, shape: value.flatten(1),
        **{"Relu": F.relu, "Add": torch.add, "Gemm": F.linear, "Identity": torch.clone},
    }
    values = {name: on_grid(name, array(tensor).float()) for name, tensor in tensors(float_path).items()}
    values["image"] = on_grid("image", x)
    for node in onnx.load(float_path).graph.node:
        compute = functions.get(node.op_type, lambda *shapes: None)
        values[node.output[0]] = on_grid(node.output[0], compute(*(values[name] for name in node.input)))
    assert not entries
    assert nets.steps(model, x, values["output"], "head:linear") <= 1
    assert (run(float_path, x).argmax(1) == model(x).argmax(1)).float().mean() > 0.9


def test_two_grids_in_a_row_both_round(tmp_path):
    def branches(self, x, flag):
        return self.head(self.wide(x * 4) if flag else self.narrow(x))

    x, path = torch.randn(64, 8), tmp_path / "net.onnx"
    model = Apply(branches, **{name: nn.Linear(8, 8) for name in ("wide", "narrow", "head")})
    qat.calibrate(qat.prepare(model, "a8w8", (x, False)), [(x, False), (x, True)]).eval()
    qat.export(model, path, (x, False))
    assert torch.isclose(run(path, x), model(x, False), rtol=0, atol=1e-5).float().mean() > 0.98


class PositionBias(nn.Module):
    """Attention as in T5. PyTorch's result needs no copy before the view, but the exporter's would."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.bias = nn.Parameter(torch.randn(5, 5, 2))

    def forward(self, x):
        heads = self.project(x).view(x.shape[0], -1, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, self.bias.permute(2, 0, 1).unsqueeze(0), scale=1.0)
        return self.head(y.transpose(1, 2).contiguous().view(x.shape[0], -1, 8))


def test_a_view_of_attention_with_a_position_bias(tmp_path):
    x = torch.randn(3, 5, 8)
    model = nets.calibrated(PositionBias(), "a8w8", x)
    assert_agrees(model, qat.export(model, tmp_path / "net.onnx", x).path, x, "head:linear")
