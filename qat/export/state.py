"""Finds what a model keeps from one call to the next, which tracing would freeze into the file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError, QatWarning
from qat.export.failures import first_line
from qat.export.runner import Runner
from qat.export.signature import NEXT, FlatModel, attributes_kept, leaves, named_tensors
from qat.intercept.recording import untouched
from qat.simulation.inputs import call_with
from qat.tables import some

_MODULE_KEYS = frozenset(vars(nn.Module()))


class _Seen(NamedTuple):
    """A tensor or a number at one moment."""

    item: Any
    version: int
    value: Any


def _look(items: Mapping[str, Any]) -> dict[str, _Seen]:
    return {
        name: _Seen(item, torch_private.version(item), item.clone())
        if isinstance(item, Tensor)
        else _Seen(item, 0, item)
        for name, item in items.items()
        if isinstance(item, Tensor | int | float)
    }


def _equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and a == b
    if a.layout != torch.strided or b.layout != torch.strided:
        return a.layout == b.layout
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _written(before: dict[str, _Seen], after: dict[str, _Seen]) -> list[str]:
    """An example of zeros may leave the values as they were, so a write in place counts by itself."""
    return [
        name
        for name, new in after.items()
        if (old := before.get(name)) is None
        or (new.item is old.item and new.version != old.version)
        or not _equal(old.value, new.value)
    ]


def _held(model: nn.Module) -> dict[str, _Seen]:
    items: dict[str, Any] = dict(model.named_buffers())
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_KEYS}
        items.update({f"{path}.{name}".lstrip("."): leaf for name, leaf in leaves(own, objects=False)})
    return _look(items)


def find_state(flat: FlatModel) -> bool:
    """Tell `flat` what its calls change, in objects among the arguments and in the model's buffers.

    Returns whether a second call on the example works, and depends on the first.
    """
    model, repeats = flat.model, False

    def call() -> tuple[list[Tensor], dict[str, _Seen], dict[str, _Seen]]:
        arguments = flat.arguments([tensor.clone() for tensor in flat.example])
        named = flat.by_name(arguments)
        plain = dict(leaves(named, objects=False))

        def in_objects() -> dict[str, _Seen]:
            return _look({name: leaf for name, leaf in leaves(named, objects=True) if name not in plain})

        given = in_objects()
        return _outputs(model, arguments), given, in_objects()

    with untouched(model, training=False), attributes_kept(model):
        start, buffers = _held(model), dict(model.named_buffers())
        first, given, left = call()
        changed, once = _written(given, left), _held(model)
        flat.changed = [name for name in changed if isinstance(left[name].item, Tensor)]
        frozen = [name for name in changed if name in given and not isinstance(left[name].item, bool | Tensor)]
        second, kept = first, _written(start, once)
        if kept:
            with suppress(QatError):  # a cache is full
                # A table that the first call fills is no state. What the second call writes again is.
                second, repeats = call()[0], True
                kept = _written(once, _held(model))
        end = _held(model)
    state = [name for name in kept if name in buffers and end[name].value.shape == start[name].value.shape]
    if len(first) != len(second) or not all(map(_equal, first, second)):
        frozen += [name for name in kept if name not in state]
    if frozen:
        warnings.warn(
            f"A call changes {some(frozen)}, but the file starts each call from the values that the export found. "
            "Keep such state in a buffer of a fixed shape, or pass it in and out as tensors.",
            QatWarning,
            stacklevel=3,
        )
    flat.carry(state)
    return repeats and bool(state)


def _outputs(model: nn.Module, arguments: Any) -> list[Tensor]:
    try:
        return [tensor.clone() for _, tensor in named_tensors(call_with(model, arguments))]
    except QatError:
        raise
    except Exception as error:
        hint = " Export the submodule that does the work." if isinstance(error, NotImplementedError) else ""
        raise QatError(f"{type(model).__name__} fails on example_inputs: {first_line(error)}{hint}") from error


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.state.safetensors")


def save_first_state(flat: FlatModel, path: Path) -> tuple[Path, ...]:
    """For a file that takes its state as inputs: what to give them in the first call."""
    if not flat.state:
        return ()
    save_file(dict(zip(flat.parted(flat.input_names)[1], flat.parted(flat.example)[1], strict=True)), _beside(path))
    return (_beside(path),)


def carrying(runner: Runner, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Runner:
    """The file as the model is called: each call gets the state that the one before has left."""
    first = load_file(_beside(path)) if _beside(path).is_file() else {}
    state = [first[name] for name in inputs if name in first and NEXT + name in outputs]
    if not state:
        return runner
    count = len(state)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        results = runner(*tensors, *state)
        state[:] = results[-count:]
        return results[:-count]

    return Runner(runner.name, run, runner.shapes[:-count])
