"""Writing files so that they appear whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qat.errors import QatError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE = 1 << 14  # bytes: more than is left in a file's last block


class DiskFull(QatError, OSError):
    """A disk, a quota or a limit on the size of files has no room left. Still an OSError to those who catch that."""


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same name as `path`; what is written there replaces `path` on success."""
    target = Path(path)
    with naming_a_full_disk(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, because a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
            scratch = Path(folder) / target.name
            try:
                yield scratch
            except Exception:
                _try_growing(scratch)
                raise
            _flush(scratch)
            os.replace(scratch, target)


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Raise `DiskFull` in place of any error that comes from a lack of room."""
    try:
        yield
    except Exception as error:
        if (cause := lack_of_room(error)) is None:
            raise
        if isinstance(cause, DiskFull):
            raise cause from cause.__cause__
        assert cause.errno is not None
        # Lightning and the exporters write by way of the temporary folder.
        remedy = f"Make room there and in {tempfile.tempdir or 'the temporary folder'}"
        if cause.errno == errno.EFBIG:
            remedy = "Raise the limit on the size of files (ulimit -f), or use another file system"
        full = DiskFull(f"Cannot write to {path}: {os.strerror(cause.errno)}. {remedy}. Earlier files are kept.")
        full.errno = cause.errno
        raise full from error


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The error that says so, among this one and those that led to it. One that names its file comes first."""
    seen, found = set(), None
    while error is not None and id(error) not in seen:
        if isinstance(error, DiskFull):
            return error
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            found = error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return found


def require_room(folder: Path) -> None:
    """Raise the system's own error unless a small file can be written there."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_PROBE))


def _try_growing(scratch: Path) -> None:
    """Writers in C++ and Rust, such as that of `torch.save`, do not pass on why they failed. One more write tells."""
    # Never a file that has another name too.
    if scratch.is_file() and scratch.stat().st_nlink == 1:
        with scratch.open("ab") as file:
            file.write(bytes(_PROBE))


def _flush(scratch: Path) -> None:
    """Otherwise a power cut can leave the name on an empty file, and a network disk can find itself full too late."""
    if scratch.is_file():
        with scratch.open("rb+" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())
