"""Finds the recorded expression that a running one is, after its text has changed or where no source is shipped.

An expression's outline is what its bytecode keeps apart from the names of variables: attributes, constants and
operators, and which of the function's expressions with those it is.
"""

from __future__ import annotations

import dis
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType

from qat.errors import QatError, QatWarning
from qat.intercept import expressions
from qat.intercept.dataflow import Line, split_number
from qat.intercept.expressions import Caller
from qat.torch_private import Position


class AmbiguousLine(QatError):
    """An edited expression could be any of several recorded ones."""


def _token(instruction: dis.Instruction) -> str | None:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{instruction.argval}"
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr
    # Each version of Python loads None and tuples in its own way.
    is_plain = instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, int | float)
    return repr(instruction.argval) if is_plain else None


@lru_cache(maxsize=256)
def _outlines(code: CodeType) -> dict[Position, str]:
    """For each call and operator in a function. Tokens are sorted, since their order is the compiler's choice."""
    tokens = []
    spans: dict[tuple[tuple[int, int], tuple[int, int]], Position] = {}
    for instruction in dis.get_instructions(code):
        first, last, start, end = instruction.positions or (None, None, None, None)
        if first is None or last is None or start is None or end is None:
            continue
        if (token := _token(instruction)) is not None:
            tokens.append((token, (last, end)))
        if instruction.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_OP", "UNARY_NEGATIVE"):
            spans[(first, start), (last, end)] = (first, last, start, end)
    alike = defaultdict(list)
    for (begins, ends), span in sorted(spans.items()):
        alike[",".join(sorted(token for token, place in tokens if begins < place <= ends))].append(span)
    return {span: f"{text}#{k}/{len(same)}" for text, same in alike.items() for k, span in enumerate(same, 1)}


def line_of(caller: Caller, numbered: bool) -> Line:
    """What is stored of an expression."""
    outline = "" if caller.code is None else _outlines(caller.code).get(caller.position, "")
    return Line(caller.expression if numbered else caller.text, caller.function, outline)


def _tokens_of(text: str) -> str | None:
    """Format 1 stored no outline, but its text gives most of one."""
    try:
        outlines = _outlines(compile(text, "<plan>", "exec"))
    except (SyntaxError, ValueError):
        return None
    return max((split_number(outline)[0] for outline in outlines.values()), key=len, default=None)


def _is_gone(line: Line, here: Caller, numbered: bool) -> bool:
    assert here.code is not None
    if line.expression.startswith("@"):
        return all(expressions.caller_at(here.code, span).text != line.expression for span in _outlines(here.code))
    text, count = split_number(line.expression)
    found = len(expressions.copies(here.code, here.position, text))
    return found != count if numbered else not found


class Matcher:
    """The recorded lines of one kind of op in one module, or those from which one module calls another."""

    def __init__(self, lines: Iterable[Line], numbered: bool, subject: str) -> None:
        self.lines = list({line.expression: line for line in lines}.values())
        self.numbered = numbered
        self.subject = subject
        self._taken: set[str] = set()

    def match(self, here: Caller) -> str | None:
        """The recorded expression, or None for a new one. Ask once for each caller."""
        own = line_of(here, self.numbered)
        if any(line.expression == own.expression for line in self.lines):
            return own.expression
        if here.code is None:
            return None
        gone = [line for line in self.lines if line.function == own.function and _is_gone(line, here, self.numbered)]
        present = set(_outlines(here.code).values())
        if self.numbered:
            same = [line for line in gone if line.outline == own.outline]
            rewritten = [line for line in gone if line.outline not in present]
        else:
            tokens = {line: _tokens_of(line.expression) for line in gone}
            same = [line for line in gone if tokens[line] == split_number(own.outline)[0]]
            rewritten = [line for line in gone if tokens[line] not in {split_number(each)[0] for each in present}]
        found = same if len(same) == 1 else [line for line in same or rewritten if line.expression not in self._taken]
        if len(found) > 1:
            message = (
                f"{self.subject} now runs from `{own.expression}` in {own.function}, which could be any of "
                f"the recorded {', '.join(f'`{line.expression}`' for line in found)}. Go back to the source that was "
                "prepared, or call qat.calibrate to give the new expressions ranges of their own."
            )
            if self.numbered:
                raise AmbiguousLine(message)
            # Format 1 matched them in the order in which they run, and its checkpoints still open.
            warnings.warn(f"{message} It takes the first one's range.", QatWarning, stacklevel=2)
        self._taken.update(line.expression for line in found[:1])
        return found[0].expression if found else None
