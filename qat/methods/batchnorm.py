"""BatchNorm re-estimation: running statistics lag behind weights whose codes keep flipping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qat.errors import QatError
from qat.intercept.recording import untouched
from qat.intercept.scopes import current_call
from qat.quantizers import distributed
from qat.simulation.evaluation import Evaluation
from qat.simulation.injection import executing
from qat.simulation.inputs import require_simulation, runs_on
from qat.torch_private import BatchNorm


def reestimate_batchnorm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any], Any] | None = None,
    norms: Iterable[nn.Module] | None = None,
) -> None:
    """Measure the BatchNorm statistics of the quantized model anew, on training batches. Every rank must call this.

    Args:
        batches: As for `qat.calibrate`, with its `forward`.
        norms: The modules to update. By default all, except those held in eval mode while the model trains.
    """
    simulation = require_simulation(model)
    root = simulation.model
    if norms is None:
        norms = [module for module in root.modules() if module.training or not root.training]
    chosen: list[Any] = [norm for norm in norms if isinstance(norm, BatchNorm) and norm.running_mean is not None]
    if not chosen or not simulation.enabled:
        return
    runs = runs_on(root, batches, forward, "reestimate_batchnorm")

    # Per norm and channel: the count, the sum and the sum of squares. On the host, since some devices lack float64.
    sums = {norm: np.zeros((3, len(norm.running_mean))) for norm in chosen}
    with ExitStack() as stack:
        stack.enter_context(untouched(root, training=False))
        stack.enter_context(executing(simulation, partial(Evaluation, simulation)))
        for norm in chosen:
            stack.enter_context(norm.register_forward_pre_hook(partial(_measure, sums[norm]), with_kwargs=True))
            stack.callback(setattr, norm, "momentum", norm.momentum)
            # Each normalizes by its batch, as in training, while the folded weights keep their codes.
            norm.training, norm.momentum = True, 0.0
        count = 0
        for run in runs:
            run()
            count += 1
    counts, gathered = zip(*distributed.from_all_ranks((count, list(sums.values()))), strict=True)
    if not any(counts):
        raise QatError("reestimate_batchnorm got no batches. Was the iterator already used up?")

    # Under one range per tensor, another variance would round the folded weight anew, and so undo the measurement.
    fixed = {
        weight.norm.variance.module for weight in simulation.quantizers.folded if weight.norm and weight.block is None
    }
    for norm, *of_ranks in zip(sums, *gathered, strict=True):
        size, total, squares = np.sum(of_ranks, axis=0)
        mean, seen = total / size.clip(min=1), size > 1
        _overwrite(norm.running_mean, mean, seen)
        if norm not in fixed:
            _overwrite(norm.running_var, ((squares - total * mean) / (size - 1).clip(min=1)).clip(min=0), seen)
        elif distributed.is_distributed():
            torch.distributed.broadcast(norm.running_var, 0)  # as DDP would before its next pass


def _overwrite(statistic: Tensor, values: np.ndarray, seen: np.ndarray) -> None:
    statistic.copy_(statistic.new_tensor(np.where(seen, values, statistic.tolist()).tolist()))


def _measure(sums: np.ndarray, norm: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x = next(iter([*args, *kwargs.values()]))
    if not x.numel():
        return
    with torch.no_grad(), _outside_scopes():
        variance, mean = np.array(torch.stack(torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)).tolist())
        moments = np.stack([np.ones_like(mean), mean, variance + mean * mean])
        sums += np.where(np.isfinite(moments).all(0), moments * (x.numel() // x.shape[1]), 0)


@contextmanager
def _outside_scopes() -> Iterator[None]:
    """Hide ops that are not the model's from the scope that is running."""
    with ExitStack() as stack:
        if (call := current_call()) is not None:
            stack.callback(setattr, call, "scope", call.scope)
            call.scope = None
        yield
