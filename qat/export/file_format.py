"""What a file format says: what it accepts, how it writes, and how it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from qat.backends.formats import integers_of
from qat.config import QuantConfig, Spec
from qat.config.specs import PARTS
from qat.errors import QatError
from qat.export.options import AskedAxes
from qat.export.runner import Runner
from qat.export.signature import DynamicAxes, FlatModel
from qat.simulation.core import Simulation
from qat.simulation.deployed import ActivationGrid


@dataclass(frozen=True)
class Request:
    """A model in float32 on the CPU, and the file to make of it. That lies in a scratch folder until it is checked."""

    simulation: Simulation
    flat: FlatModel
    path: Path
    dynamic_axes: DynamicAxes
    accelerator: str | None
    in_float: bool = False  # write the float model, to time the file against
    integer_io: bool = False
    opset: int | None = None


@dataclass(frozen=True)
class Written:
    companions: tuple[Path, ...] = ()  # further files that belong to the export
    undelegated: tuple[str, ...] = ()
    float_layers: tuple[str, ...] = ()  # where the writer can tell, without asking the runtime
    runner: Runner | None = None  # what to verify in, where the file itself needs a chip


@dataclass(frozen=True)
class FileFormat:
    """Subclass `GraphFormat` or `WeightsFormat`, and list the class in `formats.FORMATS`, which names it."""

    name: str
    suffix: str | None

    runtime = ""  # in which `load` opens a file, if there is one

    def check(self, config: QuantConfig) -> None:
        """Raise if a model of this config could not be written."""
        for part, spec in all_specs(config):
            integers_of(spec, f"The {part} in the {self.name} format")

    def check_options(self, config: QuantConfig, dynamic_axes: AskedAxes | None, accelerator: str | None) -> None:
        if accelerator is not None:
            raise QatError("accelerator applies only to a .pte file of the target 'arm'.")

    def load(self, path: Path) -> Runner:
        raise NotImplementedError


class WeightsFormat(FileFormat):
    """Holds no graph, and so is written without example inputs, from the model in its own dtype and on its device."""

    def write(self, simulation: Simulation, model: nn.Module, path: Path) -> None:
        raise NotImplementedError


class GraphFormat(FileFormat):
    """Holds one path through `forward`, which `tracing.trace` gives it."""

    opsets: Sequence[int] = ()

    def has_dynamic_batch(self, config: QuantConfig) -> bool:
        """Whether axis 0 of the inputs varies, unless the user names the axes."""
        return False

    def integer_type(self, config: QuantConfig, grid: ActivationGrid) -> tuple[torch.dtype, int]:
        """Of an input or output on this grid, and what the file adds to its codes."""
        raise QatError(f"The {self.name} format has no integer inputs and outputs.")

    def write(self, request: Request) -> Written:
        raise NotImplementedError

    def is_timed(self, config: QuantConfig) -> bool:
        """Whether the file runs here in a runtime that people ship, so that its speed means something."""
        return False

    def layer_values(self, path: Path, inputs: list[Tensor]) -> dict[str, Tensor] | None:
        """The result of each quantizer of the file, by its label, if the runtime can tell."""
        return None

    def float_layers(self, path: Path, written: Written) -> tuple[str, ...]:
        """The weights of the layers that the runtime runs in float."""
        return written.float_layers


def all_specs(config: QuantConfig) -> Iterator[tuple[str, Spec]]:
    """Each part's spec at the top level, and under each rule; then that of the KV cache."""
    for specs in config.variants():
        for part in PARTS:
            if (spec := getattr(specs, part)) is not None:
                yield part, spec
    if config.kv_cache is not None:
        yield "kv_cache", config.kv_cache
