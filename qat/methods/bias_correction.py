"""Bias correction (Nagel et al., 2019): a layer's bias takes up the mean error that rounding its weight leaves.

The corrections are kept beside the ranges, so calibration leaves the user's parameters as they were. The first training
step moves them into the biases that it trains, and drops the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from qat.intercept import ops
from qat.intercept.recording import untouched
from qat.intercept.scopes import Scope
from qat.quantizers import distributed
from qat.quantizers.weights import FoldedNorm, TensorRef, WeightQuantizer
from qat.simulation.core import FIRST_BATCHES, Method, Simulation
from qat.simulation.evaluation import Evaluation
from qat.simulation.injection import Run, executing
from qat.simulation.sites import Site

_PARTS = 16  # of each batch. The median of their means stands for the mean, which one wild input would carry off


def _has_room(site: Site, weight: WeightQuantizer) -> bool:
    """Whether this layer has an integer bias, with one value for each of the weight's channels."""
    has_bias = site.bias is not None and site.bias.local().shape == (weight.channel_count,)
    return site.input_grid is not None and len(site.weights) == 1 and (has_bias or weight.norm is not None)


class BiasCorrection(Method):
    corrections: Tensor
    has_trained: Tensor  # the float weights are then no longer what the rounded ones should resemble

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        unfit = {weight for site in simulation.sites.all for _, weight in site.weights if not _has_room(site, weight)}
        weights = [weight for weight in simulation.quantizers.weights if weight not in unfit]
        starts = list(accumulate((weight.channel_count for weight in weights), initial=0))
        self.places = {weight.name: slice(*starts[i : i + 2]) for i, weight in enumerate(weights)}
        device = simulation.quantizers.device
        self.register_buffer("corrections", torch.zeros(starts[-1], dtype=torch.float32, device=device))
        self.register_buffer("has_trained", torch.tensor(False, device=device))
        self.may_hold_some = True
        self.register_load_state_dict_post_hook(_note_loading)
        for weight in weights:
            weight.bias_correction = partial(self._of, weight.name)

    def _of(self, name: str) -> Tensor:
        return self.corrections[self.places[name]]

    def after_calibration(self, simulation: Simulation, runs: Sequence[Run]) -> None:
        self.corrections.zero_()
        if self.has_trained or not self.places:
            return
        means: dict[str, list[Tensor]] = defaultdict(list)
        for run in runs[:FIRST_BATCHES]:
            with (
                untouched(simulation.model, training=False),
                executing(simulation, partial(_Measuring, simulation, means)),
            ):
                run()
        errors, counts = torch.zeros_like(self.corrections), torch.zeros_like(self.corrections)
        for name, parts in means.items():
            errors[self.places[name]] = _median(torch.stack(parts))
            counts[self.places[name]] = 1
        distributed.reduce([(errors, "sum"), (counts, "sum")])
        self.corrections.copy_((errors / counts).nan_to_num(0.0, 0.0, 0.0))
        self.may_hold_some = True

    def after_step(self, simulation: Simulation) -> None:
        if self.may_hold_some and not simulation.trains_in_float:
            biases = {weight: site.bias for site in simulation.sites.all for _, weight in site.weights}
            for weight, bias in biases.items():
                if weight.name in self.places:
                    _hand_over(self._of(weight.name), weight.norm, bias)
            self.corrections.zero_()
            self.has_trained.fill_(True)
            self.may_hold_some = False


def _median(rows: Tensor) -> Tensor:
    """`rows.nanquantile(0.5, 0)`, without the float64 in which that counts its ranks."""
    last = ((~rows.isnan()).sum(0) - 1).clamp(min=0)
    lower, upper = rows.sort(0).values.gather(0, torch.stack([last // 2, (last + 1) // 2]))
    return lower.lerp(upper, 0.5)


def _hand_over(correction: Tensor, norm: FoldedNorm | None, bias: TensorRef | None) -> None:
    if norm is not None:
        if norm.mean.module.training:
            return  # its running mean takes the error up
        bias = norm.bias
    tensor = None if bias is None else bias.plain()
    if tensor is not None and tensor.requires_grad:
        tensor += correction if norm is None else correction * norm.gain()


def _note_loading(method: BiasCorrection, keys: Any) -> None:
    method.may_hold_some = True


class _Measuring(Evaluation):
    """Runs in float, and notes what each layer's output would lose on average if its weight were rounded."""

    def __init__(self, simulation: Simulation, means: dict[str, list[Tensor]], scope: Scope) -> None:
        super().__init__(simulation, scope)
        self.means = means

    def run_site(
        self,
        site: Site,
        op: ops.Op,
        function: Callable[..., Any],
        operands: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
    ) -> Any:
        for slot, weight in site.weights:
            is_rounded = weight.table is not None and weight.table.is_held  # which has seen to its bias
            if weight.bias_correction and weight.ready and operands[slot].shape == weight.shape and not is_rounded:
                changed, bias = list(operands), None
                if site.bias_slot is not None and site.bias_slot < len(operands):
                    bias = operands[site.bias_slot]
                    changed[site.bias_slot] = torch.zeros_like(bias)
                changed[slot] = operands[slot] - self.weight(site, weight, operands[slot], bias)
                error_args, error_kwargs = op.with_operands(args, kwargs, changed)
                error = function(*error_args, **error_kwargs).detach().float()
                axis = 1 - len(weight.shape) if op.kind.startswith("conv") else -1
                rows = error.movedim(axis, -1).reshape(-1, weight.channel_count)
                self.means[weight.name] += [part.mean(0) for part in rows.chunk(_PARTS)]
        return function(*args, **kwargs)
