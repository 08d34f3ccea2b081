"""Quantization-aware training from any loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from qat.config import get_config
from qat.errors import QatError
from qat.fake_quantize import FakeQuantize
from qat.graph import injection
from qat.graph.runtime import Runtime, runtime_of, unwrapped

Model = TypeVar("Model", bound=nn.Module)


def call_with(model: Callable[..., Any], inputs: Any) -> Any:
    """Call a model on a tensor, on positional arguments in a tuple or list, or on keyword arguments in a mapping."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)


def prepared_runtime(model: nn.Module) -> Runtime:
    runtime = runtime_of(model)
    if runtime is None:
        raise QatError(f"This {type(model).__name__} is not prepared. Call qat.prepare or qat.load on it first.")
    return runtime


def prepare(model: Model, config: Any, example_inputs: Any, *, forward: Callable[[Any], Any] | None = None) -> Model:
    """Give a model its quantizers, in place, and return it.

    Args:
        config: A precision's name, a `QuantConfig`, a `DictConfig`, or the path of a YAML file.
        example_inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        forward: Called with `example_inputs` in place of the model, for a model that is not run by calling it.
    """
    root, config = unwrapped(model), get_config(config)
    injection.inject(root, config, partial(forward or partial(call_with, root), example_inputs))
    return model


def calibrate(model: Model, batches: Iterable[Any], *, forward: Callable[[Any], Any] | None = None) -> Model:
    """Set the ranges from `batches`, and return the model. Alone, this is post-training quantization.

    Args:
        batches: Each is what `prepare` takes as example inputs.
        forward: Called with each batch in place of the model, for loaders that yield labels too.
    """
    runtime = prepared_runtime(model)
    if isinstance(batches, (Tensor, Mapping)):
        raise QatError("qat.calibrate takes an iterable of batches, not one batch. Pass [batch].")
    run = forward or partial(call_with, runtime.model)
    injection.calibrate(runtime, (partial(run, batch) for batch in batches))
    return model


def step(model: nn.Module, *, grad_scale: Tensor | float | None = None) -> None:
    """Move the ranges by what training has seen since the last call. Call it after each `optimizer.step()`.

    Args:
        grad_scale: What the loss was multiplied by, as under a `GradScaler`. Only learned ranges use it.
    """
    runtime = runtime_of(model)
    own = runtime.fake_quantizers if runtime else [m for m in model.modules() if isinstance(m, FakeQuantize)]
    if runtime is not None or not own:
        prepared_runtime(model).step(grad_scale)
    for quantizer in own:
        quantizer.commit()


def remove(model: Model) -> Model:
    """Take the quantizers out, and return the plain float model."""
    prepared_runtime(model).detach()
    return model
