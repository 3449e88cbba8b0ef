"""A table as its users give it: a file, a folder, a frame or a list of them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from mf_scale.errors import EmptyError, InputError, warn
from mf_scale.storage.files import in_natural_order
from mf_scale.tables import names
from mf_scale.tables.formats.arrow import ArrowTable, Parquet, Partition
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.delimited import Delimited
from mf_scale.tables.formats.frames import Frame
from mf_scale.tables.formats.part import Piece
from mf_scale.tables.guessing.numbers import Decimals

_TABLE_NAME = re.compile(r"\.(parquet|parq|pq|(csv|tsv|tab)(\.gz)?)$", re.IGNORECASE)
_FOREIGN = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "a Feather file",
    b"\x93NUMPY": "a NumPy array",
    b"SQLite format": "a database",
}
_ROW_BITS = 40  # A place is a piece's number above a row's.


class Source:
    """`expected` names help to find a text file's header. `argument` names a frame in messages."""

    def __init__(
        self, given: Any, argument: str, expected: Sequence[str], decimal: str | None = None
    ) -> None:
        self._pieces, self._decimal = list(_pieces(given, argument, expected)), decimal
        if not self._pieces:
            raise InputError(f"{given} holds no table; give CSV, TSV or Parquet files.")
        self.name = str(given) if isinstance(given, str | os.PathLike) else argument
        self.header = self._pieces[0].header
        self.header_place = self._pieces[0].header_place

    def has(self, name: str) -> bool:
        return any(names.find(name, each.header, each.name) is not None for each in self._pieces)

    def require_no_near_miss(self, name: str, others: Sequence[str]) -> None:
        """For a column that may be left out, but not misspelt as one that is none of `others`."""
        taken = set(map(names.folded, others))
        for piece in () if self.has(name) else self._pieces:
            for column in piece.header:
                if names.folded(column) not in taken and names.is_near_miss(column, name):
                    raise InputError(
                        f"{piece.header_place} has no column {name!r}, but has {column.strip()!r}; "
                        "rename that if it is the same, or else leave it out."
                    )

    def blocks(self, wanted: Sequence[str], rows: int) -> Iterator[tuple[int, dict[str, Cells]]]:
        """Blocks of the wanted columns. Adding the number to a row's gives a place for `where`."""
        found = [{name: _position(name, piece) for name in wanted} for piece in self._pieces]
        for number, (piece, positions) in enumerate(zip(self._pieces, found, strict=True)):
            columns = sorted(set(positions.values()))
            decimals = Decimals(piece, columns, self._decimal)
            for numbers, arrays in piece.read(columns, rows):
                cells = {
                    place: Cells.of(array, piece.header[place].strip(), numbers, piece, decimals)
                    for place, array in zip(columns, arrays, strict=True)
                }
                if len(numbers):
                    yield number << _ROW_BITS, {name: cells[at] for name, at in positions.items()}

    def where(self, place: int | np.integer) -> str:
        number, row = divmod(int(place), 1 << _ROW_BITS)
        return self._pieces[number].place(row)


def as_frame(columns: Mapping[Any, Any], argument: str) -> pd.DataFrame:
    """Single values make one row."""
    try:
        index = None if any(map(np.ndim, columns.values())) else [0]
        return pd.DataFrame(dict(columns), index=index)
    except ValueError as error:
        raise InputError(f"{argument} is no table ({error}); give equal columns.") from None


def _position(name: str, piece: Piece) -> int:
    if (position := names.find(name, piece.header, piece.name)) is None:
        raise names.not_found(name, piece.header, piece.header_place)
    return position


def _pieces(given: Any, argument: str, expected: Sequence[str]) -> Iterator[Piece]:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        yield from _folder(path, expected) if path.is_dir() else [_file(path, expected)]
    elif isinstance(given, pd.DataFrame):
        yield Frame(given, argument)
    elif isinstance(given, pd.Series):
        yield Frame(given.to_frame(), argument)
    elif isinstance(given, Mapping):
        yield Frame(as_frame(given, argument), argument)
    elif hasattr(given, "__arrow_c_stream__"):
        yield ArrowTable(given, argument)
    elif isinstance(given, list | tuple):
        for number, each in enumerate(given):
            yield from _pieces(each, f"{argument}[{number}]", expected)
    else:
        raise InputError(
            f"{argument} is a {type(given).__name__}; give a DataFrame, the path of a CSV, TSV or "
            "Parquet file or of a folder of them, or a list of these."
        )


def _folder(root: Path, expected: Sequence[str]) -> Iterator[Piece]:
    ignored = []
    for path in _files(root):
        if not (_TABLE_NAME.search(path.name) or _start(path).startswith(b"PAR1")):
            ignored.append(str(path))
            continue
        pairs = [part.partition("=") for part in path.relative_to(root).parts[:-1]]
        constants = {unquote(key): unquote(value) for key, sign, value in pairs if sign}
        try:
            piece = _file(path, expected)
        except EmptyError:
            ignored.append(str(path))
            continue
        yield Partition(piece, constants) if constants else piece
    if ignored:
        warn(
            f"these files are empty or not tables, and are ignored: {names.listed(ignored)}.",
            UserWarning,
        )


def _files(folder: Path) -> Iterator[Path]:
    for entry in in_natural_order(folder.iterdir()):
        if "=" in entry.name or not entry.name.startswith((".", "_", "~$")):
            yield from _files(entry) if entry.is_dir() else [entry]


def _file(path: Path, expected: Sequence[str]) -> Piece:
    start = _start(path)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return Parquet(path)
    for magic, kind in _FOREIGN.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}; save the table as CSV, gzipped CSV or Parquet.")
    return Delimited(path, expected)


def _start(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path.")
    if not path.is_file():
        raise InputError(f"{path} can be read only once, like a pipe; save it to a file first.")
    with path.open("rb") as file:
        return file.read(16)
