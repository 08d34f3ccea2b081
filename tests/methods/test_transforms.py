"""Smoothing and rotations: they keep the float function, win where channels are uneven, and name what they leave."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import qat
from qat.methods.transforms.rotation import orthogonal
from tests.methods.nets import calibrated, config, train

SMOOTH, ROTATE = "methods.smooth=true", "methods.rotate=true"
WIDE = "weight.bits=8"
WIDTH, HEAD = 24, 6


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Decoder(nn.Module):
    """One block, with four heads of queries on two of values, and a gated MLP."""

    def __init__(self, norm=RMSNorm, bias=False, between=lambda x: x):
        super().__init__()
        self.embed, self.between = nn.Embedding(20, WIDTH), between
        self.norms = nn.ModuleList(norm(WIDTH) for _ in range(3))
        for name, width in {"q": 24, "k": 12, "v": 12, "o": 24, "gate": 24, "up": 24, "down": 24, "head": 20}.items():
            self.add_module(name, nn.Linear(WIDTH, width, bias=bias))
        with torch.no_grad():
            for parameter in self.norms.parameters():
                parameter.uniform_(0.5, 1.5)

    def forward(self, ids):
        x = self.embed(ids)
        h = self.norms[0](x)
        q, k, v = (layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))
        x = self.between(x)
        h = self.norms[1](x)
        x = x + self.down(F.silu(self.gate(h)) * self.up(h))
        return self.head(self.norms[2](x))


def ids(count=2, seed=0):
    return list(torch.randint(20, (count, 8, 10), generator=torch.Generator().manual_seed(seed)))


@torch.no_grad()
def with_large_channels(model):
    """The same function, with a channel 32 times as large behind each norm, in the values and behind the gate."""
    for norm, readers in zip(
        model.norms, ((model.q, model.k, model.v), (model.gate, model.up), (model.head,)), strict=True
    ):
        for parameter in norm.parameters():
            parameter[3] *= 32
        for layer in readers:
            layer.weight[:, 3] /= 32
    for writer, row, reader, columns in ((model.v, 7, model.o, [13, 19]), (model.up, 2, model.down, [2])):
        for parameter in writer.parameters():
            parameter[row] *= 32
        reader.weight[:, columns] /= 32
    return model


@torch.no_grad()
def noise(model, reference, x):
    exact = reference.eval()(x).float()
    return float((model.eval()(x) - exact).square().sum() / exact.square().sum())


def changed(model, reference):
    before = reference.state_dict()
    return {name for name, value in model.named_parameters() if not torch.equal(value, before[name])}


def transformed(reference, *overrides, batches=None):
    """A copy, once its float function is shown to be the same on other inputs."""
    *batches, x = batches or ids(3)
    model = calibrated(copy.deepcopy(reference), config(WIDE, *overrides), batches)
    with qat.disabled(model):
        assert noise(model, reference, x) < (1e-3 if next(model.parameters()).dtype == torch.bfloat16 else 1e-10)
    return model


@pytest.mark.parametrize(("norm", "bias"), [(RMSNorm, False), (nn.RMSNorm, True), (nn.LayerNorm, True)])
def test_smoothing_finds_norms_gates_and_shared_value_heads(norm, bias):
    reference = with_large_channels(Decoder(norm, bias))
    plain, smoothed, x = transformed(reference), transformed(reference, SMOOTH), ids(1, seed=1)[0]
    assert changed(smoothed, reference) >= {f"{name}.weight" for name in ("norms.0", "norms.2", "o", "down")}
    assert noise(smoothed, reference, x) < noise(plain, reference, x) / 20


def test_with_weights_alone_smoothing_gets_back_to_the_error_without_large_channels():
    even = Decoder()
    uneven = with_large_channels(copy.deepcopy(even))
    floor, plain, smoothed = (
        noise(transformed(model, "activation=null", "weight.bits=4", *more), even, ids(1, seed=1)[0])
        for model, more in ((even, ()), (uneven, ()), (uneven, (SMOOTH,)))
    )
    assert smoothed - floor < (plain - floor) / 4


def test_smoothing_leaves_a_norm_that_also_feeds_a_sum():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    layer.norm1.weight.data[0] = 30
    reference = nn.Sequential(layer, nn.Linear(8, 2))
    layer.norm2.weight.data[0], reference[1].weight.data[:, 0] = 30, 0.01
    names = changed(transformed(reference, SMOOTH, batches=list(torch.randn(3, 8, 5, 8))), reference)
    assert "0.norm2.weight" in names
    assert "0.norm1.weight" not in names


@pytest.mark.parametrize("size", [1, 2, 9, 64, 576])
def test_the_matrix_is_orthogonal_and_even(size):
    for keeps_mean in (False, True):
        matrix = orthogonal(size, keeps_mean)
        torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    torch.testing.assert_close(torch.ones(size) @ matrix, torch.ones(size))
    assert orthogonal(size).abs().max() <= (2 / size) ** 0.5 + 1e-6


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize(
    ("norm", "bias", "dtype"),
    [
        (RMSNorm, False, torch.float32),
        (RMSNorm, False, torch.bfloat16),
        (nn.LayerNorm, True, torch.float32),
        (nn.LayerNorm, False, torch.float32),
    ],
)
def test_a_rotation_spreads_a_large_channel_of_the_stream(norm, bias, dtype):
    reference = Decoder(norm, bias).to(dtype)
    reference.embed.weight.data[:, 5] = 20
    model = transformed(reference, ROTATE)
    assert changed(model, reference) >= {name for name, value in model.named_parameters() if value.ndim == 2}
    assert model.embed.weight.abs().max() < 11
    torch.testing.assert_close(
        *(each.embed.weight.float().norm(dim=1) for each in (model, reference)), rtol=0.01, atol=0
    )


def test_a_rotation_wins_with_four_bit_activations():
    reference = Decoder()
    reference.embed.weight.data[:, 5] = 20
    for layer in (reference.q, reference.k, reference.v, reference.gate, reference.up, reference.head):
        layer.weight.data[:, 5] = 0
    errors = [
        noise(transformed(reference, "activation.bits=4", *more), reference, ids(1, seed=1)[0])
        for more in ((), (ROTATE,))
    ]
    assert errors[1] < errors[0] / 2


def tied():
    model = Decoder()
    model.head.weight = model.embed.weight
    return model


def parametrized():
    model = Decoder()
    nn.utils.parametrizations.weight_norm(model.up)
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (tied, "embed:embedding shares its weight with head:linear"),
        (parametrized, "up:linear has a sharded or computed weight"),
        (lambda: Decoder(between=torch.tanh), ":tanh writes to it"),
        (lambda: Decoder(between=nn.LayerNorm(WIDTH)), "the result of between:layer_norm is added to others"),
        (lambda: Decoder(between=lambda x: x.flip(-1)), "changed the model's outputs"),
        (lambda: Decoder(between=lambda x: x + 1), "changed the model's outputs"),
    ],
)
def test_a_stream_that_cannot_turn_is_named_and_the_values_still_do(build, cause):
    reference = build()
    with pytest.warns(qat.QatWarning, match=f"methods.rotate leaves out the residual stream .*{cause}"):
        assert changed(transformed(reference, ROTATE), reference) == {"v.weight", "o.weight"}


def test_under_strict_a_refusal_leaves_the_weights():
    reference = Decoder(between=lambda x: x.flip(-1))
    model = copy.deepcopy(reference)
    with pytest.raises(qat.QatError, match="leaves out the residual stream"):
        calibrated(model, config(ROTATE, SMOOTH, "strict=true"), ids())
    assert not changed(model, reference)


def test_a_checkpoint_holds_the_transforms_and_refuses_a_model_that_ties_them_away():
    model, x = transformed(Decoder(), ROTATE, SMOOTH).eval(), ids(1)[0]
    loaded = qat.load(Decoder(), model.state_dict()).eval()
    assert torch.equal(loaded(x), model(x))
    assert not changed(qat.calibrate(loaded, ids()), model)
    with pytest.raises(qat.QatError, match=r"ties head\.weight to embed\.weight"):
        qat.load(tied(), model.state_dict())


def test_dynamic_grids_alone_get_the_transforms_once():
    reference = Decoder()
    model = transformed(reference, ROTATE, "weight=null", "activation.granularity=token")
    assert "embed.weight" in changed(model, reference)
    once = copy.deepcopy(model)
    assert not changed(qat.calibrate(model, ids()), once)


def test_training_without_calibration_says_that_they_have_not_acted():
    batches = list(torch.randn(1, 4, 3))
    with pytest.warns(qat.QatWarning, match="No weight has been changed by methods.smooth"):
        train(qat.prepare(nn.Sequential(nn.Linear(3, 2)), config(SMOOTH), batches[0]), batches)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_callback_applies_them_and_the_file_has_no_more_ops(precision, tmp_path, caplog):
    import lightning
    import onnx

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch).mT, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    reference, x = with_large_channels(Decoder()), ids(1)[0]
    settings = qat.get_config("a8w8", overrides=[ROTATE, SMOOTH, "methods.clip=true", "methods.correct_bias=false"])
    task, callback = Task(copy.deepcopy(reference)), qat.QuantizationAwareTraining(settings)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", precision=precision, callbacks=callback, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(ids(4), batch_size=None))
    assert "embed.weight" in changed(task.net, reference)
    assert "methods.clip leaves" not in caplog.text
    with qat.disabled(task):
        assert noise(task.net, reference, x) < 1e-10
    if precision == "32-true":
        counts = []
        for model in (task.net, calibrated(reference, "a8w8", [x])):
            with warnings.catch_warnings(action="ignore"):  # so small a file may be slower than float
                qat.export(model, tmp_path / "model.onnx", x)
            counts.append(len(onnx.load(tmp_path / "model.onnx").graph.node))
        assert counts[0] <= counts[1]


def test_a_calibration_that_fails_leaves_the_weights():
    reference = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    reference[0].weight.data[0], x = 30, torch.randn(16, 8)
    model = qat.prepare(copy.deepcopy(reference), config(SMOOTH, "methods.equalize=true", per_channel=False), x)
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        qat.calibrate(model, [*[x] * 4, x[:, :3]])
    assert not changed(model, before)


class LateReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.usual, self.rare = nn.LayerNorm(8), nn.Linear(8, 2), nn.Linear(8, 2)
        self.norm.weight.data[0], self.usual.weight.data[:, 0] = 30, 0.01

    def forward(self, x):
        x = self.norm(x)
        return self.usual(x) if len(x) > 1 else self.rare(x)


def test_a_branch_that_calibration_meets_late_undoes_them():
    reference, batches = LateReader(), list(torch.randn(5, 16, 8))
    assert changed(transformed(reference, SMOOTH, batches=batches), reference)
    with pytest.warns(qat.QatWarning, match="has met rare:linear .* They are undone"):
        model = transformed(reference, SMOOTH, batches=[*batches, *torch.randn(2, 1, 8)])
    assert not changed(model, reference)
    assert noise(model, reference, batches[0]) < 0.05


def _rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = calibrated(with_large_channels(Decoder()), config(ROTATE, SMOOTH, "methods.clip=true"), ids(2 + rank, rank))
    torch.save(model.state_dict(), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_with_different_data_make_the_same_changes(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path,), 2)
    torch.testing.assert_close(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_transformers_reads_the_turned_model_back(kind, tmp_path):
    import transformers

    from tests.llm import tiny

    model = tiny.build(kind, tie_word_embeddings=False).eval()
    reference, inputs = copy.deepcopy(model), {"input_ids": tiny.tokens()}  # with its cache
    with warnings.catch_warnings():
        warnings.simplefilter("error", qat.QatWarning)
        calibrated(model, qat.get_config("w4g32", overrides=[ROTATE, SMOOTH, "methods.rounding=nearest"]), [inputs])
    qat.remove(model).save_pretrained(tmp_path)
    assert changed(model, reference) >= {name for name, value in model.named_parameters() if value.ndim == 2}
    read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(tiny.logits(read), tiny.logits(reference), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_weights_under_adapters_stay():
    import peft

    from tests.llm import tiny

    model = peft.get_peft_model(tiny.build(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    reference = copy.deepcopy(model)
    with pytest.warns(qat.QatWarning, match="PEFT") as said:
        tiny.calibrated(model, "a8w8", ROTATE, SMOOTH, "methods.equalize=true", "per_channel=false")
    for words in ("goes without methods.rotate and methods.smooth", "Equalization leaves out"):
        assert any(words in str(each.message) for each in said)
    assert not changed(model, reference)
