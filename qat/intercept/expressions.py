"""Tells ops apart by the expression in the user's source that runs them.

Counting alone confuses the two arms of an `if`, and line numbers change with every edit. The text of the expression
does neither, and the compiler knows it too.
"""

from __future__ import annotations

import linecache
import os
import sys
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FrameType

import torch

from qat.torch_private import Position, compile_time, traced_frames

MAX_LENGTH = 120
# The folders whose frames lie between a user's expression and the code that asks for it.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    *(os.path.join(_PACKAGE, folder, "") for folder in ("intercept", "simulation")),
)


@dataclass(frozen=True)
class Caller:
    expression: str = ""  # without white space; empty where PyTorch's own module runs the op
    code: CodeType | None = None

    @property
    def function(self) -> str:
        return "" if self.code is None else self.code.co_qualname

    def neighbours(self, expression: str) -> bool:
        """Whether `expression` stands in the same function as this call."""
        if self.code is None:
            return not expression
        if not _source(self.code, self.code.co_firstlineno, self.code.co_firstlineno):
            return expression.startswith("@")
        last = max(line for _, line, _, _ in self.code.co_positions() if line is not None)
        return expression in "".join("".join(_source(self.code, self.code.co_firstlineno, last)).split())


_LIBRARY = Caller()
_BOUNDARY = Caller()
# By id, since hashing a code object is slow. Each entry holds its code object, which keeps the id taken.
_known: dict[int, tuple[CodeType, Caller | dict[int, Caller]]] = {}


def stop_at(code: CodeType) -> None:
    """End the search for the user's code at frames of this function."""
    _known[id(code)] = code, _BOUNDARY


def _classify(code: CodeType) -> tuple[CodeType, Caller | dict[int, Caller]]:
    _known[id(code)] = code, _LIBRARY if code.co_filename.startswith(_LIBRARIES) else {}
    return _known[id(code)]


def _source(code: CodeType, first: int, last: int) -> list[str]:
    return linecache.getlines(code.co_filename)[first - 1 : last]


def _expression(code: CodeType, position: Position) -> str:
    first, last, start, end = position
    if first is None or last is None:
        return "@"
    lines = [line.encode() for line in _source(code, first, last)]  # columns count bytes
    if not lines:
        return f"@{first - code.co_firstlineno}:{start}:{end}"
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return "".join(b"".join(lines).decode(errors="replace").split())[:MAX_LENGTH]


def running(own_frames: int = 1) -> Caller:
    """The innermost call that user code made within the current scope. So many callers are known to be ours."""
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame is not None:
        code = frame.f_code
        sites = (_known.get(id(code)) or _classify(code))[1]
        if sites is _BOUNDARY:
            break
        if isinstance(sites, dict):
            site = sites.get(frame.f_lasti)
            if site is None:
                position = next(islice(code.co_positions(), frame.f_lasti // 2, None))
                site = sites[frame.f_lasti] = Caller(_expression(code, position), code)
            return site
        frame = frame.f_back
    return _BOUNDARY


@compile_time
def traced() -> str:
    """`running().expression` for the code that the compiler is tracing."""
    for code, position in traced_frames():
        sites = (_known.get(id(code)) or _classify(code))[1]
        if sites is _BOUNDARY:
            break
        if isinstance(sites, dict):
            return _expression(code, position)
    return ""
