"""Traces a prepared model as deployed: BatchNorm gone, and each format's own ops for quantizers and weights."""

from __future__ import annotations

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from qat import backends
from qat.config import Spec
from qat.errors import QatError
from qat.export.by_hand import standing_in
from qat.export.detection import traceable_nms
from qat.export.failures import first_line
from qat.export.file_format import Request
from qat.export.notes import Notes, Noting, parted_from_norm, result_grid
from qat.export.signature import DynamicAxes, FlatModel
from qat.export.spellings import Table, embedding_bag, portable
from qat.export.stored import Stored, channels_first
from qat.fake_quantize import FakeQuantize
from qat.intercept import ops
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.observers.mapping import spec_qparams
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import ActivationGrid, has_folded_norm, is_fused_clip, require_range
from qat.simulation.following import Following
from qat.simulation.injection import executing
from qat.simulation.sites import Site

T = TypeVar("T")
aten = torch.ops.aten

_SELECTING = ("cat", "max_pool")


class Emitter:
    """How one format writes quantizers and stored tensors into a traced graph."""

    largest_rescale: float | None = None  # of input scale × weight scale / output scale; see `Stored.rescaled`

    def start(self, stored: list[Stored], constants: nn.Module) -> None:
        """Called before tracing, with all that `constant` will be given. `constants` may take buffers."""

    def activation(self, x: Tensor, grid: ActivationGrid, label: str | None) -> Tensor:
        """`label` names a quantizer's call. It is None where `x` is put on a grid only so that an op can fuse."""
        raise NotImplementedError

    def dynamic(self, x: Tensor, spec: Spec) -> Tensor | None:
        """`x` on the grid that covers it, if the format has ops for that. Otherwise it is spelled out in float."""
        return None

    def floats(self, x: Tensor, spec: Spec, scale: float | None) -> Tensor:
        """`x` on a floating-point grid, with the tensor's stored scale if it has one."""
        raise NotImplementedError

    def constant(self, stored: Stored) -> Tensor:
        raise NotImplementedError

    def spellings(self, graph: fx.Graph) -> Table:
        """The ops of this graph that the format wants in terms of others."""
        return portable(graph)

    def needs_grid_before_clip(self, grid: ActivationGrid) -> bool:
        """Whether a layer would lose its integer kernel to a clip that its grid does not absorb."""
        return False


class Labels:
    """Names each call of a quantizer, alike in tracing and in verification."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()

    def next(self, quantizer: Quantizer) -> str:
        self._calls[quantizer.name] += 1
        count = self._calls[quantizer.name]
        return quantizer.name if count == 1 else f"{quantizer.name}@{count}"


def _rounded(x: Tensor, scale: Tensor | float, zero_point: Tensor | int, quantizer: Quantizer) -> Tensor:
    """The quantizer's arithmetic in plain float ops, for grids that no format has a node for."""
    numbers, shift = quantizer.format, quantizer.format.shift
    steps = numbers.round(x / scale - shift if shift else x / scale)
    steps = (steps + zero_point).clamp(numbers.lowest, numbers.highest) - zero_point
    return (steps + shift if shift else steps) * scale


