"""Reads Parquet files, and tables with Arrow's stream interface, such as those of Polars."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mf_scale.tables.formats.part import RawBlock, TablePart

_READ_AHEAD = 2**20  # Without a buffer, pyarrow loads a row group's whole column at once.


class Parquet(TablePart):
    path: Path

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path
        with self.reading(), self._open() as file:
            schema = file.schema_arrow
        # pandas records a RangeIndex, and which columns are categorical, only in the metadata.
        metadata = schema.pandas_metadata or {}
        self._ranges = {
            str(index["name"]): index
            for index in metadata.get("index_columns", ())
            if isinstance(index, dict) and index["name"] not in (None, *schema.names)
        }
        self._categorical = {
            each["name"]
            for each in metadata.get("columns", ())
            if each["pandas_type"] == "categorical"
        }
        self.header = [*schema.names, *self._ranges]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        names, first = [self.header[k] for k in columns], 0
        stored = [name for name in names if name not in self._ranges]
        with self.reading(), self._open() as file:
            for batch in file.iter_batches(rows, columns=stored):
                numbers = np.arange(first, first := first + len(batch))
                yield numbers, [self._column(name, batch, numbers) for name in names]

    def _column(self, name: str, batch: pa.RecordBatch, numbers: np.ndarray) -> pa.Array:
        if index := self._ranges.get(name):
            return pa.array(index["start"] + index["step"] * numbers)
        return batch[name].dictionary_encode() if name in self._categorical else batch[name]

    def _open(self) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.path, buffer_size=_READ_AHEAD, pre_buffer=False, page_checksum_verification=True
        )


class ArrowTable(TablePart):
    def __init__(self, given: Any, name: str) -> None:
        self.name, self._table = name, pa.table(given)
        self.header = self._table.column_names

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        first = 0
        for batch in self._table.select(list(columns)).to_batches(rows):
            yield np.arange(first, first := first + len(batch)), batch.columns
