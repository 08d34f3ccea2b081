"""`qat.export`: checks the request, and hands it to a format."""

from __future__ import annotations

import copy
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.config import QuantConfig, get_config
from qat.errors import QatError, QatWarning
from qat.export import formats, speed, verification
from qat.export.blame import first_fault
from qat.export.by_hand import hand_placed
from qat.export.failures import BadFile, explained
from qat.export.file_format import GraphFormat, Request, WeightsFormat, Written
from qat.export.options import AskedAxes, dynamic_axes_of
from qat.export.ports import Port, in_floats
from qat.export.runner import Runner
from qat.export.signature import FlatModel
from qat.export.state import find_state
from qat.export.tracing import quiet
from qat.export.verification import Verification
from qat.files import atomic_path
from qat.intercept import scopes
from qat.intercept.dataflow import Dataflow
from qat.planning.plan import Plan
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.inputs import require_simulation
from qat.tables import some


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        size: In bytes, with the companions.
        companions: Further files, such as the float model of an `.encodings` file.
        undelegated: The ops of a `.pte` file that its delegate did not take.
        inputs: Each has a `name` and a `dtype`. With `integer_io` also a `scale`, a `zero_point`, and the methods
            `quantize` and `dequantize`.
        outputs: Likewise.
    """

    path: Path
    format: str
    size: int
    companions: tuple[Path, ...] = ()
    undelegated: tuple[str, ...] = ()
    verification: Verification | None = None
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def __str__(self) -> str:
        lines = [f"Wrote {', '.join(map(str, (self.path, *self.companions)))} ({self.size:,} bytes)."]
        lines += [f"Not delegated: {', '.join(self.undelegated)}."] if self.undelegated else []
        lines += [str(port) for port in (*self.inputs, *self.outputs) if port.scale is not None]
        return "\n".join([*lines, *([str(self.verification)] if self.verification else [])])


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    format: str | None = None,
    verify: bool | Iterable[Any] | None = None,
    dynamic_axes: AskedAxes | None = None,
    accelerator: str | None = None,
    integer_io: bool = False,
    opset: int | None = None,
) -> Exported:
    """Write a prepared model, or one of its submodules, for a runtime. The model is not changed.

    Args:
        path: Its suffix picks the format: `.onnx`, `.pt2`, `.pte`, `.tflite`, `.gguf` or `.encodings`.
        example_inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        format: Overrides the suffix. `compressed-tensors` writes a folder, and needs no example inputs.
        verify: Batches, each like `example_inputs`, on which to compare the file in its real runtime with the model.
            True takes the example inputs. The file is also timed there, against the float model. By default, the
            example inputs are run, and nothing is timed. A file that fails or is far from the model is an error, and
            replaces no earlier one. False runs nothing.
        dynamic_axes: The axes of each input that may vary, as in `{"input_ids": [0, 1]}`, or each with its largest
            size, as in `{"input_ids": {1: 128}}`. By default, axis 0 of every input for ONNX, and none otherwise.
        accelerator: For a `.pte` file of the target `arm`: the NPU, by default `ethos-u85-256`.
        integer_io: The file takes and gives codes in place of floats. The result has their scales and zero points.
        opset: Of an ONNX file.
    """
    if isinstance(verify, Tensor | Mapping):
        raise QatError("verify takes True or an iterable of batches, not one batch. Pass [batch].")
    path = Path(path).expanduser()
    chosen = formats.by_suffix(path) if format is None else formats.by_name(format)
    model = unwrapped(model)
    simulation = _simulation_over(model)
    chosen.check(simulation.config)
    chosen.check_options(simulation.config, dynamic_axes, accelerator)
    _check_graph_options(chosen, integer_io, opset)
    if verify not in (None, False) and not (isinstance(chosen, GraphFormat) and chosen.runtime):
        raise QatError(
            f"No runtime runs the {chosen.name} format here, so it cannot be verified. Verify an .onnx file."
        )
    if simulation.config.enabled and not simulation.enabled:
        raise QatError("The model is still in its float warm-up. Export it after quantized training has started.")
    if simulation.disabled_names:
        names = some(sorted(simulation.disabled_names))
        raise QatError(f"These quantizers are disabled: {names}. Enable them, or leave them in float with a rule.")
    simulation.check_ranges()
    if isinstance(chosen, WeightsFormat):
        with _writing(path):
            chosen.write(simulation, model, path)
        return Exported(path, chosen.name, sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file()))
    assert isinstance(chosen, GraphFormat)
    if example_inputs is None:
        raise QatError(f"The {chosen.name} format needs example_inputs, as in qat.export(model, path, (x,)).")
    if path.is_dir():
        raise QatError(f"{path} is a folder. Give the path of a file.")

    with torch.inference_mode(False), torch.random.fork_rng([]), quiet(), _writing(path), atomic_path(path) as scratch:
        model = _as_deployed(model, simulation)
        simulation, flat = _simulation_over(model), FlatModel(model, example_inputs)
        calls = 2 if find_state(flat) else 1
        axes = dynamic_axes_of(flat, dynamic_axes, chosen.has_dynamic_batch(simulation.config))
        request = Request(simulation, flat, scratch, axes, accelerator, integer_io=integer_io, opset=opset)
        if verify is False or not chosen.runtime:
            batches: Iterable[list[Tensor]] | None = None
        elif verify is None or verify is True:
            batches = [flat.parted(flat.example)[0]] * calls
        else:
            batches = map(flat.flatten, verify)
        result = _write_and_check(chosen, request, batches, in_full=verify is not None)
        companions = tuple(path.with_name(file.name) for file in result.companions)
        for file, place in zip(result.companions, companions, strict=True):
            os.replace(file, place)
    if result.undelegated:
        message = f"These ops of {path.name} were not delegated, and run on the CPU: "
        warnings.warn(f"{message}{', '.join(result.undelegated)}.", QatWarning, stacklevel=2)
    return replace(result, path=path, companions=companions)


def _check_graph_options(chosen: formats.FileFormat, integer_io: bool, opset: int | None) -> None:
    if integer_io and not isinstance(chosen, GraphFormat):
        raise QatError(f"The {chosen.name} format has no inputs and outputs, so it takes no integer_io.")
    opsets = chosen.opsets if isinstance(chosen, GraphFormat) else ()
    if opset is not None and not opsets:
        raise QatError("opset applies only to an ONNX file.")
    if opset is not None and not (isinstance(opset, int) and opset in opsets):
        raise QatError(f"opset must be from {opsets[0]} to {opsets[-1]}, not {opset!r}.")


def _write_and_check(
    chosen: GraphFormat, request: Request, batches: Iterable[list[Tensor]] | None, in_full: bool
) -> Exported:
    try:
        return _attempt(chosen, request, batches, in_full)
    except BadFile as error:
        # The batches on which it went wrong, or the example if it did not get that far.
        seen = error.batches or [request.flat.parted(request.flat.example)[0]]
        layer = first_fault(request, partial(_attempt, chosen, batches=None if batches is None else seen))
        unchecked = "\nverify=False writes the file without running it." if request.path.exists() else ""
        raise QatError(f"{request.path.name} was not written. {error}{layer}{unchecked}") from error


def _attempt(
    chosen: GraphFormat, request: Request, batches: Iterable[list[Tensor]] | None, in_full: bool = False
) -> Exported:
    simulation, path = request.simulation, request.path
    written = chosen.write(request)
    inputs, outputs = _ports(chosen, request)
    checked = None
    if batches is not None:
        with explained("Its runtime cannot load it"):
            runner = in_floats(written.runner or chosen.load(path), inputs, outputs)
        checked = verification.verify(request, runner, batches, partial(chosen.layer_values, path), inputs, in_full)
        if in_full and simulation.config.enabled and chosen.is_timed(simulation.config):
            checked = _timed(checked, chosen, request, written, inputs)
    size = sum(file.stat().st_size for file in (path, *written.companions))
    return Exported(path, chosen.name, size, written.companions, written.undelegated, checked, inputs, outputs)


def _ports(chosen: GraphFormat, request: Request) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    flat = request.flat

    def port(name: str, dtype: torch.dtype) -> Port:
        if (grid := flat.grids.get(name)) is None:
            return Port(name, dtype)
        dtype, lift = chosen.integer_type(request.simulation.config, grid)
        return Port(name, dtype, grid.scale, grid.zero_point + lift)

    inputs = list(map(port, flat.input_names, (x.dtype for x in flat.example)))
    return tuple(flat.parted(inputs)[0]), tuple(flat.parted(list(map(port, flat.output_names, flat.output_types)))[0])


def _timed(
    result: Verification, chosen: GraphFormat, request: Request, written: Written, inputs: tuple[Port, ...]
) -> Verification:
    float_layers, example = chosen.float_layers(request.path, written), request.flat.parted(request.flat.example)[0]
    if request.flat.state:  # many calls in a row would overrun a cache
        return replace(result, float_layers=float_layers)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=QatWarning):
        in_float = replace(request, path=Path(folder) / request.path.name, in_float=True, integer_io=False)
        try:
            chosen.write(in_float)
            with explained("The float model does not run"):
                quantized = partial(chosen.load(request.path), *map(Port.quantize, inputs, example))
                seconds, float_seconds = speed.median_seconds(
                    [quantized, partial(chosen.load(in_float.path), *example)]
                )
        except BadFile:  # the runtime takes only the quantized model, which is then not the slower one
            return replace(result, float_layers=float_layers)
    if speed.is_slower(seconds, float_seconds):
        ratio, reason = seconds / float_seconds, speed.why_slower(request.simulation, float_layers)
        message = f"{request.path.name} takes {ratio:.2f} times as long as the float model in {result.runtime}."
        warnings.warn(f"{message} {reason}", QatWarning, stacklevel=5)
    return replace(result, relative_time=seconds / float_seconds, float_layers=float_layers)


def check_format(config: QuantConfig, format: str) -> None:
    """Raise if a model of this config could not be written in this format. Call it before a long run."""
    formats.by_name(format).check(config)


def load_runner(path: str | os.PathLike[str], format: str | None = None) -> Runner:
    """Open a file in its real runtime. The result takes the input tensors by position, and returns a list.

    It keeps the model's state, if that has any, from one call to the next.
    """
    chosen = formats.by_suffix(path) if format is None else formats.by_name(format)
    if not chosen.runtime:
        raise QatError(f"No runtime runs the {chosen.name} format here.")
    if not Path(path).is_file():
        raise QatError(f"There is no file {path}.")
    with quiet(), explained(f"{path} does not load"):
        return chosen.load(Path(path))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QatError(f"Cannot write {path}: {error}.") from error


def _simulation_over(model: nn.Module) -> Simulation:
    """The simulation of a prepared model, also for a part of it or a wrapper around it."""
    owners = {scope.owner for scope in scopes.scopes_in(model) if isinstance(scope.owner, Simulation)}
    if len(owners) > 1:
        raise QatError("This model holds parts that were prepared separately. Export each part by itself.")
    if not owners and hand_placed(model):
        return Simulation(model, get_config("float"), Dataflow(), Plan((), (), {}), None)
    return owners.pop() if owners else require_simulation(model)


def _as_deployed(model: nn.Module, simulation: Simulation) -> nn.Module:
    """The model in float32 on the CPU: itself if it already is, and otherwise a copy."""
    tensors = list(chain(model.parameters(), model.buffers()))
    if any(map(torch_private.is_sharded, tensors)):
        raise QatError("The model is sharded. Save a checkpoint, qat.load it into a plain model, and export that.")
    if all(t.device.type == "cpu" and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors):
        return model
    whole, part = copy.deepcopy((simulation.model, model))
    whole.cpu().float()
    return part.cpu().float()