class _Tracing(Following):
    def __init__(self, simulation: Simulation, flat: FlatModel, notes: Notes, emitter: Emitter, scope: Scope) -> None:
        super().__init__(simulation, flat.passed, scope)
        self.emitter = emitter
        self.notes = notes
        self.labels = Labels()

    def _next(self, noted: dict[Site, list[T]], site: Site) -> T:
        if not noted[site]:
            raise QatError(f"{site.name} runs while the model is traced, but not in eval mode on the same inputs.")
        return noted[site].pop(0)

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer.spec.format != "int":
            require_range(self.simulation, quantizer)
            return self.emitter.floats(x, quantizer.spec, self.notes.float_scales.get(quantizer))
        if quantizer.table is None:
            own = self.emitter.dynamic(x, quantizer.spec)
            return self.resized_weight(quantizer, x) if own is None else own
        if any(isinstance(size, int) and size == 0 for size in x.shape):
            return x
        require_range(self.simulation, quantizer)
        grid = self.notes.grids[quantizer]
        if grid.shift:
            return _rounded(x, grid.scale, grid.zero_point, quantizer)
        return self.emitter.activation(x, grid, self.labels.next(quantizer))

    def resized_weight(self, quantizer: Quantizer, weight: Tensor) -> Tensor:
        """A tensor that brings its own range, which the file then has to compute too."""
        per_token = quantizer.plan.weight is None and quantizer.spec.granularity == "token"
        axes = [-1] if per_token else list(range(weight.ndim))
        low, high = weight.amin(axes, keepdim=True), weight.amax(axes, keepdim=True)
        return _rounded(weight, *spec_qparams(low, high, quantizer.spec), quantizer)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.emitter.constant(self._next(self.notes.weights, site))
        if (order := channels_first(quantizer)) is not None:
            result = result.reshape([quantizer.view[axis] for axis in order])
            result = result.permute([order.index(axis) for axis in range(len(order))])
        return result if tuple(result.shape) == quantizer.shape else result.reshape(quantizer.shape)

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        return self.emitter.constant(self._next(self.notes.biases, site))

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        operands = op.operands(args, kwargs)
        if site.folded_into is not None:
            return operands[0]
        if moved := self._next(self.notes.moved, site):
            operands = [self.emitter.activation(x, moved[i], None) if i in moved else x for i, x in enumerate(operands)]
            args, kwargs = op.with_operands(args, kwargs, operands)
        if has_folded_norm(site):
            bias = self.emitter.constant(self._next(self.notes.biases, site))
            position = op.roles.index("bias")
            if position < len(args):
                args = [*args[:position], bias, *args[position + 1 :]]
            else:
                kwargs = {**kwargs, op.names[position]: bias}
        elif is_fused_clip(self.simulation.plan, site, operands):
            grid = self._next(self.notes.clips, site)
            if grid is not None and not grid.shift and self.emitter.needs_grid_before_clip(grid):
                # Rounding is monotone, so doing it on both sides of a clip changes no value.
                args, kwargs = op.with_operands(args, kwargs, [self.emitter.activation(operands[0], grid, None)])
        elif site.plan.kind in _SELECTING and site.plan.kind in self.simulation.config.target.share:
            # A rule may have ended the sharing of ranges that the kernel needs. Rounding first selects the same values.
            shared = result_grid(self.simulation, self.notes, site)
            if shared is not None and not shared.shift:
                operands = [self.emitter.activation(x, shared, None) if x.numel() != 0 else x for x in operands]
                args, kwargs = op.with_operands(args, kwargs, operands)
        result = (embedding_bag if function is F.embedding_bag else function)(*args, **kwargs)
        kept = None if site.plan.keeps is None else self.notes.grids.get(self.simulation.quantizers[site.plan.keeps])
        if kept is None or kept.shift:
            return result
        if isinstance(result, Tensor):
            return self.emitter.activation(result, kept, None)
        return (self.emitter.activation(result[0], kept, None), *result[1:])


@contextmanager
def quiet() -> Iterator[None]:
    """Silence what the exporters say about their own insides. Our warnings, and all errors, still show."""
    loggers = [
        logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir", "executorch")
    ]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch|onnx|executorch|contextlib")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def dynamic_shapes(flat: FlatModel, axes: DynamicAxes) -> Any:
    """For `torch.export`. An axis that the model ties to a constant stays fixed, and does not fail."""
    return (tuple(_dims(axes.get(name, {})) for name in flat.input_names),) if axes else None


def _dims(axes: Mapping[int, int | None]) -> dict[int, Any]:
    return {axis: Dim.AUTO if largest is None else Dim.AUTO(max=largest) for axis, largest in axes.items()}


@contextmanager
def _scratch_sites(simulation: Simulation) -> Iterator[None]:
    """Some libraries take another path while they are traced. The model is not to remember those unplanned ops."""
    own, simulation.sites = simulation.sites, copy.copy(simulation.sites)
    vars(simulation.sites).update({name: v.copy() for name, v in vars(own).items() if isinstance(v, dict | set)})
    try:
        yield
    finally:
        simulation.sites = own


