"""From what users pass to the public functions, to a simulation and to runs of its model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept.recording import tensors_in
from qat.simulation.core import Simulation, simulation_of


def call_with(model: Callable[..., Any], inputs: Any) -> Any:
    """Call a model on a tensor, on positional arguments in a tuple or list, or on keyword arguments in a mapping."""
    try:
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)
    except (TypeError, NotImplementedError) as error:
        error.add_note(
            "qat passes a tuple or list as positional arguments, and a mapping as keyword arguments. If a batch "
            "holds more than the model takes, such as labels, say how to run it: forward=lambda batch: model(batch[0])."
        )
        raise


def runs_on(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], Any] | None, caller: str
) -> Iterator[Callable[[], Any]]:
    """For each batch, a function that runs the model on it."""
    if isinstance(batches, (Tensor, Mapping)):
        raise QatError(f"{caller} takes an iterable of batches, not one batch. Pass [batch].")
    return (run_on(model, batch, forward) for batch in batches)


def run_on(model: nn.Module, batch: Any, forward: Callable[[Any], Any] | None) -> Callable[[], Any]:
    return partial(_run_and_restore, forward or partial(call_with, model), batch)


def _run_and_restore(forward: Callable[[Any], Any], batch: Any) -> Any:
    """A batch may run several times, and is the caller's, so what the model writes to it is undone."""
    saved = [(tensor, torch_private.version(tensor), tensor.detach().clone()) for tensor in tensors_in(batch)]
    try:
        return forward(batch)
    finally:
        for tensor, version, values in saved:
            if torch_private.version(tensor) != version and tensor.shape == values.shape:
                tensor.data.copy_(values)


def require_simulation(model: nn.Module) -> Simulation:
    simulation = simulation_of(model)
    if simulation is None:
        raise QatError(f"This {type(model).__name__} is not prepared. Call qat.prepare or qat.load on it first.")
    return simulation
