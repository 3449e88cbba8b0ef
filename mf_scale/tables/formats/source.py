"""Reads a file, a folder, a DataFrame or a list of these as one table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.tables.formats.arrow import ArrowTable
from mf_scale.tables.formats.cells import Block, Cells, DecimalMark
from mf_scale.tables.formats.files import open_file, open_folder
from mf_scale.tables.formats.frames import Frame, as_frame
from mf_scale.tables.formats.part import TablePart
from mf_scale.tables.guessing.names import is_near_miss
from mf_scale.tables.names import find, folded, position_of

_ROW_BITS = 40  # A row's id holds its number in these low bits, and its part's number above them.


class Source:
    """A table. The `expected` names help to find a header, and `argument` names it in messages."""

    def __init__(
        self, given: Any, argument: str, expected: Sequence[str], decimal: str | None = None
    ) -> None:
        self._parts, self._decimal = list(_parts(given, argument, expected)), decimal
        if not self._parts:
            raise InputError(f"{given} holds no table; give CSV, TSV or Parquet files.")
        self.name = str(given) if isinstance(given, str | os.PathLike) else argument
        self.header, self.header_location = self._parts[0].header, self._parts[0].header_location
        self._expected = set(map(folded, expected))

    def has(self, name: str) -> bool:
        return any(find(name, each.header, each.name) is not None for each in self._parts)

    def require_no_near_miss(self, name: str) -> None:
        """Refuse a likely misspelling of the optional column `name`."""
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
                    yield {name: cells[k] for name, k in positions.items()}

    def locate(self, row_id: int | np.integer) -> str:
        number, row = divmod(int(row_id), 1 << _ROW_BITS)
        return self._parts[number].locate(row)


def _parts(given: Any, argument: str, expected: Sequence[str]) -> Iterator[TablePart]:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        yield from open_folder(path, expected) if path.is_dir() else [open_file(path, expected)]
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
            yield from _parts(each, f"{argument}[{number}]", expected)
    else:
        raise InputError(
            f"{argument} is a {type(given).__name__}; give a DataFrame, the path of a CSV, TSV or "
            "Parquet file or of a folder of them, or a list of these."
        )
