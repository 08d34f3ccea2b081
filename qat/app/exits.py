"""How the command ends early: with an error, or on SIGTERM."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from qat.errors import QatError


def exit_with(error: QatError) -> NoReturn:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        raise error
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)


class Terminated(SystemExit):
    """Ends the process with the status that a shell gives one that SIGTERM has killed."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)

    def __str__(self) -> str:
        return "stopped by SIGTERM"


@dataclass
class _Sigterm:
    """This process's answer to SIGTERM. It is only noted, other than inside `stops(at_once=True)`."""

    received: bool = False
    _at_once: bool = False

    def listen(self) -> None:
        """For the rest of the life of a rank or a sweep's worker."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, partial(self._handle, os.getpid()))

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = signal.getsignal(signal.SIGTERM)
        self.listen()
        try:
            yield
        finally:
            self.received = False
            if before is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, before)

    @contextmanager
    def stops(self, at_once: bool) -> Iterator[None]:
        """Raises `Terminated` at the end at the latest, also in place of a crash that the signal has caused."""
        before, self._at_once = self._at_once, at_once
        try:
            if self.received:
                raise Terminated
            yield
        except (Exception, SystemExit) as error:
            if self.received and not isinstance(error, Terminated | QatError):
                raise Terminated from error
            raise
        finally:
            self._at_once = before
        if self.received:
            raise Terminated

    def _handle(self, owner: int, *_: Any) -> None:
        if os.getpid() != owner:  # a fork, such as the worker of a pool, which its parent ends this way
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        repeated, self.received = self.received, True
        if hasattr(signal, "SIGCHLD"):
            # Schedulers signal the workers of loaders too. PyTorch would raise wherever it hears of their end.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._at_once:
            return
        # Ranks and the workers of a sweep save first, and this process waits for them.
        training = [child for child in multiprocessing.active_children() if not child.daemon]
        for child in training:
            child.terminate()
        if not training and not repeated:
            raise Terminated


sigterm = _Sigterm()
