"""Random small models, through random sequences of what users do. QAT_EXAMPLES=2000 makes a long, unseeded run."""

import copy
import io
import os
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qat
from qat.export import load_runner
from tests.zoo import sqnr

# Rounding to 4 bits may leave a random model far from float, and a tiny file is no faster than float.
pytestmark = pytest.mark.filterwarnings(
    "error::qat.QatWarning",
    "ignore:As a.w4.*far from its float ones",
    "ignore:.*slower than",
    "ignore:Equalization leaves out",  # a transposed weight
)

EXAMPLES = int(os.environ.get("QAT_EXAMPLES", 0))
SETTINGS = settings(
    max_examples=EXAMPLES or 12,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)

# Each line reads the tensors a and b, of the shape (batch, 8, 8), and makes y. Layers are shared between lines.
LINES = [
    "{y} = self.linear{n}({a})",
    "{y} = self.conv{n}({a})",
    "{y} = self.norm{n}(self.conv{n}({a}))",
    "{y} = self.relu(self.norm{n}(self.conv{n}({a})))",
    "{y} = self.relu(self.linear{n}({a}))",
    "{y} = self.linear{n}({a}) + self.linear{n}({b} * 3)",
    "{y} = self.linear{n}({a})\n{y} += {b}",
    "{y} = self.conv{n}({a}).mul_(2).relu_()",
    "{y} = F.linear({a}, self.linear{n}.weight.T)",
    "{y} = {a} + {b}",
    "{y} = {a} * {b}.sigmoid()",
    "{y} = F.gelu({a})",
    "{y} = {a}.transpose(1, 2)",
    "{y} = self.layer_norm({a} + x)",
    "{y} = F.max_pool1d(torch.cat([{a}, {b}], 2), 2)",
    "{y} = ({a} @ {b}).softmax(-1) @ {a}",
    "{y} = {a}\nfor _ in range(3):\n    {y} = self.linear{n}({y}).tanh() + {b}",
    "if flag:\n    {y} = self.linear{n}({a} * 4)\nelse:\n    {y} = self.conv{n}({b})",
    "{y} = self.linear{n}({a}) if flag else {a}",
    "{y} = F.dropout({a}, 0.1, self.training)",
    "if self.training:\n    extra = extra + self.head({a} * 5).mean()\n{y} = {b}",
    "{y} = {a} if self.training else {a}.tanh()",
]
SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear0, self.linear1, self.stem, self.head = (nn.Linear(8, 8) for _ in range(4))
        self.conv0, self.conv1 = nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(8, 8, 3, padding=1, groups=8)
        self.norm0, self.norm1 = nn.BatchNorm1d(8), nn.BatchNorm1d(8)
        self.relu, self.layer_norm = nn.ReLU(inplace=True), nn.LayerNorm(8)

    def forward(self, x, flag):
        extra, t0 = 0, self.stem(x)
{body}
        return self.head(t{last}) + extra if self.training else self.head(t{last})
"""


@st.composite
def sources(draw):
    lines = []
    count = draw(st.integers(1, 6))
    for number in range(count):
        names = {"y": f"t{number + 1}", "a": f"t{number}", "b": f"t{draw(st.integers(0, number))}"}
        lines += draw(st.sampled_from(LINES)).format(**names, n=draw(st.integers(0, 1))).splitlines()
    return SOURCE.format(body="\n".join(" " * 8 + line for line in lines), last=count)


class User:
    """Has a prepared model. Each method does something with it, and checks what must hold."""

    def __init__(self, folder, source, config):
        (folder / "net.py").write_text(source)
        self.folder, self.make = folder, runpy.run_path(str(folder / "net.py"))["Net"]
        torch.manual_seed(0)
        self.x = torch.randn(16, 8, 8)
        self.batches = [(self.x, False), (self.x, True)]
        self.model = qat.prepare(self.make(), config, self.batches[0])
        self.calibrate()

    def outputs(self, model):
        with torch.no_grad():
            return torch.stack([model.eval()(*batch) for batch in self.batches])

    def calibrate(self):
        qat.calibrate(self.model, self.batches)

    def train(self):
        """The fast path gives the reference's outputs and gradients."""
        for batch in self.batches * 2:
            found, twin = [], copy.deepcopy(self.model)
            for model, backend in ((self.model, "auto"), (twin, "torch_builtins")):
                torch.manual_seed(1)
                model.zero_grad()
                with qat.set_backend(backend):
                    output = model.train()(*batch)
                    output.square().mean().backward()
                found.append((output, [parameter.grad for parameter in model.parameters()]))
            assert torch.equal(found[0][0], found[1][0])
            torch.testing.assert_close(found[0][1], found[1][1], rtol=1e-3, atol=1e-5)
            torch.optim.SGD(self.model.parameters(), 1e-3).step()
            qat.step(self.model)
        self.calibrate()  # as BatchNorm's statistics have moved, and some ops run only in eval mode

    def copy(self):
        self.go_on_with(copy.deepcopy(self.model))

    def reload(self):
        file = io.BytesIO()
        torch.save(self.model.state_dict(), file)
        self.go_on_with(qat.load(self.make(), torch.load(io.BytesIO(file.getvalue()))))

    def go_on_with(self, other):
        assert torch.equal(self.outputs(other), self.outputs(self.model))
        torch.testing.assert_close(other.state_dict(), self.model.state_dict(), rtol=0, atol=0, equal_nan=True)
        self.model = other

    def export(self):
        """Only a value that lies on a rounding boundary may differ."""
        path = qat.export(self.model.eval(), self.folder / "net.onnx", self.batches[1]).path
        expected = self.outputs(self.model)[1]
        assert ((load_runner(path)(self.x)[0] - expected).abs() < 1e-3 * expected.abs().max()).float().mean() > 0.9


PLACEMENTS = st.sampled_from(["runtime", "every_op"])


def actions(*names):
    return st.lists(st.sampled_from(["calibrate", "train", "copy", "reload", *names]), min_size=1, max_size=4)


@pytest.mark.slow
@SETTINGS
@given(sources(), PLACEMENTS, actions())
def test_16_bits_stay_near_float(source, placement, names):
    config = qat.get_config("a16w16", overrides=[f"placement={placement}", "activation.observer=minmax"])
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder), source, config)
        for name in names:
            getattr(user, name)()
            assert sqnr(user.outputs(user.model), user.outputs(qat.remove(copy.deepcopy(user.model)))) > 50


@pytest.mark.slow
@SETTINGS
@given(sources(), st.sampled_from(["a8w8", "a8w4", "a16w8"]), PLACEMENTS, st.booleans(), actions("export"))
def test_every_path_gives_the_same_numbers(source, precision, placement, per_channel, names):
    config = qat.get_config(precision, overrides=[f"placement={placement}"], per_channel=per_channel)
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder), source, config)
        for name in names:
            getattr(user, name)()
