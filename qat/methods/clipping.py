"""Narrows each activation's range to the one that disturbs the model's outputs least.

An observer goes by a tensor's own error, so a few huge values set its range. But the outputs may hardly depend on
those, as with the neurons of a transformer that fire on a separator. One backward pass tells: a change d of a tensor
moves a projection of the outputs by about the sum of d times its gradient.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from qat import torch_private
from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.methods.probing import relative_error
from qat.methods.transforms.trial import FloatPass
from qat.quantizers import distributed
from qat.quantizers.ranges import Parameters, Quantizer
from qat.simulation.core import FIRST_BATCHES, Method, Simulation
from qat.simulation.handles import QuantizerHandle
from qat.simulation.injection import Run, executing

logger = logging.getLogger("qat")

_SHARES = (1.0, 0.71, 0.5, 0.35, 0.25, 0.18, 0.125)  # of the largest magnitude in the observer's range
_WORTH = 0.8  # of the error as it is, which a narrower range must get below


class _Search:
    """One quantizer's candidates, and the error that each would cause."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer
        low, high = quantizer.format.limits(*quantizer.parameters())
        bounds = torch.maximum(-low, high) * low.new_tensor(_SHARES)
        self.lows, self.highs = torch.maximum(low, -bounds), torch.minimum(high, bounds)
        narrower = quantizer.covering(self.lows[1:], self.highs[1:])
        self.grids = [quantizer.parameters(), *map(Parameters, *narrower)]
        self.errors = torch.zeros_like(bounds)

    def rounded(self, x: Tensor, choice: int) -> Tensor:
        return self.quantizer.format.quantize_dequantize(x, *self.grids[choice])

    def add(self, x: Tensor, gradient: Tensor) -> None:
        for choice in range(len(self.grids)):
            moves = ((self.rounded(x, choice) - x).float() * gradient).reshape(len(x), -1).sum(1)  # for each input
            self.errors[choice] += moves.square().nan_to_num(0.0, 0.0).sum()

    def best(self) -> int:
        return int(self.errors.argmin()) if self.errors.min() < _WORTH * self.errors[0] else 0


_Searches = dict[Quantizer, _Search]


class _Differentiating(FloatPass):
    """Shows each search its tensor and that tensor's gradient, in a backward pass to `anchor`."""

    def __init__(
        self,
        simulation: Simulation,
        outputs: list[Tensor],
        scope: Scope,
        *,
        searches: _Searches,
        anchor: Tensor,
        hooks: ExitStack,
    ) -> None:
        super().__init__(simulation, outputs, scope)
        self.searches, self.anchor, self.hooks = searches, anchor, hooks

    def enter(self, args: Args, kwargs: Kwargs) -> None:
        # These overrule a trainer's, which drops what a step saves when it runs for calibration.
        self.hooks.enter_context(saved_tensors_hooks(Tensor.detach, Tensor.detach))

    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        result = super().leave(module, args, kwargs, result)
        self.hooks.close()
        return result

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer not in self.searches or not (x.ndim and x.numel() and torch.is_grad_enabled()):
            return x
        values, x = x.detach().clone(), x + self.anchor.to(x.device)
        x.register_hook(partial(self.searches[quantizer].add, values))
        return x


class _Rounding(FloatPass):
    def __init__(
        self,
        simulation: Simulation,
        outputs: list[Tensor],
        scope: Scope,
        *,
        searches: _Searches,
        choices: dict[Quantizer, int],
    ) -> None:
        super().__init__(simulation, outputs, scope)
        self.searches, self.choices = searches, choices

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        search = self.searches.get(quantizer)
        return search.rounded(x, self.choices.get(quantizer, 0)) if search and x.numel() else x


@contextmanager
def _constant(model: nn.Module) -> Iterator[None]:
    """Autograd then keeps nothing for the weights' sake."""
    learned = [
        parameter for parameter in model.parameters() if parameter.requires_grad and not parameter.is_inference()
    ]
    try:
        for parameter in learned:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in learned:
            parameter.requires_grad_(True)


