"""Text for a causal language model, from a file or from `datasets`, cut into sequences of one length."""

import json
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
from lightning import LightningDataModule
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader

from qat.errors import ConfigError
from qat.tasks.checks import require, require_whole
from qat.tasks.language import import_extra, pretrained_name

log = logging.getLogger(__name__)

_PIECE = 2**20  # characters tokenized at once; a tokenizer needs many times a text's size in memory
_ROWS_AT_ONCE = 1000
_TABLES = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}
_SPLIT_NAMES = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}


class TextData(LightningDataModule):
    """Batches of token ids, [batch_size, sequence_length]. Sequences do not overlap.

    Args:
        source: A text file, a table (.jsonl, .json, .csv, .parquet), or a name or folder that `datasets` loads.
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

    def setup(self, stage: str | None = None) -> None:
        if self.sequences:
            return
        pieces = {**self._source_splits(), **{split: self._file(path) for split, path in self.files.items()}}
        sequences = {split: self._cut(tokens) for split, tokens in pieces.items()}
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
        return DataLoader(rows, self.batch_size, shuffle=split == "train")

    def _source_splits(self) -> dict[str, Iterator[list[int]]]:
        path = Path(self.source).expanduser()
        is_path = path.is_absolute() or self.source.startswith(".") or path.suffix.lower() in (".txt", ".md", *_TABLES)
        if path.is_file() or (is_path and not path.is_dir()):
            return {"train": self._file(_existing_file(self.source, "source"))}
        loaded = self._load(str(path) if path.is_dir() else self.source, name=self.subset)
        found = {split: name for split, names in _SPLIT_NAMES.items() for name in names[::-1] if name in loaded}
        if "train" not in found:
            raise ConfigError(f"{self.source} has no split named train, only {', '.join(loaded)}.")
        return {split: self._rows(loaded[name], self.source) for split, name in found.items()}

    def _load(self, path: str, **options: Any) -> Any:
        datasets = import_extra("datasets")
        try:
            return datasets.load_dataset(path, streaming=self.max_tokens is not None, **options)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise ConfigError(
                f"datasets cannot load {options.get('data_files', path)}: {error.__cause__ or error}\n"
                "data.source is a file or a data set's name, and data.subset is that data set's configuration."
            ) from error

    def _file(self, path: Path) -> Iterator[list[int]]:
        if builder := _TABLES.get(path.suffix.lower()):
            yield from self._rows(self._load(builder, data_files=str(path))["train"], str(path))
        else:
            for piece in _read_pieces(path):
                yield from self._encode([piece])

    def _rows(self, table: Iterable[dict[str, Any]], name: str) -> Iterator[list[int]]:
        rows = iter(table)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            if self.column not in batch[0]:
                raise ConfigError(f"{name} has no column {self.column!r}. Set data.column to one of {list(batch[0])}.")
            texts = [row[self.column] for row in batch if row[self.column]]
            if not all(isinstance(text, str) for text in texts):
                raise ConfigError(f"The column {self.column!r} of {name} holds no plain text. Set data.column.")
            end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
            for text, tokens in zip(texts, self._encode(texts), strict=True):
                # A row that ends in a line break is a line of running text. Any other is a document.
                yield tokens if text.endswith("\n") else tokens + end

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def _cut(self, pieces: Iterable[list[int]]) -> Tensor:
        parts, count = [torch.empty(0, dtype=torch.int64)], 0
        for piece in pieces:
            parts.append(torch.tensor(piece, dtype=torch.int64))
            count += len(piece)
            if self.max_tokens and count >= self.max_tokens:
                break
        tokens = torch.cat(parts)[: self.max_tokens]
        # Models whose tokenizer opens every text with a start token predict badly without one.
        start = self.tokenizer.bos_token_id
        has_start = self.tokenizer("a")["input_ids"][:1] == [start]
        length = self.sequence_length - has_start
        rows = tokens[: len(tokens) // length * length].view(-1, length)
        return torch.cat([rows.new_full((len(rows), 1), start), rows], 1) if has_start else rows


def _existing_file(name: str, key: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ConfigError(f"data.{key}: there is no file {path}.")
    return path


def _read_pieces(path: Path) -> Iterator[str]:
    """A file's text in runs of whole lines, whatever its line endings and byte-order mark."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))  # needs only the first bytes, so a corpus is never read whole
    with path.open(encoding=encoding) as file:
        try:
            while lines := file.readlines(_PIECE):
                yield "".join(lines)
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8.") from None
