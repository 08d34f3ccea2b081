"""A simulation in a `state_dict`: its plan as JSON bytes, and its tensors.

Each key is also a path of attributes from the model, because `torch.distributed.checkpoint` walks it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.checkpoint import pieces
from qat.checkpoint.position import position_of
from qat.config import QuantConfig
from qat.errors import QatError
from qat.intercept.dataflow import Dataflow, ModuleCall, Node
from qat.methods.selection import chosen_methods
from qat.planning.plan import Plan
from qat.simulation.attachment import attach, detach
from qat.simulation.core import Simulation, simulation_of

FORMAT_VERSION = 2
MAX_PLAN_BYTES = 64 * 2**20
PREFIX = "_qat."
PLAN_KEY = PREFIX + "plan"
_TENSORS = PREFIX + "state."
_POSITION = PREFIX + "position"
_SWITCHES = ("enabled", "frozen")
_NAME_SETS = ("frozen_names", "disabled_names")

# Models whose trainer writes the quantizers to a file of their own, and needs a `state_dict` without them.
saved_apart: WeakSet[nn.Module] = WeakSet()

# Encoding walks the whole plan, and some callbacks ask for a state_dict in every step.
_encoded: WeakKeyDictionary[Simulation, tuple[QuantConfig, Plan, dict[str, list[str]], bytes]] = WeakKeyDictionary()


def is_ours(key: str) -> bool:
    """Whether a `state_dict` key belongs to a simulation, of the model or of a submodule."""
    return key.startswith(PREFIX) or "." + PREFIX in key


def _encode(simulation: Simulation) -> Tensor:
    config, plan, encoded_names, text = _encoded.get(simulation, (None, None, None, b""))
    names = {key: sorted(getattr(simulation, key)) for key in _NAME_SETS}
    if config is not simulation.config or plan is not simulation.plan or names != encoded_names:
        document = {
            "version": FORMAT_VERSION,
            # As it will be read back (0 becomes 0.0), so that loading and saving again gives the same bytes.
            "config": QuantConfig.from_dict(simulation.config.to_dict()).to_dict(),
            "dataflow": [asdict(node) for node in simulation.flow.nodes.values()],
            "calls": [asdict(call) for call in simulation.flow.calls] if simulation.flow.numbered else None,
            "plan": asdict(simulation.plan),
            **names,
        }
        text = json.dumps(document, separators=(",", ":")).encode()
        if len(text) > MAX_PLAN_BYTES:
            raise QatError(
                f"This model's plan takes {len(text)} bytes, and a checkpoint holds at most {MAX_PLAN_BYTES}. "
                "Quantize a part of the model, with the config's `include`."
            )
        _encoded[simulation] = (simulation.config, simulation.plan, names, text)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def _document(stored: Any) -> dict[str, Any]:
    if not isinstance(stored, Tensor) or stored.dtype != torch.uint8:
        raise QatError(f"The stored plan is damaged: {PLAN_KEY} must be uint8. Was the state_dict cast or averaged?")
    if stored.numel() > MAX_PLAN_BYTES:
        raise QatError(f"The stored plan has {stored.numel()} bytes, and the limit is {MAX_PLAN_BYTES}.")
    try:
        document = json.loads(stored.cpu().numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise QatError(f"The stored plan is damaged: {error}") from error
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise QatError("The stored plan is damaged: it has no format version.")
    if version > FORMAT_VERSION:
        raise QatError(
            f"The checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-qat."
        )
    return document


def stored_config(state: Mapping[str, Tensor], prefix: str = "") -> QuantConfig:
    return QuantConfig.from_dict(_document(state[prefix + PLAN_KEY]).get("config", {}))


def is_numbered(state: Mapping[str, Tensor], prefix: str = "") -> bool:
    """False for a plan that was made in format 1, whichever format holds it now."""
    return _document(state[prefix + PLAN_KEY]).get("calls") is not None


def has_rounded(state: Mapping[str, Tensor], prefix: str = "") -> bool:
    """Whether calibration rewrote the weights that these ranges came with. It asks nothing of the plan."""
    tensors = _tensors(state, prefix)
    tables = {key.split(".")[1] for key in tensors if key.startswith("tables.")}
    # Whether each table is held, and then, from format 2 on, the answer itself.
    flags = tensors.get("methods.compensation._extra_state")
    return flags is not None and bool(flags[: len(tables) + 1].any())


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python


def _decode(stored: Tensor) -> tuple[QuantConfig, Dataflow, Plan, dict[str, frozenset[str]]]:
    document = _document(stored)
    try:
        calls = _reader(list[ModuleCall] | None)(document.get("calls"))
        flow = Dataflow(calls=calls or [], numbered=calls is not None)
        flow.add(_reader(list[Node])(document["dataflow"]))
        names = {key: _reader(frozenset[str])(document.get(key, ())) for key in _NAME_SETS}
        return QuantConfig.from_dict(document["config"]), flow, _reader(Plan)(document["plan"]), names
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise QatError(f"The stored plan is damaged: {str(error)[:500]}") from error


def entries(simulation: Simulation, prefix: str = "") -> dict[str, Tensor]:
    """What a simulation adds to its model's `state_dict`."""
    switches = {prefix + PREFIX + name: torch.tensor(getattr(simulation, name)) for name in _SWITCHES}
    if (place := position_of(simulation)).is_stored:
        switches[prefix + _POSITION] = place.to_tensor(simulation.model)
    return {prefix + PLAN_KEY: _encode(simulation), **switches, **simulation.state.state_dict(prefix=prefix + _TENSORS)}


