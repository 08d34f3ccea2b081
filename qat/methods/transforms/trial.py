"""Float passes that show the operands of each op, and trials of whether a change keeps the outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat.intercept import ops
from qat.intercept.recording import tensors_in, untouched
from qat.intercept.scopes import Scope
from qat.methods.probing import relative_error
from qat.quantizers import distributed
from qat.simulation.core import Simulation
from qat.simulation.executor import Calibration
from qat.simulation.injection import Run, executing
from qat.simulation.sites import Site

# Gets the key of a node, and its operands before it runs.
Watcher = Callable[[str, list[Tensor]], None]

_OUTPUT_DEPTH = 3  # what lies deeper in a result is a cache, which only the model itself reads


class FloatPass(Calibration):
    """Runs in float, passes over ops that the plan lacks, and collects what the outermost calls return."""

    def __init__(
        self, simulation: Simulation, outputs: list[Tensor], scope: Scope, watch: Watcher | None = None
    ) -> None:
        super().__init__(simulation, scope)
        self.outputs, self.watch, self.is_loss = outputs, watch, scope.is_loss

    def find(self, key: tuple[str, str, str], scope: Scope, op: ops.Op, operands: list[Tensor]) -> Site | None:
        site = super().find(key, scope, op, operands)
        if site is not None and self.watch is not None:
            self.watch(site.plan.node, [x.detach() for x in operands])  # a training step turns gradients on
        return site

    def activation(self, quantizer: Any, x: Tensor) -> Tensor:
        return x

    def weight(self, site: Site, quantizer: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        return weight

    def leave(self, module: nn.Module, args: ops.Args, kwargs: ops.Kwargs, result: Any) -> Any:
        if not self.is_loss:
            self.outputs += [x.float().clone() for x in tensors_in(result, _OUTPUT_DEPTH) if x.is_floating_point()]
        return result


def float_outputs(simulation: Simulation, run: Run, watch: Watcher | None = None) -> list[Tensor]:
    outputs: list[Tensor] = []
    with (
        untouched(simulation.model, training=False),
        executing(simulation, partial(FloatPass, simulation, outputs, watch=watch)),
    ):
        run()
    return [output.detach() for output in outputs]


class Backup:
    """The values that some tensors had, on the host."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in dict.fromkeys(tensors)]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, values in self.saved:
            tensor.copy_(values)


class Trial:
    """One batch, and what the model made of it before any change. All ranks must use it alike."""

    def __init__(self, simulation: Simulation, run: Run) -> None:
        self.simulation, self.run = simulation, run
        self.shapes: dict[str, list[torch.Size]] = {}  # of each node's operands
        self.views: dict[str, list[Tensor | None]] = {}  # those of its operands that lie in a parameter
        self.resolution = 0.0  # of the coarsest type that any op reads
        self._memory = set(map(_address, simulation.model.parameters())) - {None}
        self.before = float_outputs(simulation, run, self._note)
        for key in self.shapes.keys() - set.intersection(*distributed.from_all_ranks(set(self.shapes))):
            del self.shapes[key], self.views[key]

    def _note(self, key: str, operands: list[Tensor]) -> None:
        self.shapes[key] = [x.shape for x in operands]
        self.views[key] = [x if _address(x) in self._memory else None for x in operands]
        self.resolution = max(self.resolution, *(torch.finfo(x.dtype).eps for x in operands if x.is_floating_point()))

    def renew(self) -> None:
        """Go on from the outputs as they are now, since each change rounds a little."""
        self.before = float_outputs(self.simulation, self.run)

    def holds(self, tolerance: float = 1e-10) -> bool:
        """Whether the outputs are as before, within this ratio of noise power to signal power."""
        error = relative_error(float_outputs(self.simulation, self.run), self.before)
        return all(distributed.from_all_ranks(bool(self.before) and error < tolerance))

    def passing(self, junctions: Sequence[Any]) -> list[Any]:
        """Those that can be rescaled. Try it, since the dataflow does not show what views and constants do to channels.

        Powers of two leave float arithmetic exact, so any real difference stands out, also in half precision.
        """
        if not junctions:
            return []
        backup = Backup(tensor for junction in junctions for tensor in junction.tensors)
        generator = torch.Generator().manual_seed(0)
        try:
            for junction in junctions:
                junction.disturb(2.0 ** (torch.randperm(junction.channels, generator=generator) % 3 - 1))
            if self.holds():
                return list(junctions)
        finally:
            backup.restore()
        half = len(junctions) // 2
        return self.passing(junctions[:half]) + self.passing(junctions[half:]) if half else []


def _address(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None
