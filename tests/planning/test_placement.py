"""Where the default placement puts quantizers: only on what the target runs in integers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import mobilenet_v2, resnet18

import qat
from tests.tools import Apply, levels, ranges, sites


def calibrated(model, x, precision="a8w8", *overrides, **options):
    qat.prepare(model.eval(), qat.get_config(precision, overrides=overrides, **options), x)
    return qat.calibrate(model, [x])


def block():
    def forward(m, x):
        x = m.embed(x)
        return m.head(x + m.down(F.gelu(m.up(m.norm(x)))))

    layers = {name: nn.Linear(16, 16) for name in ("embed", "up", "down", "head")}
    return Apply(forward, norm=nn.LayerNorm(16), **layers)


def seen(model, x, module):
    found = []
    with module.register_forward_hook(lambda _, args, result: found.extend([args[0].clone(), result.clone()])):
        model(x)
    return found


@pytest.mark.parametrize("target", ["onnx", "xnnpack"])
def test_a_residual_stream_with_a_huge_channel_keeps_its_other_channels(target):
    model, x = block(), torch.randn(64, 16)
    model.embed.bias.data[0] = 3000
    model.head = nn.Sequential(nn.LayerNorm(16), model.head)
    exact = seen(model, x, model.norm)[0]
    stream = seen(calibrated(model, x, target=target), x, model.norm)[0]
    assert (stream - exact)[:, 1:].abs().max() < 0.1


def test_every_op_stays_as_a_setting():
    x = torch.randn(64, 16)
    for placement, is_rounded in (("runtime", False), ("every_op", True)):
        model = calibrated(block(), x, "a8w8", f"placement={placement}")
        assert [levels(tensor) <= 256 for tensor in seen(model, x, model.norm)] == [is_rounded] * 2


def test_placement_goes_by_op_and_not_by_width():
    x = torch.randn(64, 16)
    narrow, wide = (ranges(calibrated(block(), x, precision)) for precision in ("a8w8", "a16w8"))
    assert narrow.keys() == wide.keys()
    assert {each.spec.bits for name, each in wide.items() if not name.endswith("weight")} == {16}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*far from its float ones")
@pytest.mark.parametrize("target", ["onnx", "xnnpack"])
@pytest.mark.parametrize("make", [resnet18, mobilenet_v2])
def test_a_conv_net_is_in_integers_from_end_to_end(make, target):
    model = calibrated(make(num_classes=4), torch.randn(2, 3, 32, 32), target=target)
    assert [name for name, site in sites(model).items() if site.float_reason] == []
    # Only the image arrives in float, and for XNNPACK the input of its kernel with float results.
    assert sum(len(site.inputs) for site in sites(model).values()) == 1 + (target == "xnnpack")


def test_a_rule_still_quantizes_an_op_without_a_kernel():
    x = torch.randn(64, 16)
    model = calibrated(block(), x, "a8w8", "rules=[{op:layer_norm,activation:{bits:4}}]")
    assert levels(seen(model, x, model.norm)[1]) <= 16


@pytest.mark.parametrize("target", ["onnx", "xnnpack"])
def test_boxes_and_scores_that_are_concatenated_keep_their_own_resolution(target):
    def head(m, x):
        x = m.stem(x).relu()
        return torch.cat([m.boxes(x).sigmoid() * 640, m.scores(x).sigmoid()], 1).flatten(2)

    model = Apply(head, stem=nn.Conv2d(3, 8, 3), boxes=nn.Conv2d(8, 4, 1), scores=nn.Conv2d(8, 3, 1))
    x = torch.randn(4, 3, 16, 16)
    exact = model(x)
    error = (calibrated(model, x, target=target)(x) - exact).abs()
    assert error[:, 4:].max() < 0.02 and error[:, :4].max() < 640 * 0.02
