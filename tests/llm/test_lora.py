import pytest
import torch
from torch.nn.utils import parametrize

import qat
from qat.tasks.lora import add_lora
from tests.llm.tiny import build, calibrated, logits, tokens


def trained_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_merged_weight_is_what_is_quantized(kind):
    model, merged = build(kind).eval(), build(kind)
    merged.load_state_dict(model.state_dict())
    before = logits(model)
    add_lora(model, 4, alpha=2)
    assert torch.equal(logits(model), before)

    for path, layer in model.named_modules():
        if parametrize.is_parametrized(layer):
            adapter = layer.parametrizations.weight[0]
            adapter.up.data.normal_(std=0.5)
            update = 2 / 4 * adapter.up.data @ adapter.down.data
            merged.get_submodule(path).weight.data += update.T if kind == "gpt2" else update
    expected = logits(calibrated(merged, "w4g32", "methods.rounding=nearest"))
    torch.testing.assert_close(logits(calibrated(model, "w4g32")), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_only_adapters_train_and_a_checkpoint_restores_them(checkpointing):
    model, fresh = build(), build()
    add_lora(model, 4)
    if checkpointing:
        model.gradient_checkpointing_enable()
    calibrated(model, "w3g32").train()
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = model(input_ids=tokens(), labels=tokens(), use_cache=False).loss
        loss.backward()
        optimizer.step()
        qat.step(model)
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    changed = [name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])]
    assert len(changed) == 2 * 7 * 2
    assert all(name.endswith((".up", ".down")) for name in changed)

    add_lora(fresh, 4)
    qat.load(fresh, model.state_dict())
    assert torch.equal(logits(fresh.eval()), logits(model.eval()))


def test_patterns_choose_the_layers():
    model = build()
    add_lora(model, 2, layers="*.1.*.q_proj")
    assert {name.split(".parametrizations")[0] for name in trained_names(model)} == {"model.layers.1.self_attn.q_proj"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "rank must be"),
        ({"rank": 4, "alpha": -1}, "alpha must be"),
        ({"rank": 4, "layers": ["*q_proj", "query"]}, "'query' matches no linear layer"),
    ],
)
def test_bad_settings_leave_the_model_alone(arguments, message):
    model = build()
    before = trained_names(model)
    with pytest.raises(qat.ConfigError, match=message):
        add_lora(model, **arguments)
    assert trained_names(model) == before


def test_adapters_come_once_and_before_prepare():
    with pytest.raises(qat.QatError, match=r"before qat\.prepare"):
        add_lora(calibrated(build(), "w4g32"), 4)
    model = build()
    add_lora(model, 4)
    with pytest.raises(qat.QatError, match="already has"):
        add_lora(model, 4)
