"""Finds the expression in the user's source that is running an op, or calling a module.

Counting alone confuses the two arms of an `if`, and line numbers change with every edit. The text of the expression
does neither, and the compiler knows it too. `matching.py` takes over where the text has changed, or is not there.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
from dataclasses import dataclass
from functools import lru_cache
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
    text: str = ""  # without white space; empty where PyTorch's own module is the caller, "@" and a place if no source
    expression: str = ""  # the text and, if its function has it several times, which this is: "x+y#2/3"
    code: CodeType | None = None
    position: Position = (None, None, None, None)

    @property
    def function(self) -> str:
        return "" if self.code is None else self.code.co_qualname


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


def _text(code: CodeType, position: Position) -> str:
    first, last, start, end = position
    if first is None or last is None:
        return "@"
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]  # columns count bytes
    if not lines:
        return f"@{first - code.co_firstlineno}:{start}:{end}"
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return "".join(b"".join(lines).decode(errors="replace").split())


@lru_cache(maxsize=16)
def _functions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    """Outer ones first."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    except SyntaxError:  # a notebook's cell with magic commands
        return []


def copies(code: CodeType, position: Position, text: str) -> list[tuple[int | None, int | None]]:
    """Where each expression with this text ends, in the function around `position`.

    This reads the source, not `code`, of which the compiler makes parts.
    """
    line = position[0] or 0
    functions = _functions("".join(linecache.getlines(code.co_filename)))
    around = [function for function in functions if function.lineno <= line <= (function.end_lineno or 0)]
    ends = set()
    for node in ast.walk(around[-1]) if around else ():
        if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.AugAssign):
            own = _text(code, (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset))
            # In a chain of methods over several lines, Python gives each the position from its own name on.
            if own[:MAX_LENGTH] == text or own.endswith(f".{text}"):
                ends.add((node.end_lineno, node.end_col_offset))
    return sorted(ends)


def caller_at(code: CodeType, position: Position) -> Caller:
    text, end = _text(code, position)[:MAX_LENGTH], (position[1], position[3])
    ends = copies(code, position, text)
    number = f"#{ends.index(end) + 1}/{len(ends)}" if len(ends) > 1 and end in ends else ""
    return Caller(text, text + number, code, position)


def running(own_frames: int = 1) -> Caller:
    """The innermost call that user code made within the current scope. So many callers are known to be ours."""
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame is not None:
        code = frame.f_code
        callers = (_known.get(id(code)) or _classify(code))[1]
        if callers is _BOUNDARY:
            break
        if isinstance(callers, dict):
            caller = callers.get(frame.f_lasti)
            if caller is None:
                position = next(islice(code.co_positions(), frame.f_lasti // 2, None))
                caller = callers[frame.f_lasti] = caller_at(code, position)
            return caller
        frame = frame.f_back
    return _BOUNDARY


@compile_time
def traced(numbered: bool, own_frames: int = 0) -> str | None:
    """The expression or text of `running()` for the code that the compiler is tracing. None if that began too late."""
    for code, position in islice(traced_frames(), own_frames, None):
        callers = (_known.get(id(code)) or _classify(code))[1]
        if callers is _BOUNDARY:
            return ""
        if isinstance(callers, dict):
            caller = caller_at(code, position)
            return caller.expression if numbered else caller.text
    return None
