"""Tables and lists of names, for a terminal."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """A name must not break a line, nor steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def table(rows: Sequence[Sequence[str]], right: Collection[int] | None = None, drop_empty: bool = False) -> str:
    """The first row is the header.

    Args:
        right: The columns to align right, by default all but the first.
        drop_empty: Leave out the columns with nothing below their header.
    """
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        head, *cells = map(printable, column)
        if any(cells) or not drop_empty:
            width = max(map(len, [head, *cells]))
            pad = str.rjust if (index > 0 if right is None else index in right) else str.ljust
            columns.append([pad(cell, width) for cell in (head, "-" * width, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
