import copy

import pytest
import torch
from torch import nn

import qat
from tests.methods.nets import Residual, calibrated, config, images, mlp

EQUALIZE = config("methods.equalize=true", per_channel=False)


class Between(nn.Module):
    def __init__(self, function, returns_hidden=False):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.function, self.returns_hidden = function, returns_hidden

    def forward(self, x):
        hidden = self.function(self.first(x))
        return (self.second(hidden), hidden) if self.returns_hidden else self.second(hidden)


def uneven(model):
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.copy_(torch.logspace(-1, 1, len(module.weight)) * torch.randn_like(module.weight).sign())
                module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
    return model.eval()


def changed_by_prepare(model, x, settings=EQUALIZE):
    """The names of the tensors that moved, once the float function is shown to be the same."""
    before = copy.deepcopy(model.eval())
    parameters = list(model.parameters())
    qat.remove(qat.prepare(model, settings, x))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    other = torch.randn_like(x)
    torch.testing.assert_close(model(other), before(other), rtol=1e-4, atol=1e-4)
    return {name for name, value in model.state_dict().items() if not torch.equal(value, before.state_dict()[name])}


def test_reaches_through_norms_sums_pooling_and_flatten():
    changed = changed_by_prepare(uneven(Residual()), images()[0])
    assert {"stem.1.weight", "branch.0.weight", "branch.3.weight", "branch.4.bias", "head.weight"} <= changed


def test_two_layers_end_with_matching_ranges():
    model = mlp(5, 7, 3)
    model[0].weight.data *= torch.logspace(-0.7, 0.7, 7)[:, None]
    changed_by_prepare(model, torch.randn(4, 5))
    ratio = model[0].weight.abs().amax(1) / model[2].weight.abs().amax(0)
    torch.testing.assert_close(ratio, ratio[:1].expand(7))


def test_grouped_and_transposed_convolutions():
    model = nn.Sequential(
        nn.Conv2d(2, 8, 1),
        nn.LeakyReLU(),
        nn.ConvTranspose2d(8, 6, 2, groups=2),
        nn.PReLU(6),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 9, 1, groups=3),
    )
    assert changed_by_prepare(model, images()[0]) == {"0.weight", "0.bias", "2.weight", "2.bias", "5.weight"}


@pytest.mark.parametrize(
    "model",
    [
        lambda: Between(nn.ReLU6()),
        lambda: Between(nn.GELU()),
        lambda: Between(lambda x: x.flip(-1)),
        lambda: Between(lambda x: x + 1),
        lambda: Between(torch.relu, returns_hidden=True),
        lambda: nn.Sequential(shared := nn.Linear(6, 6), nn.ReLU(), shared),
    ],
)
def test_leaves_alone_what_would_change_the_function(model):
    assert not changed_by_prepare(model(), torch.randn(4, 6))


def test_one_unsafe_junction_does_not_stop_the_others():
    model = nn.Sequential(Between(lambda x: x.roll(1, -1)), nn.ReLU(), nn.Linear(6, 2))
    assert changed_by_prepare(model, torch.randn(4, 6)) == {"0.second.weight", "0.second.bias", "2.weight"}


def test_per_channel_weights_stay():
    assert not changed_by_prepare(uneven(Residual()), images()[0], config("methods.equalize=true"))


def test_zero_gains_and_zero_layers_stay_finite():
    model = uneven(Residual())
    model.stem[1].weight.data[2] = 0
    model.branch[4].weight.data.zero_()
    assert changed_by_prepare(model, images()[0])


def test_a_computed_weight_is_named():
    model = mlp(4, 4, 4)
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.warns(qat.QatWarning, match="leaves out 1 sharded or computed"):
        qat.prepare(model, EQUALIZE, torch.randn(2, 4))


def test_rescues_uneven_channels_also_when_they_are_loaded_after_prepare():
    reference = mlp(8, 16, 4)
    factors = torch.logspace(-0.8, 0.8, 16)
    reference[0].weight.data *= factors[:, None]
    reference[0].bias.data *= factors
    reference[2].weight.data /= factors
    x = torch.randn(256, 8)
    errors = []
    for settings in (config(per_channel=False), EQUALIZE):
        model = qat.prepare(mlp(8, 16, 4), settings, x)
        model.load_state_dict(reference.state_dict())
        errors.append((qat.calibrate(model, [x]).eval()(x) - reference(x)).square().mean())
    assert errors[1] < errors[0] / 10


def test_calibrating_again_leaves_the_weights():
    model = calibrated(uneven(Residual()), EQUALIZE, images())
    model.head.weight.data[:, 0] *= 9
    before = model.head.weight.clone()
    assert torch.equal(qat.calibrate(model, images()).head.weight, before)


def inverted_residual():
    """Its hidden channels differ 100-fold in size, and the last of them reaches 6."""
    sizes = torch.cat([torch.logspace(-2.3, -0.3, 11), torch.tensor([20.0])])
    convs = nn.Conv2d(2, 12, 1, bias=False), nn.Conv2d(12, 12, 3, groups=12, bias=False), nn.Conv2d(12, 4, 1)
    model = nn.Sequential(convs[0], nn.BatchNorm2d(12), nn.ReLU6(), convs[1], nn.BatchNorm2d(12), nn.ReLU6(), convs[2])
    model[1].weight.data = sizes.clone()
    model[3].weight.data /= sizes.clamp(max=1).view(-1, 1, 1, 1)
    return model.eval()


def test_passes_relu6_in_the_channels_that_stay_below_six():
    reference, (*batches, x) = inverted_residual(), images(5)
    plain, equalized = (calibrated(copy.deepcopy(reference), c, batches) for c in (config(per_channel=False), EQUALIZE))
    errors = [(model.eval()(x) - reference(x)).square().mean() for model in (plain, equalized)]
    assert errors[1] < errors[0] / 2
    assert (reference[:2](x)[:, -1] > 6).any()
    assert equalized[1].weight[-1] == reference[1].weight[-1]
    torch.testing.assert_close(qat.remove(equalized)(x), reference(x))


def test_a_channel_grows_only_as_far_as_relu6_leaves_room():
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU6(), nn.Linear(2, 1))
    model[0].weight.data, model[2].weight.data = torch.tensor([[1.0], [0.03]]), torch.tensor([[0.03, 1.0]])
    x = torch.linspace(0, 60, 16)[:, None]
    expected = model(x)
    qat.remove(qat.calibrate(qat.prepare(model, EQUALIZE, x), [x], forward=torch.enable_grad()(model)))
    assert 2 * 1.8 < model[0](x)[:, 1].max() < 6
    torch.testing.assert_close(model(x), expected)
