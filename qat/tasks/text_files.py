"""Reading a file of running text, or the rows of a table."""

import csv
import functools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, TextIO

from qat.errors import ConfigError
from qat.tasks.language import import_extra

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")

_PIECE = 2**20  # characters tokenized at once; a tokenizer needs many times a text's size in memory
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines
_NUMBER = re.compile(r"\s*[-+]?\d*\.?\d+\s*")

Row = dict[str, Any]
Record = tuple[int, list[str]]  # the number of its first line, and its cells


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """Whatever its line endings and byte-order mark."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))  # needs only the first bytes, so a corpus is never read whole
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8 (in Excel, 'CSV UTF-8'), and "
            "unpack it if it is compressed."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def read_pieces(path: Path) -> Iterator[str]:
    """A file's text in runs of whole lines."""
    with _opened(path) as file:
        while lines := file.readlines(_PIECE):
            yield "".join(lines)


def read_rows(path: Path, column: str, notes: Counter[str]) -> Iterator[Row]:
    """Rows that need hold no more than `column`. `notes` counts what was skipped or mended on the way."""
    if path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path, column)
        return
    with _opened(path) as file:
        if path.suffix.lower() in (".csv", ".tsv"):
            rows = _delimited_rows(path, file, column, notes)
            first = list(islice(rows, 1000))
            cells = [row[column] for row in first if row[column]]
            if cells and all(map(_NUMBER.fullmatch, cells)):
                raise ConfigError(f"The column {column!r} of {path} holds no plain text, but numbers. Set data.column.")
            yield from chain(first, rows)
        else:
            for value in _json_values(path, file):
                for row in value if isinstance(value, list) else [value]:
                    yield row if isinstance(row, dict) else {column: row}


def _parquet_rows(path: Path, column: str) -> Iterator[Row]:
    pyarrow = import_extra("pyarrow.parquet")
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if name in (column, "tools")]  # a conversation's prompt lists its tools
            for batch in file.iter_batches(1000, columns=wanted if column in names else None):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot load {path} as Parquet: {error}") from None


def _json_values(path: Path, file: TextIO) -> Iterator[Any]:
    """One to a line, and without reading ahead, for as long as the file keeps to that."""
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # pandas leaves NaN in an empty cell
    for number, line in enumerate(file):
        try:
            yield from [decoder.decode(line)] if line.strip() else []
        except json.JSONDecodeError:
            rest, at = line + file.read(), 0
            try:
                while (at := json.decoder.WHITESPACE.match(rest, at).end()) < len(rest):  # type: ignore[attr-defined]
                    value, at = decoder.raw_decode(rest, at)
                    yield value
            except json.JSONDecodeError as error:
                where = f"line {number + error.lineno}, column {error.colno}"
                raise ConfigError(f"cannot load {path}, which is not valid JSON at {where}: {error.msg}.") from None


def _delimited_rows(path: Path, file: TextIO, column: str, notes: Counter[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a book
    top = list(islice(file, _HEADER_WITHIN))
    if not any(map(str.strip, top)):
        return
    start, delimiter, header, index = _header(path, top, column)
    notes["skipped above the header"] += sum(bool(line.strip()) for line in top[:start])
    named = max(place for place, name in enumerate(header) if name.strip()) + 1
    for number, cells in _records(chain(top[start + 1 :], file), delimiter, header, notes):
        if len(cells) < 2 and not "".join(cells).strip():
            continue
        if len(header) == 1:  # nothing to separate, so a delimiter belongs to the text
            cells = [delimiter.join(cells)]
        if len(cells) > len(header) and any(map(str.strip, cells[named:])):
            raise ConfigError(
                f"{path}, line {start + 1 + number}, has {len(cells)} cells, but its header has {len(header)}. Name "
                f"every column, and put text that holds {delimiter!r} in double quotes, with its own quotes doubled."
            )
        if len(header) > 1 and [cell.strip() for cell in cells] == [name.strip() for name in header]:
            notes["skipped for repeating the header"] += 1
        else:
            yield {column: cells[index] if index < len(cells) else None}


def _header(path: Path, top: list[str], column: str) -> tuple[int, str, list[str], int]:
    """Its line, the delimiter under which that names `column`, its cells, and which of them does."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    tables = {each: [next(csv.reader([line], delimiter=each)) for line in top] for each in delimiters}
    for start in range(len(top)):
        for delimiter, rows in tables.items():
            names = [name.strip().strip('"').casefold() for name in rows[start]]
            widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows[: start + 1]]
            # A title is narrower than the table. Below a line as wide, the name is a value.
            if column.casefold() in names and max(widths[:-1], default=0) < widths[-1]:
                index = rows[start].index(column) if column in rows[start] else names.index(column.casefold())
                return start, delimiter, rows[start], index
    first = next(number for number, line in enumerate(top) if line.strip())
    names = max((rows[first] for rows in tables.values()), key=len)
    raise ConfigError(f"{no_column(path, column, names)} If those are values, add a first line that names the columns.")


def _records(lines: Iterator[str], delimiter: str, header: list[str], notes: Counter[str]) -> Iterator[Record]:
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    read = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=padded)
    number = 1
    while True:
        lines, again = tee(lines)
        reader = read(lines, strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except StopIteration:
            return
        except csv.Error:  # as in `"Hi," she said`. Such a row ends with its line, or it would swallow those below
            notes["with a stray quote"] += 1
            lines, line, length = again, next(again).rstrip("\n"), 1
            cells = line.split(delimiter)
            if len(cells) > len(header) > 1 and line.count('"') % 2 == 0:
                cells = next(read([line]))
        yield number, cells
        number += length


def no_column(table: object, column: str, names: list[str]) -> str:
    return f"{table} has no column {column!r}. Set data.column to one of {[name[:40] for name in names]}."
