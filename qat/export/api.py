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
from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.export import formats, speed, verification
from qat.export.file_format import GraphFormat, Request, WeightsFormat, Written
from qat.export.runner import Runner
from qat.export.signature import DynamicAxes, FlatModel
from qat.export.tracing import quiet
from qat.export.verification import Verification
from qat.intercept import scopes
from qat.intercept.recording import untouched
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.inputs import require_simulation
from qat.tables import some


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    path: Path
    format: str
    size: int  # in bytes, with the companions
    companions: tuple[Path, ...] = ()  # such as the float model of an .encodings file
    undelegated: tuple[str, ...] = ()  # the ops of a .pte file that its delegate did not take
    verification: Verification | None = None

    def __str__(self) -> str:
        lines = [f"Wrote {', '.join(map(str, (self.path, *self.companions)))} ({self.size:,} bytes)."]
        lines += [f"Not delegated: {', '.join(self.undelegated)}."] if self.undelegated else []
        return "\n".join([*lines, *([str(self.verification)] if self.verification else [])])


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    format: str | None = None,
    verify: bool | Iterable[Any] = False,
    dynamic_axes: DynamicAxes | None = None,
    accelerator: str | None = None,
) -> Exported:
    """Write a prepared model, or one of its submodules, for a runtime. The model is not changed.

    Args:
        path: Its suffix picks the format: `.onnx`, `.pt2`, `.pte` or `.encodings`.
        example_inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        format: Overrides the suffix. `compressed-tensors` writes a folder, and needs no example inputs.
        verify: Batches, each like `example_inputs`, on which to compare the file in its real runtime with the model.
            True takes the example inputs. The file is also timed there, against the float model.
        dynamic_axes: The axes of each input that may vary, as in `{"input_ids": [0, 1]}`. By default, axis 0 of every
            input for ONNX, and none for the other formats.
        accelerator: For a `.pte` file of the target `arm`: the NPU, by default `ethos-u85-256`.
    """
    path = Path(path).expanduser()
    chosen = formats.by_suffix(path) if format is None else formats.by_name(format)
    model = unwrapped(model)
    simulation = _simulation_over(model)
    chosen.check(simulation.config)
    chosen.check_options(simulation.config, dynamic_axes, accelerator)
    if verify is not False and not (isinstance(chosen, GraphFormat) and chosen.runtime):
        raise QatError(
            f"No runtime runs the {chosen.name} format here, so it cannot be verified. Verify an .onnx file."
        )
    if isinstance(verify, Tensor | Mapping):
        raise QatError("verify takes True or an iterable of batches, not one batch. Pass [batch].")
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

    with torch.inference_mode(False), torch.random.fork_rng([]), quiet():
        model = _as_deployed(model, simulation)
        simulation, flat = _simulation_over(model), FlatModel(model, example_inputs)
        batches = [flat.example] if verify is True else map(flat.flatten, verify or ())
        axes = _dynamic_axes(flat, dynamic_axes, chosen.dynamic_batch)
        request = Request(simulation, flat, path, axes, accelerator)
        with _writing(path):
            written = chosen.write(request)
        if written.undelegated:
            message = f"These ops of {path.name} were not delegated, and run on the CPU: "
            warnings.warn(f"{message}{', '.join(written.undelegated)}.", QatWarning, stacklevel=2)
        result = None
        if verify is not False:
            runner = chosen.runner(request)
            result = verification.verify(simulation, flat, runner, batches, partial(chosen.layer_values, path))
            if simulation.config.enabled and chosen.is_timed(simulation.config):
                result = _timed(result, chosen, request, written, runner)
    size = sum(file.stat().st_size for file in (path, *written.companions))
    return Exported(path, chosen.name, size, written.companions, written.undelegated, result)


def _timed(
    result: Verification, chosen: GraphFormat, request: Request, written: Written, runner: Runner
) -> Verification:
    float_layers = chosen.float_layers(request.path, written)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=QatWarning):
        in_float = replace(request, path=Path(folder) / request.path.name, in_float=True)
        chosen.write(in_float)
        calls = [partial(each, *request.flat.example) for each in (runner, chosen.load(in_float.path))]
        seconds, float_seconds = speed.median_seconds(calls)
    if speed.is_slower(seconds, float_seconds):
        ratio, reason = seconds / float_seconds, speed.why_slower(request.simulation, float_layers)
        message = f"{request.path.name} takes {ratio:.2f} times as long as the float model in {runner.name}. {reason}"
        warnings.warn(message, QatWarning, stacklevel=3)
    return replace(result, relative_time=seconds / float_seconds, float_layers=float_layers)


def check_format(config: QuantConfig, format: str) -> None:
    """Raise if a model of this config could not be written in this format. Call it before a long run."""
    formats.by_name(format).check(config)


def load_runner(path: str | os.PathLike[str], format: str | None = None) -> Runner:
    """Open a file in its real runtime. The result takes the input tensors by position, and returns a list."""
    chosen = formats.by_suffix(path) if format is None else formats.by_name(format)
    if not chosen.runtime:
        raise QatError(f"No runtime runs the {chosen.name} format here.")
    if not Path(path).is_file():
        raise QatError(f"There is no file {path}.")
    with quiet():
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


def _dynamic_axes(flat: FlatModel, asked: DynamicAxes | None, dynamic_batch: bool) -> DynamicAxes:
    """Check the axes. Tracing takes a size of one for a constant, so the example is doubled along such an axis."""
    inputs = dict(zip(flat.input_names, flat.example, strict=True))
    if asked is None:
        batch = flat.example[0].shape[:1]
        asked = {name: [0] for name, tensor in inputs.items() if dynamic_batch and batch and tensor.shape[:1] == batch}
    axes = {}
    for name, wanted in asked.items():
        if name not in inputs:
            raise QatError(f"dynamic_axes names '{name}', but the inputs are: {', '.join(inputs)}.")
        rank = inputs[name].ndim
        if isinstance(wanted, int) or not all(isinstance(axis, int) and -rank <= axis < rank for axis in wanted):
            raise QatError(f"dynamic_axes['{name}'] must be a list of axes below {rank}, not {wanted!r}.")
        axes[name] = [axis % rank for axis in wanted]
        for axis in (axis for axis in axes[name] if inputs[name].shape[axis] == 1):
            inputs[name] = inputs[name].repeat_interleave(2, axis)
    doubled = list(inputs.values())
    if any(new is not old for new, old in zip(doubled, flat.example, strict=True)) and _runs(flat, doubled):
        flat.example = doubled
    return axes


def _runs(flat: FlatModel, inputs: list[Tensor]) -> bool:
    try:
        with untouched(flat, training=False):
            flat(*(tensor.clone() for tensor in inputs))
    except QatError:
        raise
    except (RuntimeError, ValueError, AssertionError):
        return False  # the axis stays fixed, which the format then warns of
    return True
