"""`pytorch_lightning` copies `lightning.pytorch`, with classes of its own. This finds them, and imports none."""

from __future__ import annotations

import sys
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")

_COPIES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def in_both(kind: type[T]) -> tuple[type[T], ...]:
    """A class of `lightning`, and its copy if the program has imported that."""
    top, package, *rest = kind.__module__.split(".")
    module = sys.modules.get(".".join([_COPIES[f"{top}.{package}"], *rest]))
    return (kind,) if module is None else (kind, getattr(module, kind.__name__))


def is_a(value: Any, *kinds: type[T]) -> TypeGuard[T]:
    """`isinstance`, for the classes of either package."""
    return any(isinstance(value, in_both(kind)) for kind in kinds)