def _save(simulation: Simulation, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if simulation.model not in saved_apart:
        state.update(entries(simulation, prefix))


def _load(simulation: Simulation, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = {key: state.pop(key) for key in list(state) if key.startswith(prefix + PREFIX)}
    if not pieces.is_piece(simulation.model, state, prefix):
        _take(simulation, prefix, own)
    elif own:
        pieces.gather(simulation.model, own, partial(_take_pieces, simulation, prefix))
    elif simulation.watch.expects_weights:
        simulation.watch.expect_weights()


def _take_pieces(simulation: Simulation, prefix: str, state: dict[str, Tensor]) -> bool:
    if is_whole := _take(simulation, prefix, state):
        simulation.watch.expect_weights()  # files come in any order
    return is_whole


def _take(simulation: Simulation, prefix: str, state: dict[str, Tensor]) -> bool:
    if prefix + PLAN_KEY in state:
        stored = build(simulation.model, state, prefix)
        if (stored.plan, stored.config) != (simulation.plan, simulation.config):
            simulation.config = stored.config
            simulation.adopt(stored.flow, stored.plan)
            attach(simulation)
        vars(simulation).update({key: getattr(stored, key) for key in _NAME_SETS})
        _load_tensors(simulation, state, prefix)
        position_of(simulation).apply(simulation)
    return prefix + PLAN_KEY in state


def _loaded(simulation: Simulation, *_: Any) -> None:
    simulation.watch.after_loading()


def _tensors(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    start = prefix + _TENSORS
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}


def _load_tensors(simulation: Simulation, state: Mapping[str, Tensor], prefix: str) -> None:
    for name in _SWITCHES:
        setattr(simulation, name, bool(state[prefix + PREFIX + name]))
    simulation.state.load_state_dict(_tensors(state, prefix))
    for table in simulation.quantizers.tables:
        # What passes have seen since the last step belongs to the state that has just been replaced.
        table.discard_pending()
        if table.learner is not None:
            table.learner.gradient.zero_()
    simulation.quantizers.read_known()
    simulation.watch.forget()
    position_of(simulation).load(simulation, state.get(prefix + _POSITION))


def build(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Simulation:
    """The simulation that a `state_dict` describes, checked against `model` but not attached to it."""
    config, flow, plan, names = _decode(state[prefix + PLAN_KEY])
    try:
        # Checked first, so that a damaged plan cannot make us allocate more than the file holds.
        if sum(planned.size for planned in plan.quantizers) > sum(map(torch.numel, _tensors(state, prefix).values())):
            raise ValueError("the plan has more ranges than are stored")
        simulation = Simulation(model, config, flow, plan, chosen_methods)
        vars(simulation).update(names)
        _load_tensors(simulation, state, prefix)
    except QatError:
        raise
    except (RuntimeError, LookupError, AssertionError, ValueError, TypeError, ArithmeticError) as error:
        raise QatError(f"The stored ranges do not fit the stored plan: {error}") from error
    for table in simulation.quantizers.tables:
        if not table.scale.is_meta and not (table.format.is_usable(table.scale) & table.offset.isfinite()).all():
            raise QatError("The stored ranges are damaged: a scale is not positive, or not finite.")
    return simulation


def install(simulation: Simulation) -> None:
    """Attach a simulation to its model, and to the model's `state_dict`."""
    attach(simulation)
    add_hooks(simulation)


def add_hooks(simulation: Simulation) -> None:
    position: Any = position_of(simulation)
    position.apply(simulation)
    simulation.hooks = [
        position,
        simulation.model.register_state_dict_post_hook(partial(_save, simulation)),
        torch_private.add_load_hook(simulation.model, partial(_load, simulation)),
        simulation.model.register_load_state_dict_post_hook(partial(_loaded, simulation)),
    ]


def restore(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Simulation:
    """Give a model the quantizers and ranges of a `state_dict`. If that fails, the model is as it was."""
    simulation = build(model, state, prefix)
    previous = simulation_of(model)
    if previous is not None:
        detach(previous)
    install(simulation)
    return simulation


def reconfigure(simulation: Simulation, config: QuantConfig) -> None:
    """Switch to a config with the same grids, and keep the ranges. Methods start over if their settings differ."""
    changed, simulation.config = config.methods != simulation.config.methods, config
    if changed:
        kept = {key: value for key, value in simulation.state.state_dict().items() if not key.startswith("methods.")}
        held = [table.is_held and config.methods.compensate for table in simulation.quantizers.tables]
        simulation.adopt(simulation.flow, simulation.plan)
        for table, is_held in zip(simulation.quantizers.tables, held, strict=True):
            table.is_held = is_held
        simulation.state.load_state_dict(kept, strict=False)
        simulation.quantizers.read_known()
