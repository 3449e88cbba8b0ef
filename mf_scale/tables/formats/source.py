"""Reads a file, a folder, a DataFrame or a list of these as one table."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_scale.data.schema import Layout
from mf_scale.errors import EmptyError, InputError, warn
from mf_scale.runtime.text import folded, listed
from mf_scale.storage.files import in_natural_order
from mf_scale.tables.formats.arrow import ArrowTable, Parquet
from mf_scale.tables.formats.cells import Block, Cells, DecimalMark
from mf_scale.tables.formats.copies import without_copies
from mf_scale.tables.formats.delimited import Delimited
from mf_scale.tables.formats.frames import Frame, as_frame, with_records_joined
from mf_scale.tables.formats.part import RawBlock, TablePart
from mf_scale.tables.guessing.names import is_near_miss
from mf_scale.tables.names import find, position_of

_ROW_BITS = 40  # A row's id holds its number in these low bits, and its part's number above them.
_TABLE_NAME = re.compile(r"\.(parquet|parq|pq|(csv|tsv|tab)(\.gz)?)$", re.IGNORECASE)
_UNSUPPORTED = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "a Feather file",
    b"\x93NUMPY": "a NumPy array",
    b"SQLite format": "a database",
}
# The folders of these tables keep the files of deleted and replaced rows.
_VERSIONED = {"_delta_log": "Delta", "metadata/*.metadata.json*": "Iceberg", ".hoodie": "Hudi"}


class Source:
    """A table. The `expected` names help to find a header, and `argument` names it in messages."""

    def __init__(
        self, given: Any, argument: str, expected: Sequence[str], decimal: str | None = None
    ) -> None:
        self._parts = without_copies(list(_parts(given, argument, expected)))
        self._decimal, self._marks = decimal, dict[str, tuple[str, ...]]()
        if not self._parts:
            raise InputError(f"{given} holds no table; give CSV, TSV or Parquet files.")
        self.name = str(given) if isinstance(given, str | os.PathLike) else argument
        self.header, self.header_location = self._parts[0].header, self._parts[0].header_location
        self._expected = set(map(folded, expected))

    @classmethod
    def of(cls, given: Any, argument: str, layout: Layout, decimal: str | None = None) -> "Source":
        source = cls(with_records_joined(given, layout), argument, layout.names, decimal)
        keys = *layout.episode, layout.step
        source._marks = {name: layout.missing for name in layout.names if name not in keys}
        for part in source._parts:
            part.has_keys = set() < set(map(folded, layout.keys)) <= set(map(folded, part.header))
        return source

    def has(self, name: str) -> bool:
        return any(find(name, each.header, each.name) is not None for each in self._parts)

    def require_no_near_miss(self, name: str) -> None:
        for part in () if self.has(name) else self._parts:
            for column in part.header:
                if folded(column) not in self._expected and is_near_miss(column, name):
                    raise InputError(
                        f"{part.header_location} has no column {name!r}, but has {column.strip()!r}; "
                        "rename that if it is the same, or else leave it out."
                    )

    def blocks(self, wanted: Sequence[str], size: int = 2**16) -> Iterator[Block]:
        found = [
            {
                name: position_of(name, part.header, part.name, part.header_location)
                for name in wanted
            }
            for part in self._parts
        ]
        for number, (part, positions) in enumerate(zip(self._parts, found, strict=True)):
            columns = sorted(set(positions.values()))
            mark, offset = DecimalMark(part, columns, self._decimal), number << _ROW_BITS
            for rows, arrays in part.read(columns, size):
                cells = {
                    k: Cells(array, part.header[k].strip(), rows, offset, part, mark).simplified()
                    for k, array in zip(columns, arrays, strict=True)
                }
                if len(rows):
                    yield {
                        name: cells[k].without(self._marks.get(name, ()))
                        for name, k in positions.items()
                    }

    def locate(self, row_id: int | np.integer) -> str:
        number, row = divmod(int(row_id), 1 << _ROW_BITS)
        return self._parts[number].locate(row)


def _parts(given: Any, argument: str, expected: Sequence[str]) -> Iterator[TablePart]:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        yield from _open_folder(path, expected) if path.is_dir() else [_open_file(path, expected)]
    elif isinstance(given, pd.DataFrame):
        yield Frame(given, argument)
    elif isinstance(given, pd.Series):
        yield Frame(given.to_frame(), argument)
    elif isinstance(given, Mapping):
        yield Frame(as_frame(given, argument, expected), argument)
    elif hasattr(given, "__arrow_c_stream__"):
        yield ArrowTable(given, argument)
    elif isinstance(given, list | tuple):
        for number, each in enumerate(given):
            yield from _parts(each, f"{argument}[{number}]", expected)
    else:
        raise InputError(
            f"{argument} is a {type(given).__name__}; give a DataFrame, the path of a CSV, TSV or "
            "Parquet file or of a folder of them, or a list of these."
        )


def _open_folder(root: Path, expected: Sequence[str]) -> Iterator[TablePart]:
    ignored, paths = [], list(_files(root))
    _require_unversioned(paths)
    for path in paths:
        if not (_TABLE_NAME.search(path.name) or _start(path).startswith(b"PAR1")):
            ignored.append(str(path))
            continue
        pairs = [part.partition("=") for part in path.relative_to(root).parts[:-1]]
        constants = {unquote(key): unquote(value) for key, sign, value in pairs if sign}
        try:
            part = _open_file(path, expected)
        except EmptyError:
            ignored.append(str(path))
            continue
        yield Partition(part, constants) if constants else part
    if ignored:
        message = f"these files are empty or not tables, and are ignored: {listed(ignored)}."
        warn(message, UserWarning)


def _require_unversioned(paths: list[Path]) -> None:
    folders = {path.parent for path in paths if not path.name.lower().endswith((".csv", ".tsv"))}
    for folder in {above for each in folders for above in (each.resolve() / "_").parents}:
        for sign, kind in _VERSIONED.items():
            if any(folder.glob(sign)):
                raise InputError(
                    f"{folder} is a table of {kind}, whose files may hold deleted rows; read it with "
                    f"a {kind} library, and give the resulting table or save that as Parquet."
                )


def _open_file(path: Path, expected: Sequence[str]) -> TablePart:
    start = _start(path)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return Parquet(path)
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}; save the table as CSV, gzipped CSV or Parquet.")
    return Delimited(path, expected, "gzip" if start.startswith(b"\x1f\x8b") else None)


def _files(folder: Path) -> Iterator[Path]:
    for entry in in_natural_order(folder.iterdir()):
        if "=" in entry.name or not entry.name.startswith((".", "_", "~$")):
            yield from _files(entry) if entry.is_dir() else [entry]


def _start(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path.")
    if not path.is_file():
        raise InputError(f"{path} can be read only once, like a pipe; save it to a file first.")
    with path.open("rb") as file:
        return file.read(16)


class Partition(TablePart):
    """A file below folders named like `run=3`, each of which adds a constant column."""

    def __init__(self, part: TablePart, constants: dict[str, str]) -> None:
        self.name, self.delimiter, self._part = part.name, part.delimiter, part
        self.path, self.constants = part.path, tuple(constants.items())
        added = {name: text for name, text in constants.items() if name not in part.header}
        self.header, self._constants = [*part.header, *added], [*map(_constant, added.values())]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        width = len(self._part.header)
        stored = [k for k in columns if k < width] or [0]
        for numbers, arrays in self._part.read(stored, rows):
            found = dict(zip(stored, arrays, strict=True))
            for k in set(columns) - set(stored):
                found[k] = pa.repeat(self._constants[k - width], len(numbers))
            yield numbers, [found[k] for k in columns]


def _constant(text: str) -> pa.Scalar:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return pa.scalar(None, pa.string())
    is_whole = text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text
    return pa.scalar(int(text) if is_whole else text)