def trace(request: Request, emitter: Emitter) -> ExportedProgram:
    """With `integer_io`, each float input and output gets its grid at the very end, for the format to take off."""
    simulation, flat = request.simulation, request.flat
    with untouched(flat, training=False), _scratch_sites(simulation):
        notes = _take_notes(request, emitter)
        flat.constants = nn.Module()
        emitter.start(notes.distinct(), flat.constants)

        def hand_placed(name: str, module: FakeQuantize, x: Tensor) -> Tensor:
            found = notes.by_hand.pop(0)
            if isinstance(found, Stored):
                return emitter.constant(found)
            if found is not None:
                return emitter.activation(x, found, name)
            with backends.set_backend("torch_builtins"):
                return module.on_grid(x)

        def on_grid(name: str, x: Tensor) -> Tensor:
            return emitter.activation(x, flat.grids[name], None) if name in flat.grids else x

        mode = _unquantized if request.in_float else partial(_Tracing, simulation, flat, notes, emitter)
        stand_in = _unchanged if request.in_float else hand_placed
        with executing(simulation, mode), standing_in(flat, stand_in), flat.ending_in(on_grid), traceable_nms():
            try:
                shapes = dynamic_shapes(flat, request.dynamic_axes)
                program = torch.export.export(flat, tuple(flat.example), dynamic_shapes=shapes, strict=False)
            except QatError:
                raise
            except Exception as error:
                raise QatError(
                    f"torch.export cannot trace {type(flat.model).__name__}: {first_line(error)} A file holds one "
                    "path through the model, so forward must not branch on a tensor's values. Export a submodule, or "
                    "a wrapper without the branch."
                ) from error
    # This also makes in-place ops functional.
    program = program.run_decompositions(emitter.spellings(program.graph))
    _drop_copies(program)
    return program


def _take_notes(request: Request, emitter: Emitter) -> Notes:
    simulation, flat = request.simulation, request.flat
    activations = [q for q in simulation.quantizers if q.plan.weight is None and q.table is not None and q.ready]
    notes = Notes({q: ActivationGrid.of(q) for q in activations if q.spec.format == "int"}, emitter.largest_rescale)
    notes.float_scales = {q: float(q.parameters().scale) for q in activations if q not in notes.grids}
    inputs = dict(zip(flat.input_names, (x.clone() for x in flat.example), strict=True))
    notes.origins.update({x: name for name, x in inputs.items()})
    mode = _unquantized if request.in_float else partial(Noting, simulation, flat, notes)
    with executing(simulation, mode), standing_in(flat, _unchanged if request.in_float else notes.hand_placed):
        outputs = flat.named_outputs(list(inputs.values()))
    if notes.awaiting_norm:
        raise parted_from_norm(notes.awaiting_norm.pop())
    flat.output_names, flat.grids = [name for name, _ in outputs], {}
    flat.output_types = [x.dtype for _, x in outputs]
    if request.integer_io:
        ends = [(name, x, notes.input_grids[name]) for name, x in flat.parted(list(inputs.items()))[0]]
        ends += [(name, x, {notes.origins.get(x)}) for name, x in flat.parted(outputs)[0]]
        flat.grids = {name: _only_grid(name, grids) for name, x, grids in ends if x.is_floating_point()}
    return notes


def _only_grid(name: str, found: set[Any]) -> ActivationGrid:
    grids = [grid for grid in found if isinstance(grid, ActivationGrid) and not grid.shift]
    if len(grids) != 1:
        raise QatError(
            f"integer_io needs '{name}' on one grid, but it lies on {len(grids) or 'none'}. Prepare the model with "
            "placement=every_op, or give that tensor a grid with a rule."
        )
    return grids[0]


def _unquantized(scope: Scope) -> None:
    return None


def _unchanged(name: str, module: FakeQuantize, x: Tensor) -> Tensor:
    return x


def _drop_copies(program: ExportedProgram) -> None:
    """Remove what in-place ops and dropout leave behind, so that either spelling gives the same file."""
    graph = program.graph
    for node in list(graph.nodes):
        source = _copied(node)
        is_output = any(user.op == "output" for user in node.users)
        if source is None or (is_output and source.op == "placeholder"):
            continue
        if is_output:
            program.graph_signature.replace_all_uses(node.name, source.name)
        node.replace_all_uses_with(source)
        graph.erase_node(node)
    graph.eliminate_dead_code()
    program.graph_module.recompile()


def _copied(node: fx.Node) -> fx.Node | None:
    if node.target is aten.dropout.default and not node.args[2]:
        return node.all_input_nodes[0]
    if node.target not in (aten.clone.default, aten.copy.default, aten.alias.default):
        return None
    source = node.args[1 if node.target is aten.copy.default else 0]
    if not isinstance(source, fx.Node):
        return None
    # Compared as text, since comparing symbolic sizes would add guards on them.
    own, other = (str((v.dtype, v.shape, v.stride())) for v in (node.meta["val"], source.meta["val"]))
    return source if own == other else None
