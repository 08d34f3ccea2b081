"""`qat.quantizers` and `qat.disabled`."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.tools import config, gradients, levels, quantize

X = torch.randn(16, 3, 6, 6, generator=torch.Generator().manual_seed(1))
NAMES = ["conv:conv.input", "conv.weight", "relu:relu", "fc.weight", "fc:linear"]


def network():
    norm = nn.BatchNorm2d(4)
    norm.weight.data = torch.tensor([0.5, -2.0, 1.0, 3.0])
    norm.running_var.uniform_(0.5, 2)
    layers = {"conv": nn.Conv2d(3, 4, 3), "norm": norm, "relu": nn.ReLU(), "flat": nn.Flatten(), "fc": nn.Linear(64, 5)}
    return nn.Sequential(OrderedDict(layers)).eval()


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model.train().norm.eval()
    model.norm.requires_grad_(False)
    for _ in range(steps):
        optimizer.zero_grad()
        model(3 * X).square().mean().backward()
        optimizer.step()
        qat.step(model)
    return model.eval()


def rounded(x, handle):
    scale, zero_point, spec = handle.scale, handle.zero_point, handle.spec
    if scale.ndim:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, spec.qmin, spec.qmax)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, spec.qmin, spec.qmax)


def test_handles_have_the_reports_names_and_numbers():
    model = quantize(network(), X)
    handles = qat.quantizers(model)
    rows = {row["quantizer"]: row for row in qat.report(model).sites if row["quantizer"]}
    assert list(handles) == list(rows) == NAMES
    assert handles["relu:relu"].scale.item() == rows["relu:relu"]["scale"]
    assert handles["fc:linear"].zero_point.item() == rows["fc:linear"]["zero_point"]
    observer = handles["conv:conv.input"].observer
    assert (observer.min_val.item(), observer.max_val.item()) == (X.min().item(), X.max().item())
    assert observer.calculate_qparams() == handles["conv:conv.input"].calculate_qparams()


def test_the_handles_grids_are_enough_to_compute_the_model():
    model = quantize(network(), X, "a8w8", "bias=float")
    q, conv, norm = qat.quantizers(model), model.conv, model.norm
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    assert q["conv.weight"].scale.shape == (4,)
    torch.testing.assert_close(q["conv.weight"].observer.max_val, weight.detach().flatten(1).amax(1))
    y = F.conv2d(rounded(X, q["conv:conv.input"]), rounded(weight, q["conv.weight"]), bias)
    y = F.linear(rounded(y.relu(), q["relu:relu"]).flatten(1), rounded(model.fc.weight, q["fc.weight"]), model.fc.bias)
    torch.testing.assert_close(model(X), rounded(y, q["fc:linear"]))


def test_groups_keep_their_shape_and_dynamic_quantizers_store_nothing():
    model = quantize(nn.Sequential(nn.Linear(64, 3)), torch.randn(2, 64), "a8w8", "weight.group_size=32")
    assert qat.quantizers(model)["0.weight"].scale.shape == (3, 2)
    model = quantize(nn.Sequential(nn.Linear(64, 3)), torch.randn(2, 64), "a8w8", "activation.dynamic=true")
    handle = qat.quantizers(model)["0:linear.input"]
    assert handle.scale.numel() == 0
    with pytest.raises(qat.QatError, match="is dynamic"):
        handle.set(-1, 1)


@pytest.mark.parametrize("learned", ["false", "true"])
@pytest.mark.parametrize("name", NAMES)
def test_a_frozen_range_stays_while_the_others_move(name, learned):
    model = quantize(network(), X, "a8w8", f"activation.learned={learned}", f"weight.learned={learned}")
    handles = qat.quantizers(model)
    before = {name: handle.calculate_qparams() for name, handle in handles.items()}
    handles[name].frozen = True
    train(model)
    assert [each for each in NAMES if torch.equal(handles[each].scale, before[each][0])] == [name]
    qat.calibrate(model, [5 * X])
    assert all(map(torch.equal, handles[name].calculate_qparams(), before[name]))
    handles[name].frozen = False
    train(model)
    assert not torch.equal(handles[name].scale, before[name][0])


def test_a_range_set_by_hand_is_used_and_kept():
    model = quantize(network(), X, "a8w8", "activation.learned=true")
    handles = qat.quantizers(model)
    handles["fc:linear"].set(0, 0.255)
    scales = torch.tensor([0.01, 0.02, 0.03, 0.04])
    handles["conv.weight"].set(scale=scales)
    y = train(model)(X)
    assert (y.min().item(), y.max().item()) == (0, pytest.approx(0.255))
    assert handles["fc:linear"].scale.item() == pytest.approx(0.001)
    torch.testing.assert_close(handles["conv.weight"].scale, scales)


def test_ranges_set_by_hand_take_the_place_of_calibration():
    model = qat.prepare(network(), config(), X).eval()
    handles = qat.quantizers(model)
    assert handles["relu:relu"].scale.numel() == 0
    twin = quantize(copy.deepcopy(qat.remove(copy.deepcopy(model))), X)
    for name, known in qat.quantizers(twin).items():
        handles[name].set(scale=known.scale, zero_point=known.zero_point)
    torch.testing.assert_close(model(X), twin(X))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("relu:relu", {"low": 1}, "either to low and high"),
        ("relu:relu", {"low": 1, "high": 0}, "must not exceed"),
        ("relu:relu", {"low": 0, "high": float("nan")}, "high must be finite"),
        ("relu:relu", {"scale": 0.1}, "needs a zero_point"),
        ("relu:relu", {"scale": 0.1, "zero_point": 0.5}, "must be an integer"),
        ("relu:relu", {"scale": 0.1, "zero_point": 999}, "must be an integer"),
        ("fc.weight", {"scale": 0.0}, "must be positive"),
        ("fc.weight", {"scale": [0.1, 0.2]}, r"has 5 range\(s\), but scale has 2"),
        ("fc.weight", {"scale": 0.1, "zero_point": 3}, "its zero_point is 0"),
    ],
)
def test_a_bad_range_is_refused_and_changes_nothing(name, given, message):
    handle = qat.quantizers(quantize(network(), X))[name]
    before = handle.scale
    with pytest.raises(qat.QatError, match=message):
        handle.set(**given)
    assert torch.equal(handle.scale, before) and not handle.frozen


def test_mistyped_names_are_errors():
    handles = qat.quantizers(quantize(network(), X))
    with pytest.raises(KeyError, match=r"Similar: fc\.weight"):
        handles["fc.weights"]
    with pytest.raises(AttributeError):
        handles["fc.weight"].freeze = True
    with pytest.raises(qat.QatError, match="not prepared"):
        qat.quantizers(network())


@pytest.mark.parametrize("training", [False, True])
def test_only_the_enabled_quantizer_rounds(training):
    exact = network()
    model = quantize(copy.deepcopy(exact), X)
    handles = qat.quantizers(model)
    model.train(training).norm.eval()
    model(X), model(X)  # so that the weights already share a launch
    for handle in handles.values():
        handle.enabled = False
    assert torch.equal(model(X), exact(X))
    torch.testing.assert_close(gradients(model, X), gradients(exact, X))
    handles["relu:relu"].enabled = True
    torch.testing.assert_close(model(X), exact[3:](rounded(exact[:3](X), handles["relu:relu"])))


def test_the_mapping_prints_as_a_table():
    handles = qat.quantizers(quantize(network(), X))
    handles["relu:relu"].set(0, 2.55)
    head, _, *rows = str(handles).splitlines()
    assert head.split() == ["quantizer", "grid", "scale", "zero", "point", "state"]
    assert " ".join(rows[2].split()) == "relu:relu 8 bits affine per tensor 0.01 -128 frozen"


@pytest.mark.parametrize("training", [False, True])
def test_disabled_runs_in_float_and_leaves_no_trace(training):
    exact = network().train(training)
    model = quantize(copy.deepcopy(exact), X).train(training)
    before = {name: handle.scale for name, handle in qat.quantizers(model).items()}
    with pytest.raises(ZeroDivisionError), qat.disabled(model):
        assert torch.equal(model(9 * X), exact(9 * X))
        raise ZeroDivisionError
    qat.step(model)
    assert torch.equal(qat.quantizers(model)["fc:linear"].scale, before["fc:linear"])
    assert levels(model(torch.randn(200, 3, 6, 6))) <= 256


def test_a_submodule_has_its_own_handles_and_can_be_disabled_alone():
    model = quantize(network(), X)
    assert list(qat.quantizers(model.fc)) == ["fc.weight", "fc:linear"]
    hidden = model[:4](X)
    with qat.disabled(model.fc):
        assert torch.equal(model(X), F.linear(hidden, model.fc.weight, model.fc.bias))
    assert all(handle.enabled for handle in qat.quantizers(model).values())


def test_disabled_covers_quantizers_placed_by_hand():
    model = nn.Sequential(qat.FakeQuantize().calibrate(X))
    with qat.disabled(model):
        assert torch.equal(model(5 * X), 5 * X)
    assert levels(model.eval()(5 * X)) <= 256 and model(5 * X).max() < X.max() + 0.1


def switches(model):
    return {name: (handle.frozen, handle.enabled) for name, handle in qat.quantizers(model).items()}


def test_copies_and_checkpoints_keep_the_switches():
    model = quantize(network(), X)
    before, untouched = copy.deepcopy(model.state_dict()), switches(model)
    qat.quantizers(model)["conv.weight"].frozen = True
    qat.quantizers(model)["relu:relu"].enabled = False
    expected = {**untouched, "conv.weight": (True, True), "relu:relu": (False, False)}
    prepared, fresh = quantize(network(), X), network()
    prepared.load_state_dict(model.state_dict())
    qat.load(fresh, model.state_dict())
    for other in (copy.deepcopy(model), prepared, fresh):
        assert switches(other) == expected
        assert torch.equal(other(X), model(X))
    model.load_state_dict(before)
    assert switches(model) == untouched
