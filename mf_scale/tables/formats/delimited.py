"""CSV and its relatives. Cells stay text here, and rows are numbered as a spreadsheet shows them."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mf_scale.errors import EmptyError, InputError
from mf_scale.tables.formats.part import Block, Piece
from mf_scale.tables.guessing.text import open_text
from mf_scale.tables.names import folded

_DELIMITERS = "\t;,|"  # A header of one column takes the first, which splits no number.
_LINES_SEARCHED = 100
_LONGEST_CELL = 2**24
_END = "\x03"  # A last row of these comes back whole unless a quotation mark was left open.


class _Record(NamedTuple):
    cells: list[str]
    delimiter: str
    first_line: int
    lines: int


class Delimited(Piece):
    """The header is the line near the top that holds most of the `expected` names."""

    delimiter: str

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self.name, self._path = str(path), path
        with open_text(path) as text:
            lines = [text.read().decode() for _ in range(_LINES_SEARCHED)]
        if not "".join(lines).strip():
            raise EmptyError(f"{path} is empty; give a table with a header and rows.")
        wanted = set(map(folded, expected))
        header = max(
            (_record(lines, first, each) for first in range(len(lines)) for each in _DELIMITERS),
            key=lambda record: (
                len(wanted.intersection(map(folded, record.cells))),
                sum(bool(cell.strip()) for cell in record.cells),
            ),
        )
        if "\0" in "".join(header.cells):
            raise InputError(f"{path} is not text; give a CSV, TSV or Parquet file.")
        self.delimiter, self._header_row = header.delimiter, header.first_line + 1
        self._lines_above = header.first_line + header.lines
        self.header = _fitted(header, lines)

    @property
    def header_place(self) -> str:
        return f"the header of {self.place(self._header_row)},"

    def read(self, columns: Sequence[int], rows: int) -> Iterator[Block]:
        first, pending = self._header_row + 1, b""
        with open_text(self._path) as text:
            for _ in range(self._lines_above):
                text.read()
            while more := text.read(16 * rows + len(pending)):
                pending += more
                (numbers, arrays), after, is_whole = self._parse(pending, columns, first)
                if is_whole:
                    yield self._without_blank_rows(pending, (numbers, arrays), first)
                    first, pending = after, b""
                elif len(pending) > _LONGEST_CELL + 32 * rows:
                    break
        if pending:
            raise InputError(
                f"{self.place(after)} opens a quotation mark that is never closed; close or "
                "remove it."
            )

    def _parse(self, chunk: bytes, columns: Sequence[int], first: int) -> tuple[Block, int, bool]:
        """The chunk's rows, the number of the next, and whether it ends outside quotation marks."""
        names, odd = [str(place) for place in range(len(self.header))], []
        chunk = _without_spaces_before_quotes(chunk, self.delimiter)
        chunk += b"\n" * (not chunk.endswith(b"\n"))
        chunk += (self.delimiter.join(_END * len(names)) + "\n").encode()

        def set_aside(row: Any) -> str:
            odd.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(chunk),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(chunk), column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[place] for place in columns],
            ),
        )
        count = len(table) + len(odd) - 1
        is_whole = not any(row.number > count for row in odd) and table[0][-1].as_py() == _END
        for row in odd:
            if row.number <= count and row.text.replace(self.delimiter, "").strip('" \t\x1a\xa0'):
                raise InputError(
                    f"{self.place(first + row.number - 1)} has {row.actual_columns} cells, but the "
                    f"header has {len(names)}; mend or remove that row. A cell that holds "
                    f"{self.delimiter!r}, be it a decimal mark, needs quotation marks."
                )
        numbers = first + np.delete(np.arange(count + 1), [row.number - 1 for row in odd])[:-1]
        arrays = [column.combine_chunks()[: len(numbers)] for column in table.columns]
        return (numbers, arrays), first + count, is_whole

    def _without_blank_rows(self, chunk: bytes, block: Block, first: int) -> Block:
        numbers, arrays = block
        if not all(pc.any(_is_blank(array)).as_py() for array in arrays):
            return block
        (_, whole), _, _ = self._parse(chunk, range(len(self.header)), first)
        is_kept = ~reduce(pc.and_, map(_is_blank, whole)).to_numpy(zero_copy_only=False)
        return numbers[is_kept], [array.filter(is_kept) for array in arrays]


def _without_spaces_before_quotes(chunk: bytes, delimiter: str) -> bytes:
    """pyarrow takes a quotation mark after a space for part of the cell."""
    if b' "' not in chunk:
        return chunk
    quoted_cell = rf'(?<![^\n{delimiter}]) *+("(?:[^"]++|"")*+"?)'
    return re.sub(quoted_cell.encode(), rb"\1", chunk)


def _is_blank(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.utf8_trim_whitespace(cells), "")


def _record(lines: list[str], first: int, delimiter: str) -> _Record:
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    try:
        return _Record(next(reader, []), delimiter, first, reader.line_num)
    except csv.Error:
        return _Record([], delimiter, first, 1)


def _fitted(header: _Record, lines: list[str]) -> list[str]:
    """The names, where only the header or only the rows end in a delimiter."""
    names, below = header.cells, range(header.first_line + header.lines, len(lines))
    rows = [_record(lines, line, header.delimiter).cells for line in below]
    rows = [row for row in rows if "".join(row).strip()]
    width = len(rows[0]) if rows else len(names)
    if any("".join(row[min(width, len(names)) :]).strip() for row in [names, *rows]):
        return names
    return (names + [""] * width)[:width]
