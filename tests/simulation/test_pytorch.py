"""A prepared model under PyTorch's own machinery."""

import copy
import importlib
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import qat
from qat.simulation.core import simulation_of
from tests import zoo
from tests.backends.oracle import DEVICE
from tests.tools import Apply, Residual, config, gradients, levels, quantize, ranges
from tests.zoo import output, sqnr

# Four bits make a difference between two paths plain, and leave a random model far from float.
pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning", "ignore:As a4w4.*far from its float ones")
LEARNED = ("activation.learned=true", "weight.learned=true")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def train_step(model, *inputs):
    found = gradients(model.train(), *inputs)
    qat.step(model)
    return found, {name: found.scale for name, found in ranges(model).items()}


@pytest.mark.parametrize("overrides", [(), LEARNED])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_works_and_shares_nothing(clone, overrides):
    x = torch.randn(4, 3, 8, 8)
    model = quantize(Residual(), x, "a8w8", *overrides, per_channel=False)
    train_step(model, x)
    twin, before = clone(model), copy.deepcopy(model.state_dict())
    results = [train_step(twin, 3 * x) for _ in range(2)]
    twin.load_state_dict(twin.state_dict())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([train_step(model, 3 * x) for _ in range(2)], results, rtol=0, atol=0)
    qat.remove(twin)
    assert not any(key.startswith("_qat") for key in twin.state_dict())
    assert simulation_of(model) is not None


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_casting_the_model_leaves_scales_in_float32(dtype):
    x = torch.randn(4, 3, 8, 8)
    model = quantize(Residual(), x)
    expected, before = model(x), ranges(model)
    result = model.to(dtype)(x.to(dtype))
    assert result.dtype == dtype
    assert sqnr(expected, result) > 25
    assert all(torch.equal(found.scale, before[name].scale) for name, found in ranges(model).items())
    assert all(found.dtype == torch.float32 for found in train_step(model, x.to(dtype))[1].values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("overrides", [(), LEARNED])
def test_ranges_follow_the_model_to_a_device(overrides):
    x = torch.randn(4, 3, 8, 8)
    model = quantize(Residual(), x, "a8w8", *overrides)
    expected = model(x)
    nn.Sequential(model).cuda()
    assert sqnr(expected, model(x.cuda()).cpu()) > 30
    assert all(scale.is_cuda for scale in train_step(model, x.cuda())[1].values())
    assert all(scale.is_cpu for scale in train_step(model.cpu(), x)[1].values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["unet", "llama"])
def test_autocast(name, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = zoo.build(name)
    batch = {key: value.to(device) for key, value in inputs(2, 8).items()}
    expected = output(quantize(model.to(device), batch)(**batch))
    with torch.autocast(device, dtype):
        result = output(model(**batch))
        loss = output(model.train()(**batch)).float().square().mean()
    loss.backward()
    assert result.dtype == dtype
    assert sqnr(expected, result) > 20
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_hooks_and_parametrizations_keep_working():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1)).eval()
    parametrizations.weight_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    seen = []
    model[0].register_forward_hook(lambda module, inputs, result: seen.append((result, result.abs().mean())))
    model[3].register_forward_hook(lambda module, inputs, result: result * 2)
    x = torch.randn(4, 2, 16)
    expected = model(x)
    quantize(model, x, "a16w16", "strict=true")
    assert sqnr(expected, model(x)) > 60
    torch.testing.assert_close(seen[-1], seen[0], atol=1e-3, rtol=0)
    assert simulation_of(model).plan.float_parameters == {}

    prune.l1_unstructured(model[3], "weight", 0.5)  # after prepare, too
    for _ in range(2):
        assert train_step(model, x)[0].keys() == dict(model.named_parameters()).keys()


