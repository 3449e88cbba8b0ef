"""Parquet files, and tables that offer Arrow's stream interface, such as those of Polars."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mf_scale.errors import InputError
from mf_scale.tables.formats.part import Block, Piece

_READ_AHEAD = 2**20  # Without it, a row group's whole column is read at once.


class Parquet(Piece):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        with self._open() as file:
            schema = file.schema_arrow
        # pandas keeps an index of evenly spaced numbers, and which columns are categories, aside.
        notes = schema.pandas_metadata or {}
        self._ranges = {
            str(index["name"]): index
            for index in notes.get("index_columns", ())
            if isinstance(index, dict) and index["name"] not in (None, *schema.names)
        }
        self._categorical = {
            each["name"]
            for each in notes.get("columns", ())
            if each["pandas_type"] == "categorical"
        }
        self.header = [*schema.names, *self._ranges]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[Block]:
        names, first = [self.header[place] for place in columns], 0
        stored = [name for name in names if name not in self._ranges]
        with self._open() as file:
            for batch in file.iter_batches(rows, columns=stored):
                numbers = np.arange(first, first := first + len(batch))
                yield numbers, [self._column(name, batch, numbers) for name in names]

    def _column(self, name: str, batch: pa.RecordBatch, numbers: np.ndarray) -> pa.Array:
        if index := self._ranges.get(name):
            return pa.array(index["start"] + index["step"] * numbers)
        return batch[name].dictionary_encode() if name in self._categorical else batch[name]

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self._path,
                buffer_size=_READ_AHEAD,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(
                f"{self._path} is damaged or cut short ({error}); export it again."
            ) from None


class ArrowTable(Piece):
    def __init__(self, given: Any, name: str) -> None:
        self.name, self._table = name, pa.table(given)
        self.header = self._table.column_names

    def read(self, columns: Sequence[int], rows: int) -> Iterator[Block]:
        first = 0
        for batch in self._table.select(list(columns)).to_batches(rows):
            yield np.arange(first, first := first + len(batch)), batch.columns


class Partition(Piece):
    """A file below folders named like `run=3`, each of which adds a constant column."""

    def __init__(self, piece: Piece, constants: dict[str, str]) -> None:
        self.name, self.delimiter, self._piece = piece.name, piece.delimiter, piece
        added = {name: text for name, text in constants.items() if name not in piece.header}
        self.header, self._constants = [*piece.header, *added], [*map(_constant, added.values())]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[Block]:
        width = len(self._piece.header)
        stored = [place for place in columns if place < width] or [0]
        for numbers, arrays in self._piece.read(stored, rows):
            found = dict(zip(stored, arrays, strict=True))
            for place in set(columns) - set(stored):
                found[place] = pa.repeat(self._constants[place - width], len(numbers))
            yield numbers, [found[place] for place in columns]


def _constant(text: str) -> pa.Scalar:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return pa.scalar(None, pa.string())
    is_whole = text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text
    return pa.scalar(int(text) if is_whole else text)
