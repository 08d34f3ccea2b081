"""What all modes that run a prepared model share, and those of training and calibration."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept import attention, expressions, ops
from qat.intercept.matching import AmbiguousLine
from qat.intercept.scopes import Call, Scope
from qat.quantizers.ranges import Parameters, Quantizer
from qat.quantizers.weights import WeightQuantizer, bias_scale, round_bias, unscale
from qat.simulation.core import Simulation
from qat.simulation.range_gradients import passes_through
from qat.simulation.sites import Site

_DATA = frozenset({Tensor.data.__get__, Tensor.data.__set__})  # type: ignore[attr-defined]
_READS = "item tolist numpy __bool__ __int__ __float__ __index__ __array__ __contains__ equal nonzero is_nonzero"
_NOTED = _DATA | {*ops.spellings(_READS)}


def apply_grid(quantizer: Quantizer, x: Tensor, parameters: Parameters, block: tuple[int, ...] | None) -> Tensor:
    return quantizer.format.quantize_dequantize(x, parameters[0], parameters[1], block)


def apply_own_grid(quantizer: Quantizer, x: Tensor) -> Tensor:
    block = quantizer.block_for(x)
    return apply_grid(quantizer, x, quantizer.parameters_of(x, block), block)


class Executor(Call):
    """Finds each op's site, and applies its quantizers. Subclasses say what applying one means."""

    skips_idle = False  # whether ops that the config never quantizes may run without being counted

    def __init__(self, simulation: Simulation, scope: Scope) -> None:
        super().__init__(simulation, scope)
        self.simulation = simulation
        self.disabled = simulation.disabled_names

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        raise NotImplementedError

    def operand(self, site: Site, quantizer: Quantizer, x: Tensor) -> Tensor:
        """An activation on its way into a site."""
        return self.activation(quantizer, x)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        return bias

    def may_write(self, tensor: Tensor) -> None:
        """The model has reached for `tensor.data`, whose writes count no version."""

    def _note(self, function: Any, args: ops.Args) -> None:
        if function in _DATA:
            self.simulation.rest.reaches_for_data = True
            self.may_write(args[0])
        else:
            self.simulation.rest.reads_values = True

    @torch_private.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: ops.Args = (), kwargs: ops.Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            index = ops.traced_index(func)
            if index == ops.NESTED_GRAPH:
                # Inside these (checkpointing, torch.cond) the compiler switches the mode off, and sites would be lost.
                torch_private.leave_graph(
                    "qat cannot see inside a compiled checkpoint or torch.cond; use fullgraph=False"
                )
        else:
            index = ops.INDEX.get(func)
            if index is None and func in _NOTED:
                self._note(func, args)
            if (
                index is not None
                and self.skips_idle
                and self.scope
                and self.simulation.sites.is_idle(self.scope, index)
            ):
                index = None
        if index is None or self.scope is None or self.scope.is_loss:
            return func(*args, **kwargs)
        op = ops.OPS[index]
        if op.kind == "multi_head_attention" or (op.kind == "attention" and self.simulation.inside_attention):
            return attention.decompose(self, op, args, kwargs)
        return self.run(self.scope, op, func, args, kwargs)

    def run(self, scope: Scope, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        operands = op.operands(args, kwargs)
        for operand in operands:
            if operand.is_floating_point():
                break
        else:
            return function(*args, **kwargs)
        numbered = self.simulation.flow.numbered
        if torch.compiler.is_dynamo_compiling():
            expression = expressions.traced(numbered) or ""
        else:
            expression = expressions.running().expression if numbered else expressions.running().text
        key = (scope.path, op.kind, expression + self.label)
        site = self.find(key, scope, op, operands)
        if site is None:
            result = function(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self.simulation.sites.ran_in_float(key, result)
            return result
        if site.is_float:
            return function(*args, **kwargs)
        return self.run_site(site, op, function, operands, args, kwargs)

    def find(self, key: tuple[str, str, str], scope: Scope, op: ops.Op, operands: list[Tensor]) -> Site | None:
        table = self.simulation.sites
        if key not in table.by_key and key not in table.renamed:
            torch_private.leave_graph("qat met an op that is not in its plan; run qat.calibrate on such inputs")
            table.admit(key, scope, op, operands)
        key = table.renamed.get(key, key)
        calls = table.by_key[key]
        occurrence = self.count(key)
        return calls[occurrence] if occurrence < len(calls) else calls[-1]

    def run_site(
        self,
        site: Site,
        op: ops.Op,
        function: Callable[..., Any],
        operands: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
    ) -> Any:
        target = operands[0] if op.writes_in_place(args, kwargs) else kwargs.get("out")
        if target is not None or site.inputs or site.weights:
            if target is operands[0]:
                # Work on a copy, and write the quantized result back: the caller may discard what the op returns.
                operands[0] = target.clone()
            elif target is not None:
                kwargs = {name: value for name, value in kwargs.items() if name != "out"}
            self.quantize_operands(site, operands)
            args, kwargs = op.with_operands(args, kwargs, operands)
        if site.folded_into is not None and site.folded_into.weights[0][1].name in self.disabled:
            result = function(*args, **kwargs)
        else:
            result = self.compute(site, op, function, args, kwargs)
        if site.output is not None and site.output.name not in self.disabled:
            if isinstance(result, Tensor):
                result = self.activation(site.output, result) if result.is_floating_point() else result
            else:
                quantized = [self.activation(site.output, part) for part in result[: op.outputs]]
                result = (*quantized, *result[op.outputs :])
        return result if target is None else target.copy_(result)

    def quantize_operands(self, site: Site, operands: list[Tensor]) -> None:
        for slot, quantizer in site.inputs:
            if slot < len(operands) and operands[slot].is_floating_point() and quantizer.name not in self.disabled:
                operands[slot] = self.operand(site, quantizer, operands[slot])
        bias = None if site.bias_slot is None or site.bias_slot >= len(operands) else operands[site.bias_slot]
        for slot, weight_quantizer in site.weights:
            weight = operands[slot]
            if weight_quantizer.name in self.disabled:
                bias = None
            elif weight.shape == weight_quantizer.shape:
                operands[slot] = self.weight(site, weight_quantizer, weight, bias)
            elif weight_quantizer.weight_plan.tensor is not None:
                raise QatError(
                    f"{weight_quantizer.name} had the shape {weight_quantizer.shape} when the model was prepared, and "
                    f"now has {tuple(weight.shape)}. Call qat.remove, change the model, and prepare it again."
                )
            else:
                # A slice of a table that follows the input's length has no fixed ranges, so it brings its own.
                operands[slot] = self.resized_weight(weight_quantizer, weight)
                return
        if bias is not None and site.rounds_own_bias:
            operands[site.bias_slot] = self.bias(site, bias)  # type: ignore[index]

    def resized_weight(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        return apply_grid(quantizer, weight, quantizer.parameters_of(weight, None), None)

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        return function(*args, **kwargs)


class Training(Executor):
    """Quantizes with the committed ranges, and shows the data to their observers."""

    def __init__(self, simulation: Simulation, scope: Scope, observing: bool) -> None:
        super().__init__(simulation, scope)
        self.observing = observing
        self.moving = self.learning = not simulation.frozen

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.learning and self.simulation.range_gradients is not None and self.scope is not None:
            self.learning = not passes_through(self.scope.module, [args, kwargs])
        for method in self.simulation.methods:
            method.before_call(self)

    def again(self) -> Call:
        twin = super().again()
        assert isinstance(twin, Training)
        twin.observing = False
        return twin

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if self.simulation.range_gradients is not None and self.observing and not torch.compiler.is_compiling():
            self.simulation.range_gradients.watch(result)
        for method in self.simulation.methods:
            result = method.after_call(self, module, args, kwargs, result)
        return result

    def parameters(self, quantizer: Quantizer, learning: bool) -> Parameters:
        return quantizer.parameters(learning)

    def multiplier(self, quantizer: WeightQuantizer) -> Tensor | None:
        """A copy, since a step may come before the backward pass."""
        return None if quantizer.multiplier is None else quantizer.multiplier.clone()

    def _quantize(self, quantizer: Quantizer, x: Tensor, observe: bool) -> Tensor:
        if not quantizer.ready:
            if observe:
                quantizer.observe(x)
                self.simulation.quantizers.saw_unknown = True
            return apply_own_grid(quantizer, x)
        if quantizer.table is None:
            return apply_own_grid(quantizer, x)
        if observe and self.moving and not quantizer.spec.learned:
            quantizer.observe(x)
        return apply_grid(quantizer, x, self.parameters(quantizer, self.learning), quantizer.block)

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return self._quantize(quantizer, x, self.observing) if x.numel() else x

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not quantizer.ready:
            self.simulation.quantizers.saw_unknown = True
        multiplier = self.multiplier(quantizer)
        scaled = quantizer.scaled(weight, multiplier)
        quantized = self._quantize(quantizer, scaled, self.observing and not quantizer.read_at_step)
        if multiplier is not None:
            quantized = unscale(quantized, multiplier, weight.reshape(quantizer.view)).to(weight.dtype)
        if quantizer.view != quantizer.shape:
            quantized = quantized.reshape(quantizer.shape)
        for method in self.simulation.weight_methods:
            quantized = method.weight(quantizer, weight, quantized)
        return quantized

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        grid, quantizer = site.input_grid, site.weights[0][1]
        if grid is None or not (grid.ready and quantizer.ready):
            return bias
        return round_bias(bias, bias_scale(grid.parameters().scale, quantizer.parameters().scale))


class Calibration(Executor):
    """Runs in float, and shows the data to the observers."""

    def __init__(
        self, simulation: Simulation, scope: Scope, searched: set[Quantizer] | None = None, known: Container[str] = ()
    ) -> None:
        super().__init__(simulation, scope)
        self.known = known  # the quantizers that have seen this batch already
        self.searched = set() if searched is None else searched  # computed weights that earlier batches have shown
        self.disabled = frozenset()

    def find(self, key: tuple[str, str, str], scope: Scope, op: ops.Op, operands: list[Tensor]) -> Site | None:
        table = self.simulation.sites
        with suppress(AmbiguousLine):
            key = table.recorded(key)
        site = table.exact(key, self.count(key))
        if site is None:
            table.incomplete = True
        return site

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        assert self.scope is not None
        if self.simulation.sites.left_unquantized(self.scope.path, self.counts):
            self.simulation.sites.incomplete = True
        return result

    def met_ambiguous(self, error: AmbiguousLine) -> None:
        self.simulation.sites.incomplete = True

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer.name not in self.known:
            quantizer.observe(x, calibrating=True)
        return x

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not quantizer.read_at_step and quantizer not in self.searched:
            quantizer.observe(quantizer.scaled(weight))
            if quantizer.table is not None and not quantizer.table.observer.extrema_only:
                self.searched.add(quantizer)  # a search is slow, and the next batch would give the same range
        return weight

    def resized_weight(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        return weight
