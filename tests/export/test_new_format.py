"""A new file format takes one class, and one line in the table."""

import pytest
import torch

import qat
from qat.export import check_format, formats, load_runner
from qat.export.file_format import GraphFormat, Written, all_specs
from qat.export.runner import Runner
from qat.export.tracing import Emitter, trace
from tests.export import nets


class PlainOps(Emitter):
    """Quantizers as float arithmetic, and weights as their values."""

    def start(self, stored, constants):
        self.constants, self.names = constants, {item: f"tensor{number}" for number, item in enumerate(stored)}
        for item, name in self.names.items():
            shape = [-1 if axis == item.axis else 1 for axis in range(item.value.ndim)]
            constants.register_buffer(name, (item.codes - item.zero_point.view(shape)) * item.scale.view(shape))

    def activation(self, x, grid, label):
        return (
            (x / grid.scale).round().add(grid.zero_point).clamp(grid.qmin, grid.qmax) - grid.zero_point
        ) * grid.scale

    def constant(self, stored):
        return getattr(self.constants, self.names[stored])


class Plain(GraphFormat):
    runtime = "plain PyTorch"

    def check(self, config):
        super().check(config)
        if any(spec.group_size for _, spec in all_specs(config)):
            raise qat.QatError("A .plain file has no groups.")

    def write(self, request):
        program = trace(request, PlainOps())
        with request.path.open("wb") as file:
            torch.export.save(program, file)
        return Written()

    def load(self, path):
        with path.open("rb") as file:
            program = torch.export.load(file)
        module, shapes = program.module(), [x.shape for x in program.example_inputs[0]]
        return Runner(self.runtime, lambda tensors: [module(*tensors)], shapes)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, formats.Entry("plain", ".plain", f"{__name__}:Plain")))


@pytest.mark.slow
def test_it_is_written_verified_and_run(tmp_path):
    model, x = nets.trained("a8w8"), nets.held_out(64)
    result = qat.export(model, tmp_path / "net.plain", x[:16], verify=[x])
    assert (result.format, result.size) == ("plain", result.path.stat().st_size)
    assert result.verification.runtime == "plain PyTorch" and result.verification.predictions == 64
    assert result.verification.max_steps <= 1
    assert nets.steps(model, x, load_runner(result.path)(x)[0], "head:linear") <= 1


def test_it_says_what_it_accepts(tmp_path):
    check_format(qat.get_config("a8w8"), "plain")
    with pytest.raises(qat.QatError, match="no groups"):
        check_format(qat.get_config("w4g32"), "plain")
    with pytest.raises(qat.QatError, match=r"\.encodings, .*\.plain"):
        load_runner(tmp_path / "net.unknown")
