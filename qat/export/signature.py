"""A model as files know it: a function from named tensors to named tensors, which keeps nothing between calls."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.simulation.deployed import ActivationGrid
from qat.simulation.inputs import call_with

# For each input, the axes that may vary, and the largest size of each if that is known.
DynamicAxes = Mapping[str, Mapping[int, int | None]]

STATE, NEXT = "state_", "next_"  # begin the names of a buffer as an input, and of any state as an output
_DEPTH = 8  # objects may refer to each other in a circle


def _is_object(value: Any) -> bool:
    """Whether it is an instance of a plain class, such as a KV cache, and no container."""
    is_container = isinstance(value, Tensor | Mapping | list | tuple) or dataclasses.is_dataclass(value)
    is_code = callable(value) or inspect.ismodule(value) or isinstance(value, enum.Enum)
    return hasattr(value, "__dict__") and not (is_container or is_code)


def _children(value: Any, objects: bool) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return list(vars(value).items()) if objects and _is_object(value) else []


def leaves(value: Any, objects: bool, name: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """What nested tuples, lists, mappings, dataclasses and perhaps other objects hold, in order."""
    children = _children(value, objects) if depth else []
    if not children:
        yield name, value
    for key, item in children:
        yield from leaves(item, objects, f"{name}_{key}" if name else str(key), depth - 1)


def named_tensors(value: Any, objects: bool = False) -> list[tuple[str, Tensor]]:
    return [(name, leaf) for name, leaf in leaves(value, objects) if isinstance(leaf, Tensor)]


def _rebuilt(value: Any, take: Callable[[], Tensor], depth: int = _DEPTH) -> Any:
    """A copy of `value`, with each of its tensors replaced by the next one that `take` gives."""
    if isinstance(value, Tensor):
        return take()
    items = {key: _rebuilt(item, take, depth - 1) for key, item in _children(value, depth > 0) if depth}
    if isinstance(value, Mapping):
        return items if depth else value
    if isinstance(value, list | tuple):
        return (
            value if not depth else type(value)(**items) if hasattr(value, "_fields") else type(value)(items.values())
        )
    if not items:
        return value
    twin = copy.copy(value)
    vars(twin).update(items)
    return twin


def as_deployed(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Undo whatever the modules assign to themselves, buffers included."""
    tables = [table for module in model.modules() for table in (vars(module), torch_private.own_buffers(module))]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


class FlatModel(nn.Module):
    """Takes the example's tensors by position, and then its state; its other arguments stay as they were.

    It returns the model's tensors, then what the call has changed in objects among its arguments, then the new state.
    """

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model = model
        self.constants = nn.Module()  # a format may keep its integer tensors here
        self.example = [as_deployed(tensor) for _, tensor in self._named_inputs(example_inputs)]
        if not self.example:
            raise QatError("example_inputs holds no tensor. Give a tensor, a tuple of arguments or a dict of keywords.")
        self.input_names = [name for name, _ in self._named_inputs(example_inputs)]
        self.output_names: list[str] = []
        self.output_types: list[torch.dtype] = []
        self.state: list[str] = []  # the buffers that are the last inputs, and the last outputs
        self.changed: list[str] = []  # the tensors in objects that a call changes
        self.grids: dict[str, ActivationGrid] = {}  # of the inputs and outputs that lie on one, once it is traced
        self.layers: list[str] = []  # those that the latest call has passed
        self.stop: int | None = None  # after so many of them, a call returns that layer's result
        self._last: list[Tensor] = []
        self._convert: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor
        # In a closure, where torch.export does not take the example's tensors for the module's state.
        self.arguments = lambda tensors: _rebuilt(example_inputs, iter(tensors).__next__)

    def by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        arguments = inputs if type(inputs) in (tuple, list) else (inputs,)
        return {names[i] if i < len(names) else f"input_{i}": argument for i, argument in enumerate(arguments)}

    def _named_inputs(self, inputs: Any) -> list[tuple[str, Tensor]]:
        return named_tensors(self.by_name(inputs), objects=True)

    def carry(self, buffers: list[str]) -> None:
        """Make these buffers inputs and outputs. Their values now are the first state."""
        self.state = buffers
        self.example += [as_deployed(self.model.get_buffer(name)) for name in buffers]
        self.input_names += [STATE + name.replace(".", "_") for name in buffers]

    def parted(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        """Inputs or outputs: the model's own, and the state."""
        count = len(items) - len(self.state)
        return items[:count], items[count:]

    def flatten(self, inputs: Any) -> list[Tensor]:
        """Another batch, in the order of the example's tensors and without the state."""
        found, names = dict(self._named_inputs(inputs)), self.parted(self.input_names)[0]
        if found.keys() != set(names):
            raise QatError(
                f"A batch holds the tensors {list(found)}, but the example has {names}. "
                "Give batches in the form of example_inputs, without labels."
            )
        return [as_deployed(found[name]) for name in names]

    def passed(self, layer: str, result: Tensor) -> None:
        self.layers.append(layer)
        if len(self.layers) == self.stop:
            self._last = [result.clone()]

    def named_outputs(self, tensors: list[Tensor]) -> list[tuple[str, Tensor]]:
        own, state = self.parted(tensors)
        own = [x.clone() if name in self.changed else x for name, x in zip(self.input_names, own, strict=False)]
        arguments, self.layers = self.arguments(own), []
        with attributes_kept(self.model):
            for name, value in zip(self.state, state, strict=True):
                path, _, attribute = name.rpartition(".")
                torch_private.own_buffers(self.model.get_submodule(path))[attribute] = value.clone()
            outputs = self._results(call_with(self.model, arguments))
            outputs += [(NEXT + name, x) for name, x in self._named_inputs(arguments) if name in self.changed]
            if self._last:
                outputs = [("output", self._last.pop())]
            names = [NEXT + name for name in self.parted(self.input_names)[1]]
            return [*outputs, *zip(names, map(self.model.get_buffer, self.state), strict=True)]

    def _results(self, returned: Any) -> list[tuple[str, Tensor]]:
        outputs = named_tensors(returned)
        if not outputs:
            raise QatError(f"{type(self.model).__name__}.forward returns no tensor, so there is nothing to export.")
        names = [f"output_{name}" if name[:1].isdigit() or name in self.input_names else name for name, _ in outputs]
        return [(name or "output", tensor) for name, (_, tensor) in zip(names, outputs, strict=True)]

    @contextmanager
    def ending_in(self, convert: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        """Inside, `forward` passes each input and output through this function, with its name."""
        before, self._convert = self._convert, convert
        try:
            yield
        finally:
            self._convert = before

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        inputs = list(map(self._convert, self.input_names, tensors))
        outputs = tuple(self._convert(name, tensor) for name, tensor in self.named_outputs(inputs))
        return outputs[0] if len(outputs) == 1 else outputs
