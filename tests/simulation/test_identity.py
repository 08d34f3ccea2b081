"""A site keeps its own range when other lines do not run, and when the source is edited or not there."""

import copy
import importlib.util
import json
import py_compile
from importlib.machinery import SourcelessFileLoader

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from tests.tools import Apply, quantize, ranges
from tests.zoo import sqnr

X = torch.randn(256, 8, generator=torch.Generator().manual_seed(1))


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def with_hint(self, x, hint=None):
    extra = None if hint is None else self.encode(hint)
    return self.encode(x), extra


@pytest.mark.parametrize("encode", [lambda: nn.Linear(8, 8), block])
@pytest.mark.parametrize("prepared_with_hint", [True, False])
def test_a_module_keeps_each_lines_range(encode, prepared_with_hint):
    exact = Apply(with_hint, encode=encode()).eval()
    both = X, X / 50
    model = qat.prepare(copy.deepcopy(exact), "a8w8", both if prepared_with_hint else X)
    qat.calibrate(model, [both]).eval()
    for twin in (model, qat.load(copy.deepcopy(exact), model.state_dict()).eval()):
        assert torch.equal(twin(X)[0], model(*both)[0])
        assert sqnr(twin(X)[0], exact(X)[0]) > 30


def test_a_line_that_a_later_batch_shows_takes_nothing_from_the_first():
    exact = Apply(with_hint, encode=nn.Linear(8, 8)).eval()
    model = qat.calibrate(qat.prepare(copy.deepcopy(exact), "a8w8", X), [X, (X, X / 50)]).eval()
    assert sqnr(model(X, X / 50)[0], exact(X)[0]) > 30
    fine, coarse = sorted(q.scale.item() for name, q in qat.quantizers(model).items() if ".input" in name)
    assert coarse / fine == pytest.approx(50, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_the_compiler_tells_the_lines_apart(fullgraph):
    def broken(self, x):
        x = self.fc(x)
        if not fullgraph:
            torch._dynamo.graph_break()
        return x * x

    torch._dynamo.reset()
    model = quantize(Apply(with_hint, encode=Apply(broken, fc=nn.Linear(8, 8))), (X, X / 50))
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    assert torch.equal(compiled(X)[0], model(X)[0])
    assert all(map(torch.equal, compiled(X, X / 50), model(X, X / 50)))


@pytest.mark.parametrize("recomputed", [False, True])
def test_calls_for_training_alone_leave_the_deployed_call_its_range(recomputed):
    def run(self, x):
        auxiliary = []
        for _ in range(3):
            if self.training:
                auxiliary.append(self.head(x))
            x = x * 4
        return self.head(x), auxiliary

    def outer(self, x):
        return checkpoint(self.net, x, use_reentrant=False) if recomputed else self.net(x)

    exact = Apply(outer, net=Apply(run, head=nn.Linear(8, 4))).eval()
    model = quantize(copy.deepcopy(exact), X).train()
    for _ in range(50):
        model(X)[0].sum().backward()
        qat.step(model)
    assert sqnr(model.eval()(X)[0], exact(X)[0]) > 30


def test_lines_that_never_run_together_share_what_training_learns():
    def run(self, x):
        if self.training:
            return self.head(x.clone())
        return self.head(x)

    model = quantize(Apply(run, head=nn.Linear(8, 4)), X)
    assert list(ranges(model)) == ["head:linear.input", "head.weight", "head:linear"]


def test_equal_expressions_in_two_branches_have_their_own_ranges():
    def run(self, x, big):
        if big:
            y = self.big(x * 100)
            return y + y
        y = self.small(x)
        return y + y

    exact = Apply(run, big=nn.Linear(8, 8), small=nn.Linear(8, 8))
    model = qat.calibrate(quantize(copy.deepcopy(exact), (X, True)), [(X, True), (X, False)])
    assert sqnr(model(X, False), exact(X, False)) > 30


SOURCE = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head, self.tail = (torch.nn.Linear(8, 8) for _ in range(3))
    def forward(self, x, big):
        NAME = self.fc(x)
        if big:
            large = NAME * 100
            return self.head(large + large) + self.head(NAME)
        return self.tail(NAME + NAME)
"""


def build(folder, source, name="y", compiled=False):
    path = folder / f"net{len(list(folder.iterdir()))}.py"
    path.write_text(source.replace("NAME", name))
    loader = None
    if compiled:
        loader = SourcelessFileLoader("net", py_compile.compile(path, f"{path}c"))
        path.unlink()
    spec = importlib.util.spec_from_file_location("net", path, loader=loader)
    (loader or spec.loader).exec_module(module := importlib.util.module_from_spec(spec))
    return module.Net().eval()


def calibrated(model):
    return qat.calibrate(quantize(model, (X, True)), [(X, True), (X, False)])


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("old", [{}, {"compiled": True}])
@pytest.mark.parametrize("new", [{"name": "hidden"}, {"compiled": True}, {"name": "hidden", "compiled": True}])
def test_ranges_outlive_renamed_variables_and_missing_source(tmp_path, old, new):
    model = calibrated(build(tmp_path, SOURCE, **old))
    loaded = qat.load(build(tmp_path, "# A comment.\n" + SOURCE, **new), model.state_dict())
    for big in (False, True):
        assert torch.equal(loaded(X, big), model(X, big))


def test_a_rewritten_expression_keeps_its_range_unless_it_could_be_another(tmp_path):
    model = calibrated(build(tmp_path, SOURCE))
    one = SOURCE.replace("large = NAME * 100", "large = NAME.mul(100)")
    assert torch.equal(qat.load(build(tmp_path, one), model.state_dict())(X, True), model(X, True))
    two = SOURCE.replace("large + large", "large.add(large)").replace("NAME + NAME", "NAME.add(NAME)")
    two = two.replace("self.head(NAME)", "self.head(NAME.clone())")
    loaded = qat.load(build(tmp_path, two), model.state_dict())
    with pytest.raises(qat.QatError, match=r"`y.add\(y\)` in Net.forward, which could be any of .*`large\+large`, "):
        loaded(X, False)
    qat.calibrate(loaded, [(X, True), (X, False)])
    assert all(sqnr(loaded(X, big), model(X, big)) > 30 for big in (False, True))


@pytest.mark.parametrize("new", [{"name": "hidden"}, {"compiled": True}])
def test_a_plan_of_format_1_is_matched_by_what_its_text_tells(tmp_path, new):
    source = SOURCE.replace("self.head(large + large) + self.head(NAME)", "self.head(large + 2 * large)")
    model = calibrated(build(tmp_path, source))
    state = model.state_dict()
    document = json.loads(state["_qat.plan"].numpy().tobytes())
    del document["calls"]
    for node in document["dataflow"]:
        del node["outline"]
    state["_qat.plan"] = torch.tensor(list(json.dumps({**document, "version": 1}).encode()), dtype=torch.uint8)
    loaded = qat.load(build(tmp_path, source, **new), state)
    for big in (False, True):
        assert torch.equal(loaded(X, big), model(X, big))
