"""What the exporters and the runtimes raise and print, as errors that a user can read."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence

from torch import Tensor

from qat.errors import QatError
from qat.files import lack_of_room

_CLUTTER = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[.*?\] ")  # colours, and the start of a log's line
_TELLING = re.compile(r"unsupported|not support|fail|error", re.IGNORECASE)


class BadFile(QatError):
    """A model cannot be lowered, or its file does not load, does not run, or is wrong. Some layer is at fault."""

    def __init__(self, message: str, batches: Sequence[list[Tensor]] = ()) -> None:
        super().__init__(message)
        self.batches = batches  # that show it, if it came to running any


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300].rstrip('.')}."


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Keep what compilers and runtimes print off the console. If they fail, raise `BadFile` with its end."""
    printed = io.StringIO()
    try:
        with _native_output(printed), contextlib.redirect_stdout(printed):
            yield
    except Exception as error:
        if isinstance(error, QatError) or lack_of_room(error):
            raise
        cause = root_cause(error)
        # OpenVINO's messages start with where they were raised, and end with why.
        text = "\n".join([printed.getvalue(), *str(cause).strip().splitlines()[1:]])
        lines = [line.strip()[:300] for line in _CLUTTER.sub("", text).splitlines() if line.strip()]
        telling = [line for line in lines if _TELLING.search(line)] or lines
        output = "".join(f"\n  {line}" for line in list(dict.fromkeys(telling))[-3:])
        raise BadFile(f"{what}: {first_line(cause)}{output}") from error


@contextlib.contextmanager
def _native_output(printed: io.StringIO) -> Iterator[None]:
    """Catch what compiled code writes to standard output and standard error."""
    with tempfile.TemporaryFile() as file:
        _flush()
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            yield
        finally:
            _flush()
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            file.seek(0)
            printed.write(file.read().decode(errors="replace"))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
