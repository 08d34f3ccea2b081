"""Text for a causal language model, from a file or from `datasets`, cut into sequences of one length."""

import glob
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import torch
from lightning import LightningDataModule
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader

from qat.errors import ConfigError, QatWarning
from qat.tasks import chat
from qat.tasks.checks import require, require_whole
from qat.tasks.language import NO_TARGET, import_extra, pretrained_name
from qat.tasks.messages import listed
from qat.tasks.text_files import TABLES, Row, no_column, read_pieces, read_rows

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1000
_SPLIT_NAMES = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}

Pieces = Iterator[list[int] | chat.Conversation]


class TextData(LightningDataModule):
    """Batches of token ids, [batch_size, sequence_length]. Sequences do not overlap.

    Rows that have `messages` are conversations. Each is a sequence, and a batch is its `input_ids` and their `labels`.

    Args:
        source: A text file, a table (CSV, TSV, JSON, Parquet), or a name or folder that `datasets` loads.
        tokenizer: A model on the Hugging Face Hub, or a folder.
        val: A file to validate on, in place of the source's own split. Likewise `test`.
        subset: The data set's configuration.
        column: Where a data set or table has its text.
        held_out: The share at the end of the training text that stands in for each split that is missing.
        max_tokens: Read no more of each split. A data set is then streamed, and not downloaded whole.
    """

    def __init__(
        self,
        source: str,
        tokenizer: str,
        val: str | None = None,
        test: str | None = None,
        subset: str | None = None,
        column: str = "text",
        sequence_length: int = 256,
        batch_size: int = 8,
        held_out: float = 0.05,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__()
        require_whole("data.sequence_length", sequence_length, 2)
        require_whole("data.batch_size", batch_size, 1)
        if max_tokens is not None:
            require_whole("data.max_tokens", max_tokens, sequence_length)
        require("data.held_out", held_out, Annotated[float, Field(gt=0, lt=0.5)], "a share above 0 and below 0.5")
        self.source, self.subset, self.column = str(source), subset, column
        self.files = {split: _existing_file(name, split) for split, name in (("val", val), ("test", test)) if name}
        self.sequence_length, self.batch_size = sequence_length, batch_size
        self.held_out, self.max_tokens = held_out, max_tokens
        self.tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(pretrained_name(tokenizer))
        self.sequences: dict[str, Tensor] = {}
        self._with_text = f"rows with text in {column!r}"
        self._notes: dict[str, Counter[str]] = defaultdict(Counter)  # what was read and skipped, by file

    def setup(self, stage: str | None = None) -> None:
        if self.sequences:
            return
        self._notes.clear()
        pieces = {**self._source_splits(), **{split: self._file(path) for split, path in self.files.items()}}
        sequences = {split: self._cut(tokens) for split, tokens in pieces.items()}
        for name, notes in self._notes.items():
            found = ", ".join(f"{count:,} {what}" for what, count in notes.items() if count)
            log.info(f"Read {name}: {found or 'it is empty'}")
        # From the end, and not at random: neighbouring sequences share names and phrases.
        count = max(1, round(self.held_out * len(sequences["train"])))
        for split in ("test", "val"):
            if split not in sequences:
                sequences["train"], sequences[split] = sequences["train"][:-count], sequences["train"][-count:]
        for split, rows in sequences.items():
            if not len(rows):
                raise ConfigError(
                    f"{self.files.get(split, self.source)} is too short to give the {split} split a sequence of "
                    f"{self.sequence_length} tokens. Give more text, or lower data.sequence_length."
                )
        counts = ", ".join(f"{len(sequences[split])} {split}" for split in _SPLIT_NAMES)
        log.info(f"Sequences of {self.sequence_length} tokens: {counts}")
        self.sequences = sequences

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def _loader(self, split: str) -> DataLoader:
        rows: Any = self.sequences[split]
        return DataLoader(
            rows, self.batch_size, shuffle=split == "train", collate_fn=chat.collate if rows.ndim == 3 else None
        )

    def _source_splits(self) -> dict[str, Pieces]:
        path = Path(self.source).expanduser()
        is_path = path.is_absolute() or self.source.startswith(".") or path.suffix.lower() in (".txt", ".md", *TABLES)
        if path.is_file() or (is_path and not path.is_dir()):
            return {"train": self._file(_existing_file(self.source, "source"))}
        if path.is_dir() and glob.escape(whole := str(path.resolve())) != whole:
            raise ConfigError(f"datasets takes [, * and ? in {whole} for a pattern. Rename it, or name a file in it.")
        if path.is_dir() and not _has_card(path) and (splits := self._tables_in(path)):
            return splits
        name = str(path) if path.is_dir() else self.source
        loaded = self._by_split(self._load("load_dataset", name, streaming=self.max_tokens is not None))
        return {split: self._rows(rows, f"{self.source} ({split})") for split, rows in loaded.items()}

    def _tables_in(self, folder: Path) -> dict[str, Pieces] | None:
        """`datasets` tells the splits by their names. It would lose text in reading them."""
        named = self._by_split(self._load("load_dataset_builder", str(folder)).config.data_files)
        files = {split: list(map(Path, names)) for split, names in named.items()}
        used = {path.resolve() for paths in files.values() for path in paths}
        if any(path.suffix.lower() not in TABLES for paths in files.values() for path in paths):
            return None
        tables = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in TABLES)
        if unused := [str(path) for path in tables if path.resolve() not in used]:
            message = f"Skipped {listed(unused)}: not named as a train, validation or test split in the same format."
            warnings.warn(message, QatWarning, stacklevel=2)
        return {split: self._tables(paths, f"{folder} ({split})") for split, paths in files.items()}

    def _by_split(self, named: Mapping[str, Any]) -> dict[str, Any]:
        found = {split: named[name] for split, names in _SPLIT_NAMES.items() for name in names[::-1] if name in named}
        if "train" not in found:
            raise ConfigError(f"{self.source} has no split named train, only {', '.join(map(str, named))}.")
        if unused := [str(name) for name in named if not any(named[name] is used for used in found.values())]:
            log.info(f"Skipped in {self.source}: the splits {listed(unused)}")
        return found

    def _load(self, function: str, name: str, **options: Any) -> Any:
        datasets = import_extra("datasets")
        try:
            return getattr(datasets, function)(name, name=self.subset, **options)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise ConfigError(
                f"datasets cannot load {name}: {error.__cause__ or error}\n"
                "data.source is a file or a data set's name, and data.subset is that data set's configuration."
            ) from error

    def _file(self, path: Path) -> Pieces:
        if path.suffix.lower() in TABLES:
            yield from self._tables([path], str(path))
        else:
            for piece in read_pieces(path):
                self._notes[str(path)]["characters of running text"] += len(piece)
                yield from self._encode([piece])

    def _tables(self, paths: list[Path], name: str) -> Pieces:
        return self._rows((row for path in paths for row in read_rows(path, self.column, self._notes[name])), name)

    def _rows(self, table: Iterable[Row], name: str) -> Pieces:
        rows = iter(table)
        self._notes[name][self._with_text] += 0  # the first thing to be told
        top = list(islice(rows, _ROWS_AT_ONCE))
        has_column = any(self.column in row for row in top)
        column = self.column if has_column or self.column != "text" else chat.COLUMN
        is_chat = any(column in row and (column == chat.COLUMN or _has_roles(row[column])) for row in top)
        yield from (
            self._conversations(chain(top, rows), column, name) if is_chat else self._texts(chain(top, rows), name)
        )

    def _conversations(self, rows: Iterable[Row], column: str, name: str) -> Pieces:
        notes = self._notes[name]
        for number, row in enumerate(rows, 1):
            where, value = f"{name}, row {number}", row.get(column)
            messages = chat.read_messages(value, where) if value else []
            found = chat.encode(self.tokenizer, messages, where, row.get("tools")) if messages else None
            if found is None or set(found.labels[1 : self.sequence_length]) <= {NO_TARGET}:
                notes[f"skipped without an answer in the first {self.sequence_length} tokens"] += 1
                continue
            notes.update({"conversations": 1, "of them cut short": len(found.tokens) > self.sequence_length})
            yield found
        if not notes["conversations"]:
            raise ConfigError(
                f"No conversation in {name} has an answer of the assistant within data.sequence_length="
                f"{self.sequence_length} tokens."
            )

    def _texts(self, rows: Iterator[Row], name: str) -> Pieces:
        notes, used = self._notes[name], self._with_text
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            if not notes[used] and not any(self.column in row for row in batch):
                raise ConfigError(no_column(name, self.column, list(batch[0])))
            texts = [text for row in batch if (text := row.get(self.column)) not in (None, "")]
            if others := [text for text in texts if not isinstance(text, str)]:
                raise ConfigError(
                    f"The column {self.column!r} of {name} holds no plain text, but {others[0]!r:.40}. Set data.column."
                )
            notes.update({used: len(texts), "skipped without text": len(batch) - len(texts)})
            for text, tokens in zip(texts, self._encode(texts), strict=True):
                # A row that ends in a line break is a line of running text. Any other is a document.
                yield tokens if text.endswith("\n") else tokens + end
        if not notes[used]:
            cause = f"its column {self.column!r} is blank in every row" if notes.total() else "it has no rows"
            raise ConfigError(f"{name} holds no text: {cause}.")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def _cut(self, pieces: Pieces) -> Tensor:
        parts, conversations, count = [torch.empty(0, dtype=torch.int64)], [], 0
        for piece in pieces:
            if isinstance(piece, chat.Conversation):
                conversations.append(piece)
                count += min(len(piece.tokens), self.sequence_length)
            else:
                parts.append(torch.tensor(piece, dtype=torch.int64))
                count += len(piece)
            if self.max_tokens and count >= self.max_tokens:
                break
        if conversations:
            return chat.as_rows(conversations, self.sequence_length)
        tokens = torch.cat(parts)[: self.max_tokens]
        # Models whose tokenizer opens every text with a start token predict badly without one.
        start = self.tokenizer.bos_token_id
        has_start = self.tokenizer("a")["input_ids"][:1] == [start]
        length = self.sequence_length - has_start
        rows = tokens[: len(tokens) // length * length].view(-1, length)
        return torch.cat([rows.new_full((len(rows), 1), start), rows], 1) if has_start else rows


def _has_roles(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, Mapping) for item in value)


def _existing_file(name: str, key: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ConfigError(f"data.{key}: there is no file {path}.")
    return path


def _has_card(folder: Path) -> bool:
    """A data set's card may say how its files are parsed."""
    card = folder / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")
