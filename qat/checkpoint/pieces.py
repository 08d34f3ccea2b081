"""A `state_dict` that is loaded one file at a time, as transformers loads sharded safetensors."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from qat.errors import QatError

_kept: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def is_piece(model: nn.Module, state: dict[str, Tensor], prefix: str) -> bool:
    """Whether some of the model's weights are missing under all their names."""
    present = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if prefix + name in state}
    return any(id(parameter) not in present for parameter in model.parameters())


def gather(model: nn.Module, entries: dict[str, Tensor], load: Callable[[dict[str, Tensor]], bool]) -> None:
    """Keep the quantizers' entries of each piece, until `load` takes them all and says so."""
    kept = _kept.setdefault(model, {})
    if not kept.keys().isdisjoint(entries):  # another checkpoint has begun
        kept.clear()
    kept.update(entries)
    try:
        if load(kept):
            del _kept[model]
    except (QatError, KeyError):
        pass  # If the rest never comes, the next call of the model warns that its ranges have not followed.
