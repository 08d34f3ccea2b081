"""A checkpoint holds what resuming needs of each range, and no more."""

import copy

import pytest
import torch
from torch import nn

import qat


def trained(model, x, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        qat.step(model)
    return model


@pytest.mark.parametrize(
    ("overrides", "size"),
    [([], 17), (["weight.learned=false"], 9), (["weight.mapping=symmetric"], 17), (["weight.mapping=affine"], 37)],
)
def test_bytes_for_each_range_of_a_weight(overrides, size):
    config, x = qat.get_config("w4g32", overrides=["schedule.compensate=null", *overrides]), torch.randn(8, 256)
    plain = nn.Sequential(nn.Linear(256, 64))
    model = trained(qat.calibrate(qat.prepare(copy.deepcopy(plain), config, (x,)), [x]), x)
    state = copy.deepcopy(model.state_dict())
    assert sum(value.nbytes for key, value in state.items() if ".tables." in key) == size * 64 * 256 // 32

    resumed = qat.prepare(plain, config, (x,))
    resumed.load_state_dict(state)
    observer = qat.quantizers(resumed)["0.weight"].observer
    assert (observer.min_val < observer.max_val).all()
    assert torch.equal(trained(resumed, x)(x), trained(model, x)(x))


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_ranges_and_weights_may_come_in_pieces_in_any_order(order):
    x = torch.randn(8, 32)
    nets = (nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)) for _ in range(2))
    model, other = (qat.calibrate(qat.prepare(net, "w4g32", (x,)), [x]).eval() for net in nets)
    for key, value in list(model.state_dict().items())[::order]:
        other.load_state_dict({key: value}, strict=False)
    assert torch.equal(other(x), model(x))
    other.load_state_dict({"0.weight": -model[0].weight}, strict=False)
    with pytest.warns(qat.QatWarning, match="weights have changed"):
        other(x)
