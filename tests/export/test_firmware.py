"""Integer inputs and outputs, opsets, bounded shapes, state, and quantizers that are placed by hand."""

import copy

import onnx
import pytest
import torch
from torch import nn

import qat
from qat.export import load_runner
from tests.export import nets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("target", "suffix", "dtype"), [("onnx", "onnx", torch.uint8), ("xnnpack", "pte", torch.int8)])
def test_integer_inputs_and_outputs(tmp_path, target, suffix, dtype):
    model, x = nets.trained("a8w8", target, "placement=every_op"), nets.held_out(16)
    result = qat.export(model, tmp_path / f"net.{suffix}", x, integer_io=True)
    (given,), (taken,) = result.inputs, result.outputs
    steps = (x / given.scale).round() + given.zero_point
    (codes,) = load_runner(result.path)(steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype))
    assert (given.dtype, taken.dtype, codes.dtype) == (dtype,) * 3
    assert nets.steps(model, x, (codes.float() - taken.zero_point) * taken.scale, "head:linear") <= 1


def test_an_output_in_float_cannot_be_given_as_integers(tmp_path):
    with pytest.raises(qat.QatError, match=r"'output' on one grid.*placement=every_op"):
        qat.export(nets.trained("a8w8"), tmp_path / "net.onnx", nets.held_out(2), integer_io=True)


def test_a_choice_of_opset(tmp_path):
    x, path = nets.held_out(8), tmp_path / "net.onnx"
    result = qat.export(nets.calibrated(nets.Mobile(), "a8w8", overrides=["placement=every_op"]), path, x, opset=14)
    onnx.checker.check_model(path, full_check=True)
    assert [entry.version for entry in onnx.load(path).opset_import] == [14] and result.verification.max_steps <= 1
    with pytest.raises(qat.QatError, match="need opset 21"):
        qat.export(nets.trained("a16w8"), path, x, opset=13)


def test_bounded_shapes_in_a_pte_file(tmp_path):
    model, x, path = nets.trained("a8w8", "xnnpack"), nets.held_out(6), tmp_path / "net.pte"
    with pytest.raises(qat.QatError, match="largest size"):
        qat.export(model, path, x[:2], dynamic_axes={"image": [0]})
    run = load_runner(qat.export(model, path, x[:2], dynamic_axes={"image": {0: 5}}).path)
    assert [nets.steps(model, x[:count], run(x[:count])[0], "head:linear") <= 1 for count in (1, 5)] == [True] * 2
    with pytest.raises(qat.QatError, match="up to 5"):
        run(x)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("past", torch.randn(1, 4, 2))

    def forward(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[:, :, -2:].detach())
        return self.conv(window)


@pytest.mark.parametrize(("target", "suffix"), [("onnx", "onnx"), ("xnnpack", "pte"), ("litert", "tflite")])
def test_a_buffer_is_carried_from_its_first_values(tmp_path, target, suffix):
    model, chunks = Stream().eval(), list(torch.randn(16, 1, 4, 2))
    plain = copy.deepcopy(model)
    qat.calibrate(qat.prepare(model, qat.get_config("a8w8", target=target), chunks[0]), chunks)
    run = load_runner(qat.export(model, tmp_path / f"net.{suffix}", chunks[0]).path)
    assert torch.equal(model.past, plain.past)
    for chunk in chunks[:3]:
        torch.testing.assert_close(run(chunk)[0], plain(chunk), rtol=0, atol=0.06)


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Decoder(nn.Linear):
    def forward(self, x, cache):
        cache.keys = torch.cat([cache.keys, super().forward(x)], 1)
        return cache.keys.mean(1)


def test_a_cache_object_becomes_an_input_and_an_output(tmp_path):
    model, x, keys = Decoder(4, 4).eval(), torch.randn(2, 1, 4), torch.randn(2, 3, 4)
    qat.calibrate(qat.prepare(model, "a8w8", (x, Cache(keys))), [(x, Cache(keys))])
    cache = Cache(keys)
    result = qat.export(model, tmp_path / "net.onnx", (x, cache), dynamic_axes={"cache_keys": [1]})
    assert cache.keys is keys
    assert [port.name for port in (*result.inputs, *result.outputs)] == ["x", "cache_keys", "output", "next_cache_keys"]
    run = load_runner(result.path)
    for _ in range(2):
        output, keys = run(x, keys)
        torch.testing.assert_close([output, keys], [model(x, cache), cache.keys], rtol=0, atol=1e-5)


def test_a_hand_placed_quantizer_becomes_a_q_and_a_dq(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), qat.FakeQuantize()), torch.randn(64, 4)
    path = qat.export(qat.calibrate(model, [x]).eval(), tmp_path / "net.onnx", x).path
    assert [node.op_type for node in onnx.load(path).graph.node][-2:] == ["QuantizeLinear", "DequantizeLinear"]
    assert (load_runner(path)(x)[0] - model(x)).abs().max() <= model[1].scale * 1.01