class Recomputed(nn.Module):
    """Checkpoints a function that holds bare ops, and one layer twice at very different magnitudes."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.reentrant = None

    def block(self, x):
        return torch.tanh(self.shared(x) * 0.3) + x

    def forward(self, x):
        x = self.maybe(lambda x: self.norm(self.first(x)).relu_(), x)
        return self.maybe(self.block, self.maybe(self.block, x) * 30)

    def maybe(self, function, x):
        return function(x) if self.reentrant is None else checkpoint(function, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("overrides", [(), LEARNED, ("activation.observer=histogram",)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(reentrant, overrides):
    x = torch.randn(16, 8, requires_grad=True)
    model = quantize(Recomputed(), x, "a4w4", *overrides, per_channel=False)
    twin = copy.deepcopy(model)
    twin.reentrant = reentrant
    found, scales = train_step(twin, x)
    expected, expected_scales = train_step(model, x)
    torch.testing.assert_close(found, expected)
    for name in scales.keys() - {"first.weight"}:  # recomputing moves BatchNorm's statistics twice, in float too
        torch.testing.assert_close(scales[name], expected_scales[name])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_checkpointing_of_transformers(name, reentrant):
    model, inputs = zoo.build(name)
    batch = {**inputs(), "use_cache": False}
    expected = gradients(quantize(model, batch, "a4w4").train(), **batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model, **batch), expected)


def test_recomputation_behind_our_back_raises():
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(context, layer, x):
            context.run = lambda: layer(x)
            return layer(x)

        @staticmethod
        def backward(context, gradient):
            return None, context.run()

    x = torch.randn(3, 4, requires_grad=True)
    model = quantize(Apply(lambda self, x: Again.apply(self.layer, x), layer=nn.Linear(4, 4)), x).train()
    with pytest.raises(qat.QatError, match=r"torch\.utils\.checkpoint"):
        model(x).sum().backward()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_with_a_cache(name):
    model, _ = zoo.build(name)
    prompt = torch.randint(1, 100, (2, 6))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    quantize(model, {"input_ids": expected.sequences}, "a16w16", "strict=true")
    assert torch.equal(model.generate(prompt, **options).sequences, expected.sequences)
    quantize(qat.remove(model), {"input_ids": expected.sequences}, "a4w8")
    assert levels(torch.stack(model.generate(prompt, **options).logits)) <= 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v3", "vit", "encoder", "gpt2", "llama"])
def test_compiles_into_one_graph(name):
    model, inputs = zoo.build(name)
    if name == "mobilenet_v3":
        model = nn.Sequential(model.features[:2])
    batch = {("input" if name == "mobilenet_v3" else key): value for key, value in inputs().items()}
    quantize(model, batch, "a4w4")
    if name == "vit":  # timm may resize its position table whenever it is traced
        qat.calibrate(model, [batch, inputs(4, 24)])
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(output(compiled(**batch)), output(model(**batch)))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "overrides"), [("inductor", ()), ("aot_eager", LEARNED)])
def test_compiled_training_agrees_with_eager(backend, overrides):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(4, 3, 8, 8, device=device)
    model = quantize(Residual().to(device), x, "a4w4", *overrides)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend=backend)
    for _ in range(2):
        (expected, expected_scales), (found, scales) = train_step(model, 2 * x), train_step(compiled, 2 * x)
        torch.testing.assert_close(list(found.values()), list(expected.values()), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(scales, expected_scales, atol=0, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize("precision", ["a8w8", "a8w4g32"])
def test_compiled_passes_run_each_activation_as_one_op_with_the_values_of_eager(kernels, precision):
    x = torch.randn(2, 4, 32, device=DEVICE)
    net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32)).to(DEVICE)
    model, graphs = qat.calibrate(qat.prepare(net, precision, (x,)), [x]), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend=backend)
    with qat.set_backend(kernels):
        for contrast in (2, 3):  # beyond the ranges, so that gradients are stopped and ranges move
            (expected, expected_scales), (found, scales) = (train_step(m, contrast * x) for m in (model, compiled))
            torch.testing.assert_close(list(found.values()), list(expected.values()))
            torch.testing.assert_close(scales, expected_scales)
        with torch.no_grad():
            torch.testing.assert_close(compiled.eval()(x), model.eval()(x))
    activations = len(simulation_of(model).quantizers) - 3
    assert [code.count("qat.activation") + code.count("qat.dynamic") for code in graphs] == [activations] * 2


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [(), LEARNED, ("weight.granularity=tensor",)])
@pytest.mark.parametrize(
    ("kernels", "compiler"), [("torch_builtins", None), ("torch_builtins", "aot_eager"), ("auto", "inductor")]
)
def test_a_step_before_the_backward_pass_leaves_its_gradients(kernels, compiler, overrides):
    net = nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 4, 1)).to(DEVICE)
    model, found = quantize(net, x := torch.randn(16, 8, 3, device=DEVICE), "a4w4", *overrides).train(), []
    for steps in (False, True):
        twin = copy.deepcopy(model)
        run = torch.compile(twin, fullgraph=True, backend=compiler) if compiler else twin
        with qat.set_backend(kernels):
            gradients(run, 3 * x)
            twin.zero_grad()
            loss = run(2 * x).square().sum()
            if steps:
                qat.step(twin)
            loss.backward()
        found.append([parameter.grad for parameter in twin.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_compiling_around_a_graph_break_or_only_a_part():
    model, inputs = zoo.build("branching")
    batches = [inputs()["x"]]
    batches.append(-batches[0])
    qat.calibrate(qat.prepare(model, config("a4w4"), batches[0]), batches)
    whole, part = torch.compile(copy.deepcopy(model), backend="aot_eager"), copy.deepcopy(model)
    for module in part.children():
        module.compile(backend="aot_eager")
    for x in batches:
        expected = list(gradients(model.train(), x).values())
        torch.testing.assert_close(list(gradients(whole.train(), x).values()), expected)
        torch.testing.assert_close(list(gradients(part.train(), x).values()), expected)


def test_an_op_that_the_compiler_hides_is_never_left_in_float():
    x = torch.randn(16, 8)
    model = quantize(
        Apply(lambda self, x: abs(F.hardsigmoid(self.layer(x)).sub_(0.4)), layer=nn.Linear(8, 8)), x, "a4w4"
    )
    try:
        result = torch.compile(model, backend="aot_eager")(x)
    except Exception as error:  # whether the compiler shows abs() to a mode depends on its version
        assert "hides abs() from qat" in str(error)
    else:
        assert torch.equal(result, model(x))


def test_compiled_checkpointing_is_right_or_raises():
    x = torch.randn(16, 8, requires_grad=True)
    model = quantize(Recomputed(), x, "a4w4", "methods.rounding=nearest").train()
    expected = gradients(model, x)
    model.reentrant = False
    with pytest.raises(Exception, match="qat cannot see inside a compiled checkpoint"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.compiler.reset()
    found = gradients(torch.compile(model, backend="aot_eager"), x)
    torch.testing.assert_close(list(found.values()), list(expected.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "vit", "encoder", "llama"])
def test_torch_export(name):
    model, inputs = zoo.build(name)
    batch = inputs() | ({"use_cache": False} if name == "llama" else {})
    quantize(model, batch, "a4w4")
    if name == "vit":  # timm always resizes its position table while it is exported
        qat.calibrate(model, [batch, inputs(4, 24)])
    expected = output(model(**batch))
    program = torch.export.export(model, (), batch)
    torch.testing.assert_close(output(program.module()(**batch)), expected)
    assert torch.equal(output(model(**batch)), expected)


@pytest.mark.parametrize("device", ["lazy", "cuda"])
def test_ranges_follow_the_network_inside_a_task(device):
    if device == "lazy":  # a second device that every build of PyTorch has, though it runs few ops
        importlib.import_module("torch._lazy.ts_backend").init()
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    x = torch.randn(8, 4)
    task = Apply(lambda self, x: self.net(x), net=nn.Sequential(nn.Linear(4, 4), nn.ReLU()), teacher=nn.Linear(4, 4))
    expected = quantize(task, x).net(x)
    task.teacher.to(device)
    assert simulation_of(task).quantizers.device.type == "cpu"
    task.net.to(device)
    assert simulation_of(task).quantizers.device.type == device
    if device == "cuda":
        torch.testing.assert_close(task.net(x.cuda()).cpu(), expected)
    assert torch.equal(task.net.cpu()(x), expected)


class Recomputing(Residual):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


@pytest.mark.slow
def test_a_model_unpickled_in_a_new_process_recomputes_quantized(tmp_path):
    x = torch.randn(4, 3, 8, 8)
    model = quantize(Recomputing(), x.clone(), "a4w4").train()
    torch.save((model, x, gradients(copy.deepcopy(model), x.clone())), tmp_path / "model.pt")
    program = (
        "import torch; from tests.tools import gradients;"
        "model, x, expected = torch.load('model.pt', weights_only=False);"
        "torch.testing.assert_close(gradients(model, x), expected)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    x = torch.randn(4, 3, 8, 8)
    with pytest.raises(qat.QatError, match=r"TorchScript.*qat\.export"):
        torch.jit.script(quantize(Residual(), x))
