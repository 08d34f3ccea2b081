"""A model as files know it: a function from named tensors to named tensors."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError
from qat.simulation.inputs import call_with

DynamicAxes = Mapping[str, Sequence[int]]


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return []


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield name, value
    for key, item in _children(value):
        yield from named_tensors(item, f"{name}_{key}" if name else str(key))


def _rebuilt(value: Any, take: Callable[[], Tensor]) -> Any:
    """`value` with each of its tensors replaced by the next one that `take` gives."""
    if isinstance(value, Tensor):
        return take()
    items = {key: _rebuilt(item, take) for key, item in _children(value)}
    if not items:
        return value
    if isinstance(value, Mapping):
        return items
    if isinstance(value, list | tuple):
        return type(value)(**items) if hasattr(value, "_fields") else type(value)(items.values())
    twin = copy.copy(value)
    vars(twin).update(items)
    return twin


def _as_deployed(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class FlatModel(nn.Module):
    """Takes the example's tensors by position; its other arguments stay as they were. Returns only tensors."""

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model = model
        self.constants = nn.Module()  # a format may keep its integer tensors here
        self.example = [_as_deployed(tensor) for _, tensor in self._named_inputs(example_inputs)]
        if not self.example:
            raise QatError("example_inputs holds no tensor. Give a tensor, a tuple of arguments or a dict of keywords.")
        self.input_names = [name for name, _ in self._named_inputs(example_inputs)]
        self.output_names: list[str] = []
        # In a closure, where torch.export does not take the example's tensors for the module's state.
        self._arguments = lambda tensors: _rebuilt(example_inputs, iter(tensors).__next__)

    def _named_inputs(self, inputs: Any) -> list[tuple[str, Tensor]]:
        if isinstance(inputs, Mapping):
            return list(named_tensors(inputs))
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        arguments = inputs if type(inputs) in (tuple, list) else (inputs,)
        named = {names[i] if i < len(names) else f"input_{i}": argument for i, argument in enumerate(arguments)}
        return list(named_tensors(named))

    def flatten(self, inputs: Any) -> list[Tensor]:
        """Another batch, in the order of the example's tensors."""
        found = dict(self._named_inputs(inputs))
        if found.keys() != set(self.input_names):
            raise QatError(
                f"A batch holds the tensors {list(found)}, but the example has {self.input_names}. "
                "Give batches in the form of example_inputs, without labels."
            )
        return [_as_deployed(found[name]) for name in self.input_names]

    def named_outputs(self, tensors: list[Tensor]) -> list[tuple[str, Tensor]]:
        outputs = list(named_tensors(call_with(self.model, self._arguments(tensors))))
        if not outputs:
            raise QatError(f"{type(self.model).__name__}.forward returns no tensor, so there is nothing to export.")
        names = [f"output_{name}" if name[:1].isdigit() or name in self.input_names else name for name, _ in outputs]
        return [(name or "output", tensor) for name, (_, tensor) in zip(names, outputs, strict=True)]

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(tensor for _, tensor in self.named_outputs(list(tensors)))
        return outputs[0] if len(outputs) == 1 else outputs
