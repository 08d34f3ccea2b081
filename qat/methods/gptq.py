"""GPTQ (Frantar et al., 2023), for `methods.compensate`: rounding whose errors cancel in a layer's outputs.

A layer's inputs are correlated, so the weights that are rounded later can make up for those rounded earlier.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat import torch_private
from qat.backends.formats import NumberFormat
from qat.errors import QatError, QatWarning
from qat.intercept import ops
from qat.intercept.dataflow import PARAMETER
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope, module_path
from qat.observers.search import MSEObserver
from qat.quantizers import distributed
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Method, Simulation
from qat.simulation.executor import Executor
from qat.simulation.injection import Run, executing
from qat.simulation.sites import Site

logger = logging.getLogger("qat")

# Shares of the inputs' mean power, and of each one's own. They keep a few batches from being taken for all there is.
_DAMPING = 0.05, 0.0
_DAMPING_FOR_RANGES = 0.005, 0.1  # one huge input makes the mean, and would hide the differences among the others
_GRAM_ELEMENTS = 2**28  # held at once; a larger model takes several passes over the batches
_COLUMNS = 128  # whose corrections are found in one matrix product
_STACK_ELEMENTS = 2**24  # of the weights, or of their Gram matrices, that are rounded side by side


class _ObservedWeight(NamedTuple):
    quantizer: WeightQuantizer
    weight: Tensor  # a view of its parameter
    gram: Tensor  # of its inputs, for each group of a convolution


class GPTQ(Method):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.tables = simulation.quantizers.tables
        self.has_spoken = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([table.is_held for table in self.tables], dtype=torch.bool)

    def set_extra_state(self, state: Tensor) -> None:
        for table, is_held in zip(self.tables, state.tolist(), strict=True):
            table.is_held = is_held

    @torch.no_grad()
    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        self.has_spoken = True
        if any(table.is_held for table in self.tables):
            return
        if any(map(torch_private.is_sharded, simulation.model.parameters())):
            raise QatError("Compensation rewrites whole weights, which FSDP lacks. Set methods.compensate=false.")
        done: set[WeightQuantizer] = set()
        for part in _parts(_candidates(simulation)):
            for stack in _stacks(_watch(simulation, part, runs)):
                with torch.autocast(simulation.quantizers.device.type, enabled=False):
                    _rewrite(simulation, stack)
                done.update(layer.quantizer for layer in stack)
        for table in self.tables:
            table.is_held = any(quantizer.table is table for quantizer in done)
        logger.info("Compensation rounded %d of %d weights.", len(done), len(simulation.quantizers.weights))

        if left := [quantizer.name for quantizer in left_out(simulation, done)]:
            message = (
                f"methods.compensate leaves out {len(left)} weights, such as {left[0]}. It takes only parameters that "
                "linear layers and convolutions alone read, and that have a stored range."
            )
            warnings.warn(message, QatWarning, stacklevel=2)

    def after_step(self, simulation: Simulation) -> None:
        if not self.has_spoken and not any(table.is_held for table in self.tables):
            message = "methods.compensate has rounded no weight: it acts in qat.calibrate. Call that before training."
            warnings.warn(message, QatWarning, stacklevel=2)
        self.has_spoken = True


def left_out(simulation: Simulation, taken: Container[WeightQuantizer] | None = None) -> list[WeightQuantizer]:
    """The weights that GPTQ could serve and that are not among `taken`; by default, those that it can take."""
    taken = _candidates(simulation) if taken is None else taken
    # An embedding reads one row at a time, so its nearest codes are its best. Above 4 bits they suit a tied head too.
    looked_up = {q for site in simulation.sites.all if site.plan.kind == "embedding" for _, q in site.weights}
    applied = {q: None for site in simulation.sites.all if site.plan.kind != "embedding" for _, q in site.weights}
    return [q for q in applied if q not in taken and not (q in looked_up and q.spec.bits > 4)]


def _is_supported(site: Site, simulation: Simulation) -> bool:
    if len(site.weights) != 1:
        return False
    (slot, quantizer), operands = site.weights[0], simulation.flow.nodes[site.plan.node].operands
    layout = quantizer.weight_plan.layout
    if site.plan.kind == "conv" or (site.plan.kind == "linear" and operands[slot].role == "weight"):
        return len(layout.shape) >= 2
    is_product = site.plan.kind in ("linear", "matmul") and slot == len(operands) - 1
    return is_product and len(layout.shape) == 2 and layout.output_axes == (1,)


def _candidates(simulation: Simulation) -> dict[WeightQuantizer, Tensor]:
    """The weights that can be rewritten with no effect on any other op, and the parameter that each lies in."""
    sites = {site.plan.node: site for site in simulation.sites.all}
    users, found = simulation.flow.users(), {}
    for name, parameter in simulation.model.named_parameters():
        source = PARAMETER + module_path(name)
        readers = [sites[key] for key in users.get(source, ()) if simulation.flow.nodes[key].in_eval]
        if all(_is_supported(site, simulation) for site in readers):
            quantizers = dict.fromkeys(
                quantizer
                for site in readers
                for slot, quantizer in site.weights
                if simulation.flow.nodes[site.plan.node].operands[slot].sources == (source,)
            )
            # Attention's projections are slices of one parameter. A matrix that serves transposed too has two grids.
            if sum(math.prod(quantizer.shape) for quantizer in quantizers) <= parameter.numel():
                found.update({q: parameter for q in quantizers if q.table is not None and q.ready})
    return {quantizer: found[quantizer] for quantizer in simulation.quantizers.weights if quantizer in found}


def _parts(candidates: dict[WeightQuantizer, Tensor]) -> Iterator[dict[WeightQuantizer, Tensor]]:
    part: dict[WeightQuantizer, Tensor] = {}
    size = 0
    for quantizer, parameter in candidates.items():
        needed = (math.prod(quantizer.shape) // quantizer.channel_count) ** 2
        if part and size + needed > _GRAM_ELEMENTS:
            yield part
            part, size = {}, 0
        part[quantizer] = parameter
        size += needed
    if part:
        yield part


class _Inputs(Executor):
    """Runs in float, and sums x·xᵀ over the input vectors of some layers."""

    def __init__(
        self,
        parameters: dict[WeightQuantizer, Tensor],
        grams: dict[WeightQuantizer, Any],
        places: dict[WeightQuantizer, Any],
        simulation: Simulation,
        scope: Scope,
    ) -> None:
        super().__init__(simulation, scope)
        self.parameters, self.grams, self.places = parameters, grams, places

    def run_site(
        self,
        site: Site,
        op: ops.Op,
        function: Callable[..., Any],
        operands: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
    ) -> Any:
        for slot, quantizer in site.weights:
            weight, x = operands[slot], operands[slot - 1]
            is_stored = torch_private.view_base(weight) is self.parameters.get(quantizer)
            if is_stored and weight.shape == quantizer.shape and function is not torch.einsum and x.numel():
                with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                    x = x.float().nan_to_num(0, 0, 0)
                    rows = _patches(x, weight, function, args, kwargs) if op.kind == "conv" else _rows(x)
                    self.grams[quantizer] += rows.mT @ rows
                self.places[quantizer] = weight.stride(), weight.storage_offset(), len(rows)
        return function(*args, **kwargs)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(1, -1, x.shape[-1])


def _patches(x: Tensor, weight: Tensor, conv: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Tensor:
    """[group, position, input]: the convolution itself cuts them out, with kernels that each copy one value."""
    x = x if x.ndim == weight.ndim else x[None]
    channels, kernel = x.shape[1], weight.shape[2:]
    names = ("stride", "padding", "dilation")
    geometry = dict(zip(names, args[3:], strict=False)) | {name: kwargs[name] for name in names if name in kwargs}
    copying = torch.eye(kernel.numel(), dtype=x.dtype, device=x.device).repeat(channels, 1).view(-1, 1, *kernel)
    patches = conv(x, copying, None, **geometry, groups=channels)
    return patches.transpose(0, 1).reshape(channels // weight.shape[1], weight[0].numel(), -1).mT


def _watch(
    simulation: Simulation, parameters: dict[WeightQuantizer, Tensor], runs: Sequence[Run]
) -> Iterator[_ObservedWeight]:
    """Each weight that some rank has used."""
    grams: dict[WeightQuantizer, Any] = defaultdict(int)
    places: dict[WeightQuantizer, Any] = {}
    for run in runs:
        inputs = partial(_Inputs, parameters, grams, places, simulation)
        with untouched(simulation.model, training=False), executing(simulation, inputs):
            run()
    by_rank = distributed.from_all_ranks([places.get(quantizer) for quantizer in parameters])
    for (quantizer, parameter), *found in zip(parameters.items(), *by_rank, strict=True):
        if any(found):
            strides, offset, groups = next(filter(None, found))
            width = math.prod(quantizer.shape) // quantizer.channel_count
            gram = torch.zeros(groups, width, width, dtype=torch.float32, device=parameter.device)
            distributed.reduce([(gram.add_(grams.pop(quantizer, 0)), "sum")])
            yield _ObservedWeight(quantizer, parameter.as_strided(quantizer.shape, strides, offset), gram)


def _stacks(layers: Iterable[_ObservedWeight]) -> Iterator[list[_ObservedWeight]]:
    """Layers of one shape and spec are rounded side by side, since the time goes into launches for each input."""
    stacks: dict[Any, list[_ObservedWeight]] = defaultdict(list)
    for layer in layers:
        kind = layer.quantizer.spec, layer.weight.numel(), layer.gram.shape
        if (len(stacks[kind]) + 1) * max(layer.weight.numel(), layer.gram.numel()) > _STACK_ELEMENTS and stacks[kind]:
            yield stacks.pop(kind)
        stacks[kind].append(layer)
    yield from stacks.values()


def _by_input(layer: _ObservedWeight) -> list[Tensor]:
    """The tensor that the range covers, its scale and its offset, each as [group, input, output]."""
    quantizer, weight, gram = layer
    axis, found = quantizer.weight_plan.layout.output_axes[0], []
    for tensor in (quantizer.scaled(weight.float()), *quantizer.parameters()):
        for index, size in enumerate(quantizer.block or ()):
            tensor = tensor.repeat_interleave(size, index) if tensor.shape[index] < weight.shape[index] else tensor
        found.append(tensor.expand(weight.shape).movedim(axis, 0).reshape(len(gram), -1, gram.shape[1]).mT)
    return found


def _as_weight(by_input: Tensor, layer: _ObservedWeight) -> Tensor:
    """Undo `_by_input`."""
    axis = layer.quantizer.weight_plan.layout.output_axes[0]
    return by_input.mT.reshape(layer.weight.movedim(axis, 0).shape).movedim(0, axis)


def _rewrite(simulation: Simulation, stack: list[_ObservedWeight]) -> None:
    searches, grams = simulation.config.methods.compensate_ranges, torch.cat([layer.gram for layer in stack])
    order, shares, costs = _factor(grams, *(_DAMPING_FOR_RANGES if searches else _DAMPING))
    if searches:
        _search_ranges(simulation, stack, costs.take_along_dim(order.argsort(1), 1))
    parts = zip(*map(_by_input, stack), strict=True)
    target, scale, offset = (torch.cat(part).take_along_dim(order, 1) for part in parts)
    results = _round_in_turn(target, scale, offset, shares, stack[0].quantizer.format)
    for layer, rounded in zip(stack, results.take_along_dim(order.argsort(1), 1).chunk(len(stack)), strict=True):
        layer.weight.copy_(layer.quantizer.unscaled(_as_weight(rounded, layer), layer.weight.float()))
        distributed.take_from_first_rank([layer.weight])


def _search_ranges(simulation: Simulation, stack: list[_ObservedWeight], costs: Tensor) -> None:
    """The ranges with the least error in the outputs. That in the weights would clip one that meets a huge input."""
    table = stack[0].quantizer.table
    if table is None or table.is_fixed or not isinstance(table.observer, MSEObserver):
        return
    for layer, own in zip(stack, costs.chunk(len(stack)), strict=True):
        quantizer = layer.quantizer
        if quantizer.name not in simulation.frozen_names:
            spread = _as_weight(own.expand(-1, -1, layer.weight.numel() // own.numel()), layer)
            table.observer.search(quantizer.scaled(layer.weight), spread, quantizer.block, quantizer.start)
    distributed.reduce(table.observer.pending())
    table.commit()


def _factor(gram: Tensor, of_mean: float, of_own: float) -> tuple[Tensor, Tensor, Tensor]:
    """The order of the inputs, the strongest first; and in that order, Uᵀ and the diagonal of D.

    With gram = U·D·Uᵀ and U unit upper triangular, the squared error of the outputs is Σⱼ Dⱼ (eⱼ + Σᵢ₍ᵢ<ⱼ₎ Uᵢⱼ eᵢ)² for
    the weights' errors e. So each term is least where weight j is rounded with the correction Σᵢ Uᵢⱼ eᵢ added, and the
    error of that rounding costs Dⱼ.
    """
    power = gram.diagonal(dim1=1, dim2=2)
    gram = (gram / power.mean(1)[:, None, None]).nan_to_num(0, 0, 0)  # without any input, each takes its nearest code
    gram.diagonal(dim1=1, dim2=2).mul_(1 + of_own).add_(of_mean)
    order = power.argsort(dim=1, descending=True, stable=True)[:, :, None]
    backwards = order.flip(1)
    factor = torch.linalg.cholesky(gram.take_along_dim(backwards, 1).take_along_dim(backwards.mT, 2)).flip(1, 2)
    roots = factor.diagonal(dim1=1, dim2=2)
    return order, (factor / roots[:, None]).mT, roots[:, :, None].square()


def _round_in_turn(weight: Tensor, scale: Tensor, offset: Tensor, shares: Tensor, format: NumberFormat) -> Tensor:
    """Round one input's weights after the other's. `shares` are those of each earlier error in their corrections."""
    rounded, errors = torch.empty_like(weight), torch.zeros_like(weight)
    for start in range(0, weight.shape[1], _COLUMNS):
        block = slice(start, start + _COLUMNS)
        corrected = weight[:, block] + shares[:, block, :start] @ errors[:, :start]
        for j, wanted in enumerate(corrected.unbind(1), start):
            wanted = wanted + (shares[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            rounded[:, j] = format.reference(wanted, scale[:, j], offset[:, j])
            errors[:, j] = weight[:, j] - rounded[:, j]
    return rounded
