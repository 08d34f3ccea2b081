"""Quantization-aware training from any loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from qat.checkpoint import peft_models
from qat.checkpoint.position import position_of
from qat.config import get_config
from qat.errors import QatError
from qat.simulation.attachment import detach
from qat.simulation.core import simulation_of, unwrapped
from qat.simulation.handles import tell_if_rounded
from qat.simulation.inputs import require_simulation, run_on, runs_on
from qat.training import operations
from qat.training.phases import under_trainer
from qat.training.plain import PlainLoop

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    config: Any,
    example_inputs: Any,
    *,
    forward: Callable[[Any], Any] | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> Model:
    """Give a model its quantizers, in place, and return it.

    Args:
        config: A precision's name, a `QuantConfig`, a `DictConfig`, or the path of a YAML file.
        example_inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        forward: Called with `example_inputs` in place of the model, for a model that is not run by calling it.
        total_steps: How often `qat.step` will be called, for the moments of the schedule that are shares of the run.
        steps_per_epoch: Likewise, for those in epochs.
    """
    for name, count in (("total_steps", total_steps), ("steps_per_epoch", steps_per_epoch)):
        if count is not None and (isinstance(count, bool) or not hasattr(count, "__index__") or count < 1):
            raise QatError(f"{name} is a whole number of optimizer steps, at least 1, not {count!r}.")
    root, config = unwrapped(model), get_config(config)
    with operations.preparing(root, config, run_on(root, example_inputs, forward)) as simulation:
        position = position_of(simulation)
        position.total_steps, position.steps_per_epoch = int(total_steps or 0), int(steps_per_epoch or 0)
        if root not in under_trainer:
            PlainLoop(simulation).begin()
    peft_models.follow(model)
    return model


def calibrate(model: Model, batches: Iterable[Any], *, forward: Callable[[Any], Any] | None = None) -> Model:
    """Set the ranges from `batches`, and return the model. Alone, this is post-training quantization.

    Args:
        batches: Each is what `prepare` takes as example inputs.
        forward: Called with each batch in place of the model, for loaders that yield labels too.
    """
    root = unwrapped(model)
    peft_models.follow(model)
    runs, simulation = runs_on(root, batches, forward, "qat.calibrate"), simulation_of(root)
    if simulation is not None and position_of(simulation).is_stored:
        PlainLoop.of(simulation).calibrate_on(runs)
    else:
        operations.calibrate(root, runs)
    return model


def step(
    model: nn.Module,
    *,
    grad_scale: Tensor | float | None = None,
    batches: Iterable[Any] | None = None,
    forward: Callable[[Any], Any] | None = None,
) -> None:
    """Move the ranges by what training has seen, and advance the schedule. Call it after each `optimizer.step()`.

    Args:
        grad_scale: What the loss was multiplied by, as under a `GradScaler`. Only learned ranges use it.
        batches: Training data, such as the loader, read from its start whenever the schedule calibrates or
            re-estimates BatchNorm. By default, the first of the batches that `calibrate` was given.
        forward: As for `calibrate`.
    """
    simulation = simulation_of(model)
    if isinstance(batches, Tensor | Mapping):
        raise QatError("qat.step takes an iterable of batches, not one batch. Pass [batch].")
    if forward is not None and batches is None:
        raise QatError("qat.step got forward= without the batches= that it is to run.")
    if simulation is None or simulation.model in under_trainer:
        operations.step(model, grad_scale)
    else:
        PlainLoop.of(simulation).step(grad_scale, batches, forward)


def remove(model: Model) -> Model:
    """Take the quantizers out, and return the plain float model. It warns if calibration has rounded the weights."""
    simulation = require_simulation(model)
    tell_if_rounded(simulation, stacklevel=2)
    detach(simulation)
    return model
