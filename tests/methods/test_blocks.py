import pytest
import torch
import torchvision
from torch import nn

import qat
from qat.methods.blocks import blocks_of
from qat.simulation.core import simulation_of
from tests.llm.tiny import build


def blocks(model, x, precision="a8w8", **options):
    return blocks_of(simulation_of(qat.prepare(model, precision, x)), **options)


def test_a_resnet_has_its_residual_blocks_between_the_stem_and_the_head():
    found = blocks(torchvision.models.resnet18(), torch.randn(2, 3, 32, 32))
    assert found == ["conv1", *(f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)), "fc"]


@pytest.mark.parametrize(("kind", "stack"), [("gpt2", "transformer.h"), ("llama", "model.layers")])
def test_a_transformer_has_its_layers(kind, stack):
    model = build(kind)
    expected = [f"{stack}.{index}" for index in range(len(model.get_submodule(stack)))]
    assert blocks(model, torch.randint(8, (2, 8)), "w4g32") == expected


def test_a_module_that_is_never_called_gives_way_to_its_layers():
    def make():
        return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), nn.Linear(4, 4))

    assert blocks(make(), torch.randn(2, 4)) == ["0", "1"]
    assert blocks(make(), torch.randn(2, 4), called={"", "0.0", "0.2", "1"}) == ["0.0", "0.2", "1"]
    assert blocks(nn.Linear(4, 4), torch.randn(2, 4)) == [""]
