"""Which kernels the runtimes choose for a file. Their speed is the business of experiments/pretrained.py."""

import time
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import qat
from qat.errors import QatWarning
from qat.export import speed
from tests.export.nets import Attending, Mobile, calibrated, float_net, held_out
from tests.tools import Apply

FLOAT_LAYERS = {"Conv", "FusedConv", "Gemm", "FusedGemm"}


def as_run(model, x, tmp_path):
    """The graph that is left once ONNX Runtime has fused and folded what it can."""
    qat.export(model, tmp_path / "model.onnx", x)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    return onnx.load(tmp_path / "fused.onnx").graph


def ops_of(graph):
    return Counter(node.op_type for node in graph.node)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["a8w8", "a8w4"])
@pytest.mark.parametrize(("make", "convs"), [(float_net, 2), (Mobile, 3)])
def test_convolutions_reach_integer_kernels(make, convs, precision, tmp_path):
    graph = as_run(calibrated(make(), precision), held_out(2), tmp_path)
    assert ops_of(graph)["QLinearConv"] == convs and not FLOAT_LAYERS & set(ops_of(graph))
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "QLinearConv":
            weight, zero_point = constants[node.input[3]], constants[node.input[5]]
            assert weight.dtype == np.int8 and not zero_point.any()
            # Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits. Depthwise kernels do not.
            assert weight.shape[1] == 1 or 2 * 255 * np.abs(weight.astype(int)).max() < 2**15


@pytest.mark.slow
def test_a_transformer_s_products_reach_integer_kernels(tmp_path):
    exported = qat.export(calibrated(Attending(), "a8w8"), tmp_path / "model.onnx", held_out(2), verify=True)
    assert exported.verification.float_layers == ()


@pytest.mark.slow
def test_grouped_weights_reach_matmulnbits(tmp_path):
    x = torch.randn(2, 3, 64)
    model = calibrated(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)), "w4g32", x)
    assert ops_of(as_run(model, x, tmp_path))["MatMulNBits"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("make", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_s_weights_are_not_dequantized_in_each_call(make, tmp_path):
    x = torch.randn(2, 5, 8)
    model = calibrated(Apply(lambda m, x: m.rnn(x)[0], rnn=make(8, 16, batch_first=True)), "a8w8", x)
    graph = as_run(model, x, tmp_path)
    (node,) = [node for node in graph.node if node.op_type == make.__name__]
    assert set(node.input[1:3]) <= {tensor.name for tensor in graph.initializer}


def embedding(target):
    ids = torch.randint(1000, (2, 5))
    return calibrated(nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 4)), "a8w8", ids, target), ids


def test_an_embedding_gathers_codes(tmp_path):
    graph = as_run(*embedding("onnx"), tmp_path)
    (table,) = [tensor for tensor in graph.initializer if list(tensor.dims) == [1000, 32]]
    assert table.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    assert [node.op_type for node in graph.node if table.name in node.input] == ["Gather"]


def test_an_embedding_gathers_codes_in_executorch(tmp_path):
    model, ids = embedding("xnnpack")
    qat.export(model, tmp_path / "model.pt2", ids)
    nodes = torch.export.load(tmp_path / "model.pt2").graph.nodes
    values = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    assert {value.dtype for value in values if value.shape == (1000, 32)} == {torch.int8}


@pytest.mark.slow
def test_verify_lists_the_layers_in_float_and_says_why_a_file_is_slower(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "median_seconds", lambda calls: [0.003, 0.002])
    with pytest.warns(QatWarning, match="1.50 times as long .* no kernels for more than 8 bits"):
        exported = qat.export(calibrated(float_net(), "a16w8"), tmp_path / "model.onnx", held_out(2), verify=True)
    assert exported.verification.relative_time == 1.5
    assert set(exported.verification.float_layers) == {"stem.0.weight", "body.0.weight", "head.weight"}


def test_calls_are_timed_each_by_itself(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    calls = [lambda cost=cost: clock.__setitem__(0, clock[0] + cost) for cost in (3, 5)]
    assert speed.median_seconds(calls) == [3, 5]
