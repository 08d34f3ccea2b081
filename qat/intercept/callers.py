"""Tells apart the calls of a module that one pass calls from several lines.

Lines that run in one pass get different numbers, and the ops inside carry that number. Lines that never do, such as the
arms of `if self.training`, share one, so that what training learns reaches eval mode.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

from qat.intercept.dataflow import Dataflow, Line, ModuleCall
from qat.intercept.expressions import Caller
from qat.intercept.matching import Matcher

Origin = tuple[str, Line]  # the calling module's path, and the line


class Callers:
    """The lines that call one module."""

    def __init__(self, path: str, calls: list[ModuleCall]) -> None:
        # Number 0 has no label, so it is also what a call from outside the model gets.
        self.labels = {(c.parent, c.line.expression): f" ^{path}.{c.number}" if c.number else "" for c in calls}
        self._matchers = {
            parent: Matcher([call.line for call in calls if call.parent == parent], True, path)
            for parent in {call.parent for call in calls}
        }

    def label(self, parent: str, here: Caller) -> str:
        if (parent, here.expression) not in self.labels:
            recorded = self._matchers[parent].match(here) if parent in self._matchers else None
            self.labels[parent, here.expression] = "" if recorded is None else self.labels[parent, recorded]
        return self.labels[parent, here.expression]


def recorded(flow: Dataflow) -> dict[str, Callers]:
    paths = {call.module for call in flow.calls if call.number}
    return {path: Callers(path, [call for call in flow.calls if call.module == path]) for path in paths}


def number(known: list[ModuleCall], passes: Iterable[dict[str, list[Origin]]]) -> list[ModuleCall]:
    """The calls to add to `known`. Each pass has the lines that called each module in one outermost call.

    A module's only line is noted too, so that it keeps its ranges when a later pass shows another ahead of it.
    """
    numbers = {(call.module, call.parent, call.line.expression): call.number for call in known}
    added = []
    for lines in passes:
        for path in sorted(lines):
            keys = [(path, parent, line.expression) for parent, line in lines[path]]
            for key, (parent, line) in zip(keys, lines[path], strict=True):
                if key not in numbers:
                    numbers[key] = next(n for n in count() if n not in map(numbers.get, keys))
                    added.append(ModuleCall(path, parent, line, numbers[key]))
    return added
