import pytest
import torch
from torch import nn

import qat
from qat.export import check_format, load_runner
from tests.export import nets

pytestmark = pytest.mark.slow


def program_codes(path):
    """Each weight of a .pt2 file, less its zero point."""
    state = torch.export.load(path).state_dict
    names = {name: "constants." + name.replace(".", "_") for name in ("stem.0.weight", "body.0.weight", "head.weight")}
    assert all(tensor.numel() <= 10 for tensor in state.values() if tensor.is_floating_point())
    return {
        name: state[key].double() - state[f"{key}_zero_point"].view(-1, *[1] * (state[key].ndim - 1))
        for name, key in names.items()
    }


@pytest.mark.parametrize(("precision", "target"), [("a16w4", "mediatek"), ("a8w4", "xnnpack"), ("a8w8", "arm")])
def test_pt2_holds_trainings_codes(tmp_path, precision, target):
    model, path, x = nets.trained(precision, target), tmp_path / "net.pt2", nets.held_out()
    qat.export(model, path, x[:2], dynamic_axes={"image": [0]})
    program = torch.export.load(path)
    called = {str(node.target) for node in program.graph.nodes}
    assert "quantized_decomposed.dequantize_per_channel.default" in called
    assert not any("batch_norm" in name for name in called)
    assert nets.steps(model, x, program.module()(x), "head:linear") <= 1
    torch.testing.assert_close(program_codes(path), nets.training_codes(model), rtol=0, atol=0)


def test_pt2_with_groups_and_dynamic_tokens(tmp_path):
    x = torch.randn(4, 5, 64)
    model = nets.calibrated(nn.Sequential(nn.Linear(64, 16)), "a8w4g32", x)
    verification = qat.export(model, tmp_path / "net.pt2", x, verify=True).verification
    assert verification.max_steps is None and verification.max_difference < 1e-5


@pytest.mark.parametrize("precision", ["a8w8", "a8w4"])
def test_xnnpack(tmp_path, precision):
    model, path, x = nets.trained(precision, "xnnpack"), tmp_path / "net.pte", nets.held_out(250)
    assert qat.export(model, path, x[:16]).undelegated == ()
    assert nets.steps(model, x, load_runner(path)(x)[0], "head:linear") <= 1
    data = path.read_bytes()
    # XNNPACK's layouts: channels last, and for it a conv with one input channel is depthwise.
    for codes, order in zip(nets.training_codes(model).values(), [(1, 2, 3, 0), (0, 2, 3, 1), (0, 1)], strict=True):
        assert codes.permute(order).to(torch.int8).numpy().tobytes() in data


@pytest.mark.parametrize(
    ("precision", "accelerator", "steps"),
    # After 16-bit activations, TOSA rescales with a 16-bit multiplier.
    [("a8w8", "ethos-u55-128", 1), ("a8w4", None, 1), ("a16w8", None, 4)],
)
def test_arm_compiles_with_vela_and_agrees_in_tosa(tmp_path, precision, accelerator, steps):
    model, path, x = nets.trained(precision, "arm"), tmp_path / "net.pte", nets.held_out(64)
    result = qat.export(model, path, x[:1], verify=[x], accelerator=accelerator)
    assert result.undelegated == () and b"vela_bin_stream" in path.read_bytes()
    assert "TOSA" in result.verification.runtime
    assert result.verification.max_steps <= steps and result.verification.equal_predictions == 1
    with pytest.raises(qat.QatError, match="Ethos-U"):
        load_runner(path)


def test_arm_takes_all_of_a_mobile_net(tmp_path):
    result = qat.export(
        nets.calibrated(nets.Mobile(), "a8w8", target="arm"), tmp_path / "net.pte", nets.held_out(16), verify=True
    )
    assert result.undelegated == () and result.verification.max_steps <= 1


def test_what_a_delegate_leaves_is_listed(tmp_path):
    model = nets.calibrated(nets.Mobile(), "a8w8", target="xnnpack")
    with pytest.warns(qat.QatWarning, match="not delegated.*aten.mean.dim"):
        result = qat.export(model, tmp_path / "net.pte", nets.held_out(16), verify=True)
    assert result.undelegated == ("aten.mean.dim (1×)",) and result.verification.max_steps <= 1


def test_nothing_delegated_is_an_error(tmp_path):
    x = torch.randn(2, 8)
    model = nets.calibrated(nn.Sequential(nn.LayerNorm(8)), "a8w8", x, "xnnpack", ["placement=every_op"])
    with pytest.raises(qat.QatError, match=r"Nothing was delegated to XNNPACK.*layer_norm"):
        qat.export(model, tmp_path / "net.pte", x)
    assert not list(tmp_path.iterdir())


def test_a_target_without_a_delegate_is_refused_before_training():
    with pytest.raises(qat.QatError, match="target=xnnpack or target=arm"):
        check_format(qat.get_config("a8w8"), "pte")