def _outputs(simulation: Simulation, run: Run, executor: Callable[..., FloatPass], **options: Any) -> list[Tensor]:
    outputs: list[Tensor] = []
    with executing(simulation, partial(executor, simulation, outputs, **options)):
        run()
    return [output for output in outputs if output.ndim and output.numel()]


def _measure(simulation: Simulation, searches: _Searches, run: Run, seed: int) -> list[Tensor]:
    """Add one batch to the errors, and return its outputs in float."""
    with untouched(simulation.model, training=False), _constant(simulation.model), torch.enable_grad():
        anchor, generator = torch.zeros((), requires_grad=True), torch.Generator().manual_seed(seed)
        with ExitStack() as hooks:
            outputs = _outputs(simulation, run, _Differentiating, searches=searches, anchor=anchor, hooks=hooks)
        parts = [x.where(x.abs() < 1e18, 0) for x in outputs if x.requires_grad]  # neither NaN nor a mask
        if not parts:
            raise RuntimeError("no output has a gradient")
        signs = [torch.randint(2, x.shape, generator=generator, device="cpu").to(x.device) * 2.0 - 1 for x in parts]
        directions = [each / x.detach().norm().clamp(min=1e-20) for x, each in zip(parts, signs, strict=True)]
        torch.autograd.grad(parts, anchor, directions, allow_unused=True)
    return [output.detach() for output in outputs]


class Clipping(Method):
    @torch.inference_mode(False)
    @torch.no_grad()
    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        spared = simulation.frozen_names | simulation.disabled_names
        searches = {
            quantizer: _Search(quantizer)
            for quantizer in simulation.quantizers
            if quantizer.plan.weight is None and quantizer.table and not quantizer.table.is_fixed and quantizer.ready
            if not quantizer.spec.is_two_level and quantizer.name not in spared
        }
        if not searches:
            return
        runs, failure, exact = runs[:FIRST_BATCHES], None, []
        if any(map(torch_private.is_sharded, simulation.model.parameters())):
            failure = "FSDP has sharded the weights"
        else:
            try:
                exact = [_measure(simulation, searches, run, seed) for seed, run in enumerate(runs)]
            except Exception as error:  # an op without a derivative, or too little memory
                failure = f"its backward pass failed: {repr(error)[:200]}"
        if failure := next(filter(None, distributed.from_all_ranks(failure)), None):
            logger.warning("methods.clip leaves the ranges as the observers set them, since %s.", failure)
            return
        distributed.reduce([(search.errors, "sum") for search in searches.values()])
        choices = {quantizer: choice for quantizer, search in searches.items() if (choice := search.best())}

        def error_with(choices: dict[Quantizer, int]) -> float:
            total = 0.0
            for run, expected in zip(runs, exact, strict=True):
                with untouched(simulation.model, training=False):
                    outputs = _outputs(simulation, run, _Rounding, searches=searches, choices=choices)
                total += relative_error([output.detach() for output in outputs], expected)
            return sum(distributed.from_all_ranks(total))

        if not choices:
            return
        # Gradients speak only for small changes, so the outputs themselves have the last word.
        halfway = {quantizer: (choice + 1) // 2 for quantizer, choice in choices.items()}
        choices = min(({}, halfway, choices), key=error_with)
        for quantizer, choice in choices.items():
            handle = QuantizerHandle(simulation, quantizer.name)
            handle.set(searches[quantizer].lows[choice], searches[quantizer].highs[choice])
            handle.frozen = False
        for table in {quantizer.table for quantizer in choices}:
            if table is not None and table.ceilings is not None:
                table.ceilings.lower(table.observer.min_val, table.observer.max_val)
        logger.info("Clipping narrowed %d of %d ranges.", len(choices), len(searches))
