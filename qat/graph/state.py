"""A runtime in a `state_dict`: its plan as JSON bytes, and its tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.config import QuantConfig
from qat.errors import QatError
from qat.graph.dataflow import Dataflow, Node
from qat.graph.plan import Plan
from qat.graph.runtime import Runtime, runtime_of

FORMAT_VERSION = 1
MAX_PLAN_BYTES = 64 * 2**20
PREFIX = "_qat."


def _encode(runtime: Runtime) -> Tensor:
    document = {
        "version": FORMAT_VERSION,
        "config": runtime.config.to_dict(),
        "dataflow": [asdict(node) for node in runtime.flow.nodes.values()],
        "plan": asdict(runtime.plan),
    }
    return torch.frombuffer(bytearray(json.dumps(document, separators=(",", ":")).encode()), dtype=torch.uint8)


def _decode(stored: Tensor) -> tuple[QuantConfig, Dataflow, Plan]:
    from pydantic import TypeAdapter

    if stored.dtype != torch.uint8 or stored.numel() > MAX_PLAN_BYTES:
        raise QatError(f"The stored plan must be at most {MAX_PLAN_BYTES} bytes of uint8.")
    try:
        document = json.loads(stored.cpu().numpy().tobytes())
        if document["version"] > FORMAT_VERSION:
            raise QatError(
                f"The checkpoint has format version {document['version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning-qat."
            )
        flow = Dataflow()
        flow.add(TypeAdapter(list[Node]).validate_python(document["dataflow"]))
        return QuantConfig.from_dict(document["config"]), flow, TypeAdapter(Plan).validate_python(document["plan"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise QatError(f"The stored plan is damaged: {error}") from error


def _save(runtime: Runtime, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state[prefix + PREFIX + "plan"] = _encode(runtime)
    state[prefix + PREFIX + "switches"] = torch.tensor([runtime.enabled, runtime.frozen])
    state.update(runtime.state.state_dict(prefix=prefix + PREFIX))


def _load(runtime: Runtime, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix + PREFIX + "plan" in state:
        stored = _build(runtime.model, state, prefix)
        if stored.plan != runtime.plan:
            runtime.config = stored.config
            runtime.adopt(stored.flow, stored.plan)
        _load_tensors(runtime, state, prefix)
    for key in [key for key in state if key.startswith(prefix + PREFIX)]:
        del state[key]


def _load_tensors(runtime: Runtime, state: Mapping[str, Tensor], prefix: str) -> None:
    start = prefix + PREFIX
    tensors = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
    del tensors["plan"]
    runtime.enabled, runtime.frozen = tensors.pop("switches").tolist()
    runtime.state.load_state_dict(tensors)
    runtime.read_known()


def _build(model: nn.Module, state: Mapping[str, Tensor], prefix: str) -> Runtime:
    stored = _decode(state[prefix + PREFIX + "plan"])
    try:
        runtime = Runtime(model, *stored)
        _load_tensors(runtime, state, prefix)
    except QatError:
        raise
    except (RuntimeError, LookupError, AssertionError, ValueError) as error:
        raise QatError(f"The stored ranges do not fit the stored plan: {error}") from error
    return runtime


def install(runtime: Runtime) -> None:
    """Attach a runtime to its model, and to the model's `state_dict`."""
    runtime.attach()
    runtime.hooks = [
        runtime.model.register_state_dict_post_hook(partial(_save, runtime)),
        torch_private.add_load_hook(runtime.model, partial(_load, runtime)),
    ]


def restore(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Runtime:
    """Give a model the quantizers and ranges of a `state_dict`. If that fails, the model is as it was."""
    runtime = _build(model, state, prefix)
    previous = runtime_of(model)
    if previous is not None:
        previous.detach()
    install(runtime)
    return runtime
